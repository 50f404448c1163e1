"""Code that works in one process, and that users have reported to break under FSDP.

The reports are in the trackers of PyTorch, torchtitan, accelerate and transformers. Each test is
model-written from a report's description.
"""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune, rnn

import shardwise as sw
from shardwise.fsdp import fully_shard
from tests.harness.models import Block, Net, net_with
from tests.harness.oracle import (
    BF16,
    assert_same,
    assert_same_model,
    built,
    check,
    full,
    if_sharded,
    is_sharded,
    plain_step,
    rank,
)

pytestmark = pytest.mark.ranks(2)


def blocks_with(forward, setup=None):
    class Custom(Block):
        def __init__(self):
            super().__init__()
            if setup is not None:
                setup(self)

    Custom.forward = forward
    return Custom


def check_blocks(block_forward, net_forward=Net.forward, setup=None, program=plain_step, **options):
    class Model(Net):
        forward = net_forward

    return check(lambda: Model(block=blocks_with(block_forward, setup)), program, **options)


def test_in_place_operation_on_an_output_that_is_a_view():
    def forward(self, x):
        for block in self.blocks:
            output = block(x[:, None])
            output += x
            x = output
        return x

    check_blocks(lambda self, x: self.down(self.up(x)).squeeze(1), forward)


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


Pair = collections.namedtuple("Pair", "x count")


def test_dataclass_output():
    check_blocks(
        lambda self, x: Frozen(Block.forward(self, x)),
        lambda self, x: self.blocks[1](self.blocks[0](x).x).x,
    )


def test_namedtuple_in_and_out():
    check_blocks(
        lambda self, pair: Pair(Block.forward(self, pair.x), pair.count + 1),
        lambda self, x: self.blocks[1](self.blocks[0](Pair(x.float(), 0))).x.float(),
        precision="bf16",
        tolerance=BF16,
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequence_through_an_rnn(kind):
    def program(model, rank, step):
        packed = rnn.pack_padded_sequence(torch.randn(4, 2, 6), torch.tensor([4, 2], device="cpu"))
        output, _ = rnn.pad_packed_sequence(model(packed)[0])
        output.square().mean().backward()
        return output

    check(lambda: kind(6, 5, 2), program)


def test_frozen_dataclass_input():
    def program(model, rank, step):
        model(Frozen(torch.randn(3, 6))).square().mean().backward()

    build = net_with(lambda self, batch: self.blocks[0].norm(batch.x))
    check(build, program, precision="bf16", tolerance=BF16)


def test_forward_without_arguments():
    build = net_with(lambda self: self.head.weight @ self.blocks[0].down.weight)
    check(build, lambda model, *_: model().square().mean().backward())


def test_loss_on_a_tensor_that_left_by_an_attribute():
    def forward(self, x):
        self.side = self.up(self.norm(x))
        return x

    def program(model, rank, step):
        model(torch.randn(3, 6))
        sum(block.side.square().mean() for block in model.blocks).backward()

    check_blocks(forward, program=program)


def test_one_member_of_a_listed_unit_is_reused():
    def forward(self, x):
        self.side = self.head(self.blocks[0](x))
        return Net.forward(self, x)

    def program(model, rank, step):
        (model(torch.randn(3, 6)).mean() + model.side.square().mean()).backward()

    def shard(model):
        fully_shard([model.stem, model.head])
        fully_shard(model)

    check(net_with(forward), program, shard=shard)


def test_a_frozen_block_ignores_an_input_that_requires_grad():
    def forward(self, x):
        self.blocks[0].requires_grad_(False)
        other = self.stem(x)
        return self.blocks[0](x, other) + other

    check_blocks(lambda self, x, unused: Block.forward(self, x), forward)


def test_an_fp32_side_input_stays_exact_on_request():
    table = torch.full((6,), 1 / 3)

    def forward(self, x, given):
        assert given is table
        return self.up(x * given)

    model = Net(block=blocks_with(forward))
    sw.shard(model, precision=sw.Precision(torch.bfloat16, cast_forward_inputs=False))
    assert model.blocks[0](torch.ones(2, 6), table).dtype == torch.bfloat16


def test_a_module_list_with_a_forward():
    class Stack(nn.ModuleList):
        def forward(self, x):
            return sum(each(x) for each in self)

    check(lambda: Stack([Block(), Block()]), shard=fully_shard)


def test_a_container_that_is_a_unit_and_is_only_iterated():
    check(Net, units=nn.ModuleList)


def test_embedding_with_max_norm():
    def program(model, rank, step):
        torch.manual_seed(step)
        model(torch.randint(9, (4,))).square().mean().backward()

    check(lambda: nn.Sequential(nn.Embedding(9, 6, max_norm=1.0), Net()), program)


def test_embedding_with_max_norm_and_other_rows_on_each_rank():
    reference = built(lambda: nn.Embedding(9, 6, max_norm=1.0))
    model = sw.shard(built(lambda: nn.Embedding(9, 6, max_norm=1.0)))
    model(torch.tensor([[8, 4], [0, 4]][rank()]))
    reference(torch.tensor([8, 4, 0][: 1 + torch.distributed.get_world_size()]))
    assert_same_model(model, reference, "")


def test_batch_norm_in_low_precision():
    def build():
        return nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4))

    check(build, lambda *args: plain_step(*args).float(), precision="fp16", tolerance=BF16)


