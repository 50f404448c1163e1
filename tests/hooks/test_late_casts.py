"""Under mixed precision, arguments arrive as given and are cast where they meet a weight."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.harness.models import Block, Net, net_with
from tests.harness.oracle import BF16, assert_same, built, check

pytestmark = pytest.mark.ranks(2, transports=("p2p",))
CASTS = sw.Precision(torch.bfloat16, torch.float32, cast_forward_inputs=True)


class Timed(Block):
    def forward(self, x, year):
        # These sines have other signs for 2016.
        waves = torch.sin(year[:, None] * torch.arange(1, 7, device=year.device))
        return super().forward(x) + functional.linear(waves, self.up.weight[:6])


class Dated(Net):
    def __init__(self, checkpoints=None):
        super().__init__(2, Timed)
        self.checkpoints = checkpoints

    def forward(self, x, year):
        x = self.stem(x)
        for block in self.blocks:
            if self.checkpoints is None:
                x = block(x, year.float())
            else:
                x = checkpoint(block, x, year.float(), use_reentrant=self.checkpoints)
        return self.head(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("way", ["eager", "recompute", "compile", "checkpoint", "reentrant"])
def test_timesteps_reach_each_block_unrounded(way, dtype):
    def program(model, rank, step):
        output = model(torch.randn(3, 6).to(model.stem.bias.dtype), year).float()
        output.square().mean().backward()
        return output

    year = torch.full((3,), 2019, dtype=dtype)
    options = {"recompute": way in ("recompute", "compile")}
    if way == "compile":
        torch.compiler.reset()
        options["compile"] = {"backend": "aot_eager", "fullgraph": True}
    checkpoints = {"checkpoint": False, "reentrant": True}.get(way)
    check(lambda: Dated(checkpoints), program, steps=2, precision="bf16", tolerance=BF16, **options)


LOSSES = {
    "by hand": lambda output, labels: (output - labels).abs().mean(),
    "in fp32": lambda output, labels: (output.float() - labels).abs().mean(),
    "reshaped": lambda output, labels: (output - labels.flatten().view_as(output)).abs().mean(),
    "broadcast": lambda *both: torch.sub(*torch.broadcast_tensors(*both)).abs().mean(),
    "l1_loss": functional.l1_loss,
    "mse_loss": lambda output, labels: functional.mse_loss(output, labels).sqrt(),
}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("loss", LOSSES)
def test_labels_keep_their_values(loss, precision):
    build = net_with(lambda self, x, labels: LOSSES[loss](Net.forward(self, x), labels), depth=2)
    model, batch = sw.shard(built(build), precision=precision), torch.randn(3, 6)
    found = model(batch, labels := torch.full((3, 5), 4099.0))
    found.backward()
    assert_same(found, built(build)(batch, labels), rtol=0, atol=0.05)


def test_a_precision_can_ask_for_early_casts():
    model = sw.shard(net_with(lambda self, year: year.item())(), precision=CASTS)
    assert model(torch.tensor(2019.0)) == 2016


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        return None, grad.T @ ctx.saved_tensors[0]


def put(self, x):
    hidden = self.stem(x).clone()
    hidden[torch.tensor([True, False, True])] = x[:2]
    return hidden


def attend(self, x):
    query = self.stem(x)[None]
    return functional.scaled_dot_product_attention(query * x.cos(), query, query, x[:, :3])


def mask_all(self, x):
    return (self.stem(x) + torch.ones_like(x) * torch.finfo(x.dtype).min).softmax(-1)


LAYERS = {
    "norm": lambda self, x: self.blocks[0].norm(x),
    "linear": lambda self, x: functional.linear(x, self.stem.weight, self.stem.bias),
    "matmul": lambda self, x: x.T @ self.stem(x) @ self.stem.weight.T,
    "einsum": lambda self, x: torch.einsum("bi,oi->bo", [x, self.stem.weight]),
    "attention": lambda self, x: self.attention(x, x, x)[0],
    "lstm": lambda self, x: self.lstm(x, (x[:1], torch.zeros(1, 6, dtype=x.dtype)))[0],
    "cell": lambda self, x: self.cell(x),
    "lerp": lambda self, x: torch.lerp(self.stem(x), x, 0.5),
    "borrowed dtype": lambda self, x: torch.ones(2, 6, dtype=x.dtype) @ self.stem.weight,
    "function": lambda self, x: Product.apply(x, self.stem.weight),
    "checkpoint": lambda self, x: checkpoint(
        lambda y: (y @ self.stem.weight).tanh(), x, use_reentrant=False
    ),
    "put": put,
    "attend": attend,
    "mask": mask_all,
}


@pytest.mark.parametrize("name", LAYERS)
def test_an_fp32_argument_may_meet_any_layer(name):
    def setup(self):
        self.attention = nn.MultiheadAttention(6, 2)
        self.lstm, self.cell = nn.LSTM(6, 6), nn.GRUCell(6, 6)

    def program(model, rank, step):
        output = model(torch.randn(3, 6)).float()
        output.square().mean().backward()
        return output

    check(net_with(LAYERS[name], setup, 1), program, steps=1, precision="bf16", tolerance=BF16)


@pytest.mark.parametrize("how", ["blocks", "model"])
def test_compiled_blocks_take_an_fp32_stream(how):
    def shard(model):
        options = {"backend": "aot_eager"}
        sw.shard(model, precision="bf16", compile=how == "blocks" and options)
        if how == "model":
            model.compile(**options)

    torch.compiler.reset()
    build = net_with(lambda self, x: self.blocks[1](self.blocks[0](x)).float(), depth=2)
    check(build, shard=shard, steps=2, tolerance=BF16)


def test_an_operator_that_edits_an_activation_edits_the_models_own():
    @torch.library.custom_op("late_casts::accumulate", mutates_args=["total"])
    def accumulate(part: torch.Tensor, total: torch.Tensor) -> None:
        total += part

    def forward(self, x):
        total = x + self.stem(x)
        accumulate(self.stem(x), total)
        return total

    model, x = sw.shard(built(net_with(forward)), precision="bf16"), torch.randn(3, 6)
    with torch.no_grad():
        assert_same(model(x), built(net_with(forward))(x), **BF16)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(6))

    def forward(self, x):
        return self.weight * (x * x.square().mean(-1, keepdim=True).rsqrt())


class Crossed(Block):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.key = Scaled(), Scaled(), nn.Linear(6, 6)

    def forward(self, x, context, mask):
        x = x + (self.key(self.first(x)) * self.key(context) + mask).softmax(-1)
        return functional.relu(x + self.down(self.up(self.second(x))))


@pytest.mark.parametrize("units", ["auto", ()], ids=["blocks", "one unit"])
def test_no_more_is_saved_for_backward_than_with_early_casts(units):
    class Stream(Net):
        def forward(self, x, *others):
            for block in self.blocks:
                x = block(x, *others)
            return x

    def saved(precision):
        model, found = sw.shard(Stream(3, Crossed), precision=precision, units=units), {}

        def pack(tensor):
            if len(tensor) == 64:
                found[tensor.data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda each: each):
            output = model(*torch.randn(3, 64, 6).unbind())
        output.sum().backward()
        return output.dtype, sum(each.nbytes for each in found.values())

    assert saved("bf16") == saved(CASTS)


def test_an_edit_through_data_is_still_noticed():
    def forward(self, x):
        self.head.bias.data.copy_(torch.ones(5))
        return self.head(x)

    with pytest.raises(RuntimeError, match="modified in place"):
        sw.shard(net_with(forward)(), precision="bf16")(torch.randn(3, 6))


@pytest.mark.needs("bitsandbytes")
@pytest.mark.cpu("the simulated device has no 4-bit kernels")
@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float32, torch.uint8], ids=str)
def test_packed_weights_are_never_cast(storage):
    from bitsandbytes.nn import Linear4bit

    def build():
        packed = Linear4bit(64, 64, False, torch.float16, quant_type="nf4", quant_storage=storage)
        return nn.Sequential(packed.to("cpu"), nn.Linear(64, 2))

    plain, x = built(build), torch.randn(3, 64)
    output = sw.shard(built(build), precision="fp16")(x)
    output.sum().backward()
    assert_same(output.float(), plain(x), rtol=0.01, atol=0.01)
