"""A model's memory goes with its last reference, and not before."""

import contextlib
import copy
import gc
import inspect
import types
import weakref

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise import fsdp
from tests.harness.models import Net, language_step, llama
from tests.harness.oracle import assert_same, built, mesh, plain_step, rank

pytestmark = pytest.mark.ranks(2, transports=("strict",))
PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


@contextlib.contextmanager
def no_collections():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def memory_of(model):
    tensors = [each for p in model.parameters() for each in (p, p.grad) if each is not None]
    return [weakref.ref(each._local_tensor) for each in tensors]


def by_blocks(model):
    for each in (*model.blocks, model):
        fsdp.fully_shard(each)
    return model


def on_meta():
    with torch.device("meta"):
        return Net()


WAYS = {
    "plain": lambda: sw.shard(Net()),
    "options": lambda: sw.shard(Net(), precision="bf16", recompute=True, offload=True),
    "compile": lambda: sw.shard(Net(), compile={"backend": "eager"}),
    "meta": lambda: sw.shard(on_meta()),
    "copy": lambda: copy.deepcopy(sw.shard(Net())),
    "fully_shard": lambda: by_blocks(Net()),
    "tensor": lambda: sw.shard(Net(), mesh=mesh(tensor=2), tensor_plan=PLAN),
    "llama": lambda: sw.shard(llama(num_hidden_layers=2)),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_last_reference_frees_shards_and_gradients(way):
    step = language_step if way == "llama" else plain_step

    def train():
        model = WAYS[way]()
        optimizer = torch.optim.AdamW(model.parameters())
        for index in range(2):
            step(model, 0, index)
            optimizer.step()
        return memory_of(model)

    train()  # A first import leaves cycles with the frames that caused it.
    with no_collections():
        assert not any(each() is not None for each in train())


def test_a_forward_without_a_backward_keeps_nothing():
    with no_collections():
        model = sw.shard(Net())
        model(torch.randn(3, 6))
        memory = memory_of(model)
        del model
        assert not any(each() is not None for each in memory)


@pytest.mark.parametrize("has_cycle", [False, True])
def test_a_method_keeps_its_module(has_cycle):
    def build():
        model = Net()
        model.selves = [model] * has_cycle
        return model

    x, plain = torch.randn(3, 6), built(Net)
    assert_same(sw.shard(built(build)).forward(x), plain(x))
    whole, part = sw.shard(built(build)).forward, sw.shard(built(build)).blocks[1].forward
    for generation in range(3):
        gc.collect(generation)
        assert_same((whole(x), part(x)), (plain(x), plain.blocks[1](x)))
    whole.__self__.load_state_dict(plain.state_dict())
    memory = memory_of(whole.__self__)
    del whole
    gc.collect()
    assert not any(each() is not None for each in memory)


def test_a_wrapper_passes_for_a_bound_method():
    model, x = sw.shard(built(Net)), torch.randn(3, 6)
    assert inspect.ismethod(model.forward) and model.forward.__self__ is model
    assert model.forward.__name__ == "forward" and type(model) is Net
    assert model.forward == types.MethodType(model.forward.__func__, model)
    assert weakref.WeakMethod(model.forward)() == model.forward
    twin = copy.copy(model)
    assert twin.forward.__self__ is twin
    twin.forward = types.MethodType(twin.forward.__func__, twin)  # As Accelerate does.
    del model
    assert_same(twin(x), built(Net)(x))


def test_a_child_outlives_its_parent():
    head, plain, x = sw.shard(built(Net)).head, built(Net).head, torch.ones(3, 6)
    for each in (head, plain):
        each(x).sum().backward()
    assert_same(head.weight.grad, plain.weight.grad)


@pytest.mark.parametrize("is_early", [False, True])
def test_a_backward_and_a_step_outlive_the_model(is_early):
    model, plain, x = built(Net), built(Net), torch.ones(3, 6)
    early = list(model.parameters())
    sw.shard(model)
    shards = list(model.parameters())
    optimizer = torch.optim.SGD(early if is_early else shards, 0.1)
    loss = model(x, [rank()]).sum()
    del model
    loss.backward()
    del loss
    optimizer.step()
    (sum(plain(x, [index]).sum() for index in range(2)) / 2).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert_same(shards, list(plain.parameters()))


def test_ranks_drop_a_model_at_different_times():
    kept, dropped = sw.shard(Net()), sw.shard(Net())
    optimizer = torch.optim.SGD(kept.parameters(), 0.1)
    plain_step(dropped, 0, 0)
    for step in range(3):
        if step == rank():
            del dropped
        plain_step(kept, 0, step)
        optimizer.step()


def test_the_users_finalizers_still_run():
    finalized = []

    class Mixin:
        def __del__(self):
            finalized.append(type(self).__name__)

    class Late(nn.Linear, Mixin):
        pass

    forward = sw.shard(Late(6, 6)).forward
    Late(6, 6)
    forward(torch.ones(6))
    assert finalized == ["Late"]
    del forward
    gc.collect()
    assert finalized == ["Late"] * 2