def test_a_float_buffer_as_an_operand():
    def setup(self):
        self.register_buffer("kernel", torch.eye(6))

    build = net_with(lambda self, x: self.head(functional.linear(x, self.kernel)), setup)
    model = sw.shard(
        built(build), precision=sw.Precision(torch.bfloat16, None, None, torch.bfloat16)
    )
    assert_same(model(torch.ones(2, 6)).float(), built(build)(torch.ones(2, 6)), **BF16)


def test_a_non_persistent_buffer_after_meta_init():
    class Rotary(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.register_buffer("frequencies", torch.arange(3.0), persistent=False)

    with torch.device("meta"):
        model = Rotary()
    with pytest.raises(ValueError, match=r"frequencies .* nothing initialises"):
        sw.shard(model)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_parameter_of_one_element_in_a_block(shape):
    def setup(self):
        self.log_gain = nn.Parameter(torch.zeros(shape))

    check_blocks(lambda self, x: Block.forward(self, x) * self.log_gain.exp(), setup=setup)


def test_an_integer_parameter():
    def setup(self):
        self.codes = nn.Parameter(torch.randint(9, (6, 6), dtype=torch.uint8), False)

    def forward(self, x):
        assert self.codes.dtype == torch.uint8
        return x @ self.codes.to(x.dtype) / 30

    program = lambda *args: plain_step(*args).float()  # noqa: E731
    check_blocks(forward, setup=setup, program=program, precision="bf16", tolerance=BF16)


def test_two_trainable_dtypes_in_one_unit():
    check_blocks(
        lambda self, x: self.down(self.up(self.norm(x).double()).float()),
        setup=lambda self: self.up.double(),
    )


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs a newer torch")
def test_grad_dtype():
    model = nn.Linear(1, 3, bias=False).bfloat16()
    model.weight.grad_dtype = torch.float32
    sw.shard(model)
    for value in (1.0, 2.0**-10):
        model(torch.full((1, 1), value).bfloat16()).sum().backward()
    assert_same(model.weight.grad, torch.full((3, 1), 1 + 2.0**-10), rtol=0, atol=0)


def test_attributes_on_a_parameter():
    model = net_with(lambda self: self.head.bias.no_decay)()
    model.head.bias.no_decay = "tagged"
    sw.shard(model)
    assert model.head.bias.no_decay == model() == "tagged"


def test_channels_last_weights():
    def program(model, rank, step):
        x = torch.randn(2, 3, 5, 5).to(memory_format=torch.channels_last)
        model(x).square().mean().backward()

    check(lambda: nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last), program)


def test_casting_the_model_after_sharding():
    def program(model, rank, step):
        model.to(torch.float64 if step else torch.float32)
        model(torch.randn(3, 6, dtype=model.head.bias.dtype)).square().mean().backward()

    check(Net, program, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1))


def test_upcasting_through_data():
    def upcast(model):
        for parameter in model.parameters():
            parameter.data = parameter.data.float()
        return model

    check(lambda: upcast(Net().bfloat16()), shard=lambda m: upcast(sw.shard(m.bfloat16())))


def test_orthogonal_init_after_sharding():
    model = sw.shard(nn.Linear(5, 5))
    with sw.gathered(model, writeback=True):
        nn.init.orthogonal_(model.weight)
    assert_same(full(model.weight) @ full(model.weight).T, torch.eye(5))


def test_writing_to_rows_of_a_weight_and_of_its_gradient():
    def program(model, rank, step):
        nn.init.zeros_(model.head.weight[:4])
        plain_step(model, rank, step)
        model.head.weight.grad[1:4] = 0
        model.stem.weight.grad[5].zero_()

    check(Net, program)


