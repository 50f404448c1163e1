"""Tensor parallelism: plans, models that are split already, dropout, and all that held before."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import shardwise as sw
from shardwise import fsdp
from tests.harness.devices import DEVICE
from tests.harness.models import Block, Net, language_step, llama, net_with
from tests.harness.oracle import (
    assert_same,
    assert_same_model,
    built,
    check,
    if_sharded,
    mesh,
    plain_step,
    rank,
)

pytestmark = pytest.mark.ranks(4, transports=("strict",), exact=True)
PLAN = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
SPLIT = {"on": (1, 2, 2), "tensor_plan": PLAN}


def split(build=Net, on=(1, 2, 2), **options):
    return sw.shard(built(build), mesh=mesh(*on), tensor_plan=PLAN, **options)


@pytest.mark.parametrize("on", [(1, 2, 2), (2, 1, 2), (1, 1, 4), (1, 4, 1)], ids=str)
def test_a_plan_with_sizes_that_do_not_divide(on):
    plan = {**PLAN, "head": ColwiseParallel(output_layouts=Replicate())}  # 5 rows: one rank lacks.
    check(Net, on=on, tensor_plan=plan, clip=0.1)


def test_ranks_that_differ_along_the_data_axis():
    def program(model, rank, step):
        with if_sharded(sw.join, model):
            for index in range(rank + step % 2):
                with if_sharded(sw.no_sync, model):
                    model(torch.randn(3, 6), [index, 3 - rank]).square().mean().backward()
        model(torch.randn(2 + rank, 6), [[0, 1], [2, 1, 1]][rank]).square().mean().backward()

    check(Net, program, **SPLIT)


@pytest.mark.parametrize("way", ["shard", "whole mesh", "fully_shard"])
def test_a_model_that_is_split_already(way):
    grid = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))

    def shard(model, mesh):
        parallelize_module(model, grid["tp"], PLAN)
        if way != "fully_shard":
            return sw.shard(model, mesh=grid if way == "whole mesh" else grid["dp"])
        for each in (model.stem, *model.blocks, model):
            fsdp.fully_shard(each, mesh=grid["dp"])

    check(Net, shard=shard, on=(1, 2, 2), clip=0.1)


@pytest.mark.parametrize("local", [True, False])
def test_sequence_parallelism(local):
    along = Shard(1)
    plan = {
        "stem": RowwiseParallel(
            input_layouts=Replicate(), output_layouts=along, use_local_output=local
        ),
        "blocks.*.norm": SequenceParallel(use_local_output=local),
        "blocks.*.up": ColwiseParallel(input_layouts=along),
        "blocks.*.down": RowwiseParallel(output_layouts=along, use_local_output=local),
        "head": ColwiseParallel(input_layouts=along, output_layouts=Replicate()),
    }

    def program(model, rank, step):
        output = model(torch.randn(2, 4 + step + rank, 6))  # Even and odd lengths.
        output.square().mean().backward()
        return output

    check(lambda: Net(2), program, on=(1, 2, 2), tensor_plan=plan, clip=0.1)


def test_norms_of_heads_and_experts_that_stay_whole():
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 53}
    config = Qwen3MoeConfig(**sizes, num_experts=3, num_experts_per_tok=2)
    options = {"on": (1, 2, 2), "tensor_plan": "auto", "steps": 2}
    check(lambda: Qwen3MoeForCausalLM(config), language_step, **options)


def test_a_style_that_torch_lacks_leaves_its_neighbours_whole():
    def build():
        model = llama(num_hidden_layers=1)
        model.tp_plan["model.layers.*.mlp.up_proj"] = "packed_colwise"
        return model

    with pytest.warns(UserWarning, match=r"does not split model\.layers\.\*\.mlp"):
        check(build, language_step, on=(1, 2, 2), tensor_plan="auto", steps=1)


def test_dropout_outside_split_layers_is_that_of_one_process():
    class Dropping(Block):
        def forward(self, x):
            return nn.functional.dropout(super().forward(x), 0.3)

    def program(model, index, step):
        x = torch.randn(3, 6)
        if hasattr(model, "_shardwise") and rank() % 2:
            torch.manual_seed(99)  # As under a seed for each rank.
        model(x).square().mean().backward()

    check(lambda: Net(2, Dropping), program, recompute=True, **SPLIT)


@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_between_split_layers_differs_and_has_the_right_gradient(recompute):
    masks = []

    class Dropping(Block):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(6, 41), nn.Linear(41, 6)

        def forward(self, x):
            hidden = self.up(self.norm(x))
            is_split = hidden.size(-1) < 41
            masks.extend([nn.functional.dropout(torch.ones_like(hidden))] * is_split)
            x = x + self.down(hidden * (masks[-1] if is_split else whole.pop(0)))
            return x * (torch.rand_like(x) if is_split else whole.pop(0))

    model, plain = split(lambda: Net(2, Dropping), (1, 1, 4), recompute=recompute), None
    x, outputs = torch.randn(3, 6), []
    for block in model.blocks:
        block.down.register_forward_hook(lambda *_: outputs.append(_next_random(x)))
    model(x).square().mean().backward()
    parts = [None] * 4
    dist.all_gather_object(parts, [each.cpu() for each in masks[:2]])
    assert not torch.equal(parts[0][0], parts[1][0]) and not torch.equal(*parts[0])
    joined = [torch.cat([each[index] for each in parts], -1).to(DEVICE) for index in (0, 1)]
    whole, plain = [joined[0], outputs[0], joined[1], outputs[1]], built(lambda: Net(2, Dropping))
    plain(x).square().mean().backward()
    assert_same_model(model, plain, "with the same masks")


def _next_random(like):
    with torch.random.fork_rng([] if DEVICE == "cpu" else [like.device]):
        return torch.rand_like(like)


def test_different_batches_along_the_tensor_axis_are_refused():
    model = split()
    torch.manual_seed(rank())
    with pytest.raises(ValueError, match=r"dist\.get_rank\(\) // \(context"):
        model(torch.randn(3, 6))


def test_gathered_gives_whole_weights_that_one_rank_can_use_and_edit():
    model, plain, x = split(), built(Net), torch.randn(3, 6)
    with sw.gathered(model, writeback=True), torch.no_grad():
        if rank() == 3:
            assert_same(model(x), plain(x))
            model.blocks[0].up.weight.mul_(2), model.stem.bias.zero_()
    plain.blocks[0].up.weight.data.mul_(2), plain.stem.bias.data.zero_()
    assert_same(sw.full_state_dict(model), plain.state_dict() if rank() == 0 else {})
    with sw.gathered(model.blocks[0].up):
        assert model.blocks[0].up.weight.shape == (11, 6)
        model(x).sum().backward()
    plain(x).sum().backward()
    assert_same_model(model, plain, "after gathered")
    assert_same(copy.deepcopy(model)(x), plain(x))


def test_computing_with_shards_outside_the_model():
    def program(model, rank, step):
        hooked = model.blocks[1].up.weight.register_hook(lambda grad: grad * 2)
        penalty = sum(each.pow(2).sum() for each in model.parameters())
        side = (torch.randn(2, 6) @ model.blocks[0].up.weight.T).sin().mean()
        (model(torch.randn(3, 6)).square().mean() + 0.01 * penalty + side).backward()
        hooked.remove()
        with torch.no_grad():
            model.blocks[0].up.weight[7] = 0.5

    check(Net, program, optimizer=torch.optim.Adafactor, **SPLIT)


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    model = split(precision="fp16")
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(DEVICE, 4.0)
    scaler.scale(model(torch.randn(3, 6)).float().mean()).backward()
    if rank() == 3:
        model.blocks[0].up.weight.grad.to_local()[0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0
    assert_same(model.state_dict(), built(Net).state_dict())


def test_a_meta_model_gets_the_values_that_it_gets_on_any_mesh():
    def meta():
        with torch.device("meta"):
            return Net()

    assert_same(sw.full_state_dict(split(meta)), sw.full_state_dict(sw.shard(built(meta))))


def test_a_tied_head_outside_the_plan():
    def setup(self):
        self.table, self.out = nn.Embedding(7, 5, padding_idx=6), nn.Linear(5, 7, bias=False)
        self.out.weight = self.table.weight

    def forward(self, x):
        return self.out(Net.forward(self, x) + self.table(torch.tensor([0, 6, 5])))

    plan = {"table": RowwiseParallel(input_layouts=Replicate())}
    check(net_with(forward, setup, 1), plain_step, on=(1, 2, 2), tensor_plan=plan)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": (1, 1, 4)}, "has 2 heads.* use tensor=1 or 2"),
        ({"tensor_plan": None}, 'nothing says how.*tensor_plan="auto"'),
        ({"on": None}, r"mesh\(tensor=N\), where N is 1, 2 or 4"),
        (
            {"tensor_plan": {"layers.*.mlp.up_proj": "colwise"}},
            r"'model\.layers\.\*\.mlp\.up_proj'",
        ),
        ({"tensor_plan": {"lm_head": ColwiseParallel}}, "is not a style"),
        ({"tensor_plan": {"lm_head": "colwise", "model.norm": "rowwise"}}, "cannot split"),
        ({"tensor_plan": {"lm_head": "rowwise", "*.embed_tokens": "rowwise"}}, "is tied to"),
        ({"reshard_after_forward": 3}, "1 or 2"),
        ({"recompute": 2}, "from 0 to 1"),
        ({"compile": {"mood": "fast"}}, "mood"),
        ({"offload": "cpu"}, "True or False"),
    ],
    ids=str,
)
def test_bad_input_leaves_the_model_as_it_was(options, message):
    model = llama(num_hidden_layers=1, tie_word_embeddings=True)
    tokens, options = (
        torch.ones(1, 3, dtype=torch.long),
        {**SPLIT, "tensor_plan": "auto", **options},
    )
    before, on = model(tokens).logits, options.pop("on")
    with pytest.raises(ValueError, match=message):
        sw.shard(model, mesh=on and mesh(*on), **options)
    assert_same(model(tokens).logits, before)
    sw.shard(model, mesh=mesh(1, 2, 2), tensor_plan="auto")
    assert_same(model(tokens).logits, before)


def test_sizes_that_do_not_multiply_to_the_ranks():
    with pytest.raises(ValueError, match="each is 1, 2 or 4"):
        sw.mesh(tensor=3)


def test_ranks_that_do_not_ascend():
    with pytest.raises(ValueError, match="do not ascend"):
        sw.shard(Net(), mesh=DeviceMesh(DEVICE, [[1, 0], [3, 2]]))
    model, x = sw.shard(built(Net), mesh=DeviceMesh(DEVICE, [3, 2, 1, 0])), torch.ones(6)
    assert_same(x @ model.stem.weight.T, x @ built(Net).stem.weight.T)


def test_a_weight_on_split_activations_is_summed_or_refused():
    class Gated(Block):
        def __init__(self):
            super().__init__()
            self.act = nn.PReLU()

        def forward(self, x):
            return x + self.down(self.act(self.up(x)))

    with pytest.raises(RuntimeError, match=r"act\.weight has different gradients"):
        plain_step(split(lambda: Net(1, Gated)), 0, 0)
    plan = {**PLAN, "blocks.*.act": "replicated_with_grad_allreduce"}
    check(lambda: Net(2, Gated), on=(1, 2, 2), tensor_plan=plan)


def test_what_torch_gets_wrong_is_refused():
    model, x = split(), torch.ones(3, 6, requires_grad=True)
    with pytest.raises(RuntimeError, match="create_graph=True is not supported"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    model.blocks[0].up = nn.Sequential(model.blocks[0].up, nn.Linear(11, 11))
    with pytest.raises(ValueError, match="wraps a layer"):
        model(x)


def test_a_backward_of_one_rank_and_a_copy_inside_gathered():
    model, plain, x = split(), built(Net), torch.randn(3, 6)
    with sw.gathered(model):
        twin = copy.deepcopy(model)
        if rank() == 1:
            model(x).sum().backward()
    (plain(x).sum() / 2).backward()
    assert_same_model(model, plain, "after gathered")
    assert_same(twin(x), plain(x))


def test_initialising_a_wide_weight():
    weights = [each.blocks[0].down.weight for each in (split(), built(Net))]
    for weight in weights:
        torch.manual_seed(1)
        nn.init.orthogonal_(weight)
    assert_same(*weights)


def test_a_recomputation_that_stops_early_leaves_no_sum_pending():
    class Parallel(Block):
        def forward(self, x):
            return self.down(self.up(x)) + self.norm(x)

    before = torch._C._distributed_c10d._get_work_registry_size()
    check(lambda: Net(2, Parallel), recompute=True, steps=1, **SPLIT)
    assert torch._C._distributed_c10d._get_work_registry_size() == before
