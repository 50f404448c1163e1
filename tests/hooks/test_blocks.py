"""Compiled and recomputed blocks."""

import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise import fsdp
from tests.harness.models import Block, Net, language_step, llama, net_with, runtime_of
from tests.harness.oracle import BF16, assert_same, built, check, is_sharded, plain_step

pytestmark = pytest.mark.ranks(2, transports=("strict",))


def counter(backend="aot_eager"):
    torch.compiler.reset()
    counters.clear()
    return CompileCounterWithBackend(backend)


@pytest.mark.ranks(2, transports=("strict",), exact=True)
@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16", "tolerance": BF16},
        {"on": (1, 1, 2), "tensor_plan": "auto", "recompute": 0.5},
    ],
    ids=["bf16", "tensor"],
)
def test_equal_blocks_share_one_whole_graph(options):
    backend = counter()
    check(llama, language_step, compile={"backend": backend, "fullgraph": True}, **options)
    assert backend.frame_count == 1


def test_inductor_and_memory_that_is_given_back():
    counter()
    model = check(lambda: Net(8), compile=True)
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    pool = runtime_of(model).comm.pool
    gc.collect()
    free = len(pool._free)
    loss = model(torch.randn(3, 6)).sum()
    assert free - len(pool._free) <= 3
    loss.backward()


def after(model, backend):
    return torch.compile(sw.shard(model), backend=backend)


def before(model, backend):
    return sw.shard(torch.compile(model, backend=backend))


def in_place(model, backend):
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
        fsdp.fully_shard(block)
    return fsdp.fully_shard(model)


def wrapped(model, backend):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend=backend, fullgraph=True)
    return sw.shard(model, recompute=True)


@pytest.mark.parametrize("way", [after, before, in_place, wrapped])
def test_the_users_own_compile(way):
    backend, reference = counter(), sw.shard(built(Net))
    model = way(built(Net), backend)
    for step in range(3):
        for each in (model, reference):
            torch.manual_seed(step + torch.distributed.get_rank())
            plain_step(each, 0, step)
    for own, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(own.grad, expected.grad.full_tensor())
    assert backend.frame_count == 1


def test_a_compiled_training_step():
    backend = counter()
    compiled = torch.compile(lambda model, x: model(x).square().mean().backward(), backend=backend)

    def program(model, rank, step):
        x = torch.randn(3, 6)
        (compiled if is_sharded(model) else compiled.__wrapped__)(model, x)

    check(Net, program)
    assert 1 <= backend.frame_count <= 2  # The block, and the loss.


class Stateful(Block):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(6), nn.Dropout(0.3)
        self.down = nn.utils.parametrizations.spectral_norm(self.down)

    def forward(self, x):
        return self.drop(super().forward(x))


@pytest.mark.parametrize("share", [True, 0.5])
def test_recomputing_with_dropout_and_buffers(share):
    check(lambda: Net(5, Stateful), recompute=share)


def test_recomputing_changes_no_bit_under_mixed_precision():
    grads = []
    for recompute in (False, True):
        build = functools.partial(llama, attention_dropout=0.3)
        model = sw.shard(built(build), precision="bf16", recompute=recompute)
        language_step(model, 0, 0)
        grads.append([each.grad.to_local() for each in model.parameters()])
    assert_same(*grads, rtol=0, atol=0)


@pytest.mark.ranks(2, transports=("p2p",))
@pytest.mark.parametrize(("share", "freed"), [(False, 0), (0.5, 2), (True, 4)])
def test_recomputing_frees_activations_and_gathers_no_more(share, freed):
    model, seen = sw.shard(Net(), recompute=share), []
    plain_step(model, 0, 0)
    plain_step(model, 0, 0)
    for block in model.blocks:
        block.down.register_forward_pre_hook(
            lambda _, args: seen.append(weakref.ref(args[0].untyped_storage()))
        )
    gatherer = model._shardwise.units[0].transports.all_gather
    with mock.patch.object(gatherer, "all_gather", wraps=gatherer.all_gather) as gathers:
        loss = model(torch.randn(3, 6)).sum()
        assert sum(each() is None for each in seen) == freed
        loss.backward()
    assert gathers.call_count == 5 + 2  # The root and the last two blocks stay.


def test_generating_with_a_cache():
    model, plain = sw.shard(built(llama), recompute=True, compile=True).eval(), built(llama).eval()
    tokens = torch.ones(1, 3, dtype=torch.long)
    assert_same(*(each.generate(tokens, max_new_tokens=3) for each in (model, plain)))


def test_recomputing_sees_what_the_first_run_saw():
    class Codebook(Block):
        def __init__(self):
            super().__init__()
            self.drop = nn.Dropout(0.3)
            self.register_buffer("codes", torch.randn(11000, 6))

        def forward(self, x, *, earlier):
            x = self.drop(super().forward(x * self.codes[0].clone() + earlier[-1]))
            self.codes.mul_(0.5)
            return x

    def forward(self, x):
        earlier = [x]
        for block in self.blocks:
            earlier.append(block(self.stem(earlier[-1]), earlier=earlier))
        return earlier[-1]

    def build():
        model = net_with(forward)()
        model.blocks = nn.ModuleList(Codebook() for _ in range(4))
        return model

    def program(model, rank, step):
        doubled = {name: each * 2 for name, each in model.named_parameters()}
        loss = torch.func.functional_call(model.train(), doubled, torch.randn(3, 6)).sin().mean()
        model.eval()
        loss.backward()

    check(build, program, recompute=True, steps=2, tolerance={"rtol": 1e-4, "atol": 1e-4})


@pytest.mark.parametrize(
    "option", [{"recompute": True}, {"compile": {"backend": "eager"}}], ids=str
)
def test_a_weight_that_changes_is_an_error(option):
    class Editing(Block):
        def forward(self, x):
            self.up.weight.data.clamp_(-0.1, 0.1)
            return super().forward(x)

    with pytest.raises(RuntimeError, match=r"up\.weight is edited in the forward"):
        sw.shard(Net(2, Editing), **option)(torch.ones(3, 6))
    model = sw.shard(Net(), **option)
    loss = model(torch.ones(3, 6)).sum()
    with torch.no_grad():
        model.blocks[1].up.weight.mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_model_that_checkpoints_its_own_blocks():
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, self.stem(x), use_reentrant=False)
        return x

    check(net_with(forward), shard=lambda model: sw.shard(model).compile(backend=counter()))


def test_inner_choices_are_kept_and_new_blocks_get_the_outer_ones():
    model = Net()
    sw.shard(model.stem, recompute=True), sw.shard(model.blocks[0], units=[])
    sw.shard(model, recompute=True).blocks.append(Block())
    plain_step(model, 0, 0)
    chosen = [each._shardwise.block for each in (model.stem, *model.blocks)]
    assert [each.recomputes and each.is_block for each in chosen] == [True, False, *[True] * 4]


def test_a_compiled_edit_through_data_that_only_a_later_call_makes():
    class Late(Block):
        def forward(self, x):
            if not self.training:
                self.up.weight.data.mul_(0.5)
            return super().forward(x)

    model = sw.shard(Net(2, Late), compile={"backend": "eager"})
    plain_step(model, 0, 0)
    with pytest.raises(RuntimeError, match=r"up\.weight is edited in the forward"):
        model.eval()(torch.ones(3, 6))