def test_ranks_that_seed_differently():
    torch.manual_seed(rank())
    assert_same_model(fully_shard(Net()), built(Net), "")


def test_inference_mode_before_the_first_step():
    def program(model, rank, step):
        with torch.inference_mode():
            model(torch.randn(3, 6))
        plain_step(model, rank, step)

    check(Net, program, shard=fully_shard)


def test_no_grad_and_then_grad_in_one_autocast_block():
    def program(model, rank, step):
        device = torch.get_default_device().type
        with torch.autocast(device, torch.bfloat16, cache_enabled=is_sharded(model)):
            with torch.no_grad():
                model(torch.randn(3, 6))
            loss = model(torch.randn(3, 6)).float().square().mean()
        loss.backward()

    check(Net, program, tolerance=BF16)


def test_an_optimizer_built_after_a_forward():
    check(Net, shard=lambda model: fully_shard(model)(torch.ones(1, 6)))


def test_a_gradient_hook_with_a_mask():
    def program(model, rank, step):
        handle = model.head.weight.register_hook(
            lambda grad: grad * (torch.arange(6) > step).to(grad.device)
        )
        plain_step(model, rank, step)
        handle.remove()

    check(Net, program)


def test_a_layer_first_used_in_the_last_microbatch():
    def program(model, rank, step):
        with if_sharded(sw.no_sync, model):
            model(torch.randn(3, 6), [0]).square().mean().backward()
        model(torch.randn(3, 6), [0, 1]).square().mean().backward()

    check(Net, program, units=(), precision="bf16", tolerance=BF16)


def test_catching_an_error_and_skipping_the_batch():
    def program(model, rank, step):
        with pytest.raises(IndexError):
            model(torch.randn(3, 6), [0, 1, 9])
        plain_step(model, rank, step)

    check(Net, program)


def same_batch(*models):
    for model in models:
        model(torch.ones(2, 6)).square().mean().backward()
    return models


@pytest.mark.parametrize("foreach", [True, False])
def test_item_of_torchs_clipped_norm(foreach):
    models = same_batch(sw.shard(built(Net)), built(Net))
    norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.1, foreach=foreach).item() for m in models]
    assert norms[0] == pytest.approx(norms[1])
    assert_same_model(*models, "")


@pytest.mark.parametrize("foreach", [True, False])
def test_torchs_clip_on_sharded_and_plain_parameters(foreach):
    model = built(Net)
    models = same_batch(sw.shard(model, ignore=model.head), built(Net))
    for each in models:
        nn.utils.clip_grad_norm_(each.parameters(), 0.1, foreach=foreach)
    assert_same_model(*models, "")


def test_statistics_of_each_gradient():
    def statistics(model):
        grads = [each.grad for each in model.parameters()]
        return [[g.norm().item(), g.abs().max().item(), float(g.mean())] for g in grads]

    assert_same(*map(statistics, same_batch(sw.shard(built(Net)), built(Net))))


def test_weight_decay_groups_chosen_by_name():
    assert [*dict(sw.shard(Net()).named_modules())] == [*dict(Net().named_modules())]
    assert [*dict(sw.shard(Net()).named_parameters())] == [*dict(Net().named_parameters())]


# Modules that reach their weights in unusual ways.

REWRITES = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "hooked spectral_norm": nn.utils.spectral_norm,
    "prune": lambda module: prune.l1_unstructured(module, "weight", 0.3),
}


@pytest.mark.parametrize("rewrite", REWRITES)
def test_reparametrised_weights(rewrite):
    check_blocks(Block.forward, setup=lambda self: REWRITES[rewrite](self.up))


def test_torchs_transformer_in_training_and_on_its_fast_path():
    def build():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 9, 0.0, batch_first=True), 2)

    def program(model, rank, step):
        with torch.no_grad():
            fast = model.eval()(torch.randn(2, 3, 6))
        (model.train()(torch.randn(2, 3, 6)) * torch.randn(6)).mean().backward()
        return fast

    check(build, program)


def test_a_slice_of_a_sequential():
    def program(model, rank, step):
        plain_step(model[1:], rank, step)

    check(lambda: nn.Sequential(Block(), Block(), Block()), program)


def test_an_in_place_operation_on_a_blocks_input():
    check_blocks(lambda self, x: Block.forward(self, x.relu_()))
