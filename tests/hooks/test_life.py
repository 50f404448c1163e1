"""A model's whole life: edits, copies, new parameters, errors, loading."""

import contextlib
import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import shardwise as sw
from tests.harness.models import Block, Net, language_step, llama, net_with
from tests.harness.oracle import (
    assert_same,
    assert_same_model,
    built,
    check,
    if_sharded,
    is_sharded,
    plain_step,
    rank,
    ranks,
)

pytestmark = pytest.mark.ranks(2)


def same_batch_step(model, optimizer, seed):
    torch.manual_seed(seed)
    optimizer.zero_grad()
    plain_step(model, 0, 0)
    optimizer.step()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.Adafactor])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_an_optimizer_built_before_sharding(kind, steps_before):
    reference, model = built(Net), built(Net)
    for each in (reference, model):
        optimizer = kind(each.parameters(), lr=0.01)
        torch.optim.lr_scheduler.StepLR(optimizer, 9)  # It holds on to the class's `step`.
        for step in range(3):
            if step == steps_before and each is model:
                sw.shard(model)
            same_batch_step(each, optimizer, step)
    assert_same_model(model, reference, "", rtol=1e-3, atol=1e-4)


def test_the_old_parameters_hold_no_memory():
    model = Net()
    old = model.head.weight
    storage = weakref.ref(old.untyped_storage())
    sw.shard(model)
    assert storage() is None
    assert old.shape == (5, 6)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_freezing_and_unfreezing(precision):
    def program(model, rank, step):
        for index, block in enumerate(model.blocks):
            block.requires_grad_((index + step) % 2 == 0)
        model.head.bias.requires_grad_(step > 1)
        plain_step(model, rank, step)

    tolerance = precision and {"rtol": 0.05, "atol": 0.03}
    check(Net, program, steps=4, precision=precision, tolerance=tolerance)


def _assign(parameter, value):
    parameter.data = value


def _set(tensor, index, value):
    tensor[index] = value


EDITS = {
    "mul_": lambda w: w.mul_(0.5),
    "data.clamp_": lambda w: w.data.clamp_(-0.1, 0.1),
    "data =": lambda w: _assign(w, w.data * 0.5),
    "data = plain": lambda w: _assign(w, torch.arange(66.0).view(11, 6) / 66),
    "copy_ of plain": lambda w: w.copy_(torch.arange(66.0).view(11, 6) / 66),
    "row =": lambda w: _set(w, 7, 0.0),
    "data[rows] =": lambda w: _set(w.data, slice(4, 8), torch.ones(6)),
    "columns =": lambda w: _set(w, (slice(None), 2), 1.0),
    "mask =": lambda w: _set(w.data, w.data < 0, 0.0),
    "rows.zero_": lambda w: w[:7].zero_(),
    "data[row].fill_": lambda w: w.data[9].fill_(0.3),
    "rows *=": lambda w: w[2:9][1:].mul_(2),
    "chunk": lambda w: w.data.chunk(4)[2].zero_(),
    "diagonal": lambda w: w.diagonal().fill_(1),
    "view of rows": lambda w: w[2:8].view(-1)[3:].zero_(),
    "two views": lambda w: [each.mul_(2) for each in (w[1], w.t()[2, 2:], w[9, :2])],
    "index_copy_": lambda w: w.index_copy_(0, torch.tensor([1, 8]), torch.ones(2, 6)),
    "out=": lambda w: torch.mul(torch.ones(11, 6), 0.1, out=w),
    "tril_": lambda w: w.tril_(),
    "foreach": lambda w: torch._foreach_mul_([w], 0.5),
    "eye_": nn.init.eye_,
    "normal_": lambda w: (torch.manual_seed(4), nn.init.normal_(w, std=0.2)),
    "trunc_normal_": lambda w: (torch.manual_seed(4), nn.init.trunc_normal_(w, std=0.2)),
    "orthogonal_": lambda w: (torch.manual_seed(4), nn.init.orthogonal_(w)),
    "noise": lambda w: (torch.manual_seed(4), w.add_(torch.randn_like(w), alpha=0.1)),
    "init": lambda w: nn.init.constant_(w, 0.1),
    "mask mul_": lambda w: w.mul_(torch.arange(6) % 2),
}


@pytest.mark.ranks(2, transports=("strict",))
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("where", ["between steps", "in forward"])
def test_weight_edits(edit, where):
    def apply(model):
        with torch.no_grad():
            EDITS[edit](model.blocks[1].up.weight)

    def forward(self, x):
        if where == "in forward":
            apply(self)
        return Net.forward(self, x)

    def program(model, rank, step):
        with torch.no_grad():
            model(torch.randn(3, 6))
        if where == "between steps":
            apply(model)
        return plain_step(model, rank, step)

    check(net_with(forward), program, reshard_after_forward=False)


def test_a_weight_edited_after_its_unit_has_run():
    def forward(self, x):
        weight = self.blocks[0].up.weight
        with torch.no_grad():
            x = self.blocks[1](self.blocks[0](x))
            weight.mul_(0.9)
        return self.blocks[0](self.blocks[2](x))

    check(net_with(forward))


def test_a_momentum_encoder_updated_inside_forward():
    def forward(self, x):
        with torch.no_grad():
            pairs = zip(self.blocks[0].parameters(), self.blocks[1].parameters(), strict=True)
            for query, key in pairs:
                key.data = key.data * 0.9 + query.data * 0.1
        return self.blocks[0](x) - self.blocks[1](x).detach()

    check(net_with(forward))


def test_deepcopy_is_a_model_of_its_own():
    def shard(models):
        sw.shard(models[0])
        models[1] = copy.deepcopy(models[0])

    def program(models, rank, step):
        return plain_step(models[step % 2], rank, step)

    check(lambda: nn.ModuleList([built(Net), built(Net)]), program, shard=shard)


def test_deepcopy_of_a_part_appended_as_a_new_layer():
    def grow(model):
        model.blocks.append(copy.deepcopy(model.blocks[1]))
        return model

    def shard(model):
        del model.blocks[4]
        grow(sw.shard(model))

    check(lambda: grow(Net()), shard=shard)


def test_weight_averaging():
    results = []
    for model in (built(Net), sw.shard(built(Net))):
        ema = torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
        averages = [torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=f) for f in (None, ema)]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            same_batch_step(model, optimizer, step)
            for average in averages:
                average.update_parameters(model)
        results.append([average(torch.ones(2, 6)) for average in averages])
    assert_same(results[1], results[0])


def test_a_deleted_model_is_freed():
    model = sw.shard(Net())
    plain_step(model, 0, 0)
    storage = weakref.ref(model.head.weight.to_local().untyped_storage())
    del model
    if rank() == 0:  # Ranks collect garbage at different times.
        gc.collect()
        assert storage() is None
    check(Net)


def test_pickling_is_refused():
    with pytest.raises(RuntimeError, match="full_state_dict"):
        torch.save(sw.shard(Net()), io.BytesIO())


class Explode(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("who", [(0,), (1,), (0, 1)])
def test_a_step_after_running_out_of_memory(where, who):
    def forward(self, x, fail=False):
        x = self.blocks[1](self.blocks[0](self.stem(x)))
        if fail and where == "forward":
            raise torch.OutOfMemoryError("out of memory")
        return self.blocks[3](self.blocks[2](Explode.apply(x) if fail else x))

    def program(model, rank, step):
        if is_sharded(model) and step != 1:
            with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
                model(torch.ones(3, 6), rank in who).sum().backward()
            model.zero_grad()
        return plain_step(model, rank, step)

    check(net_with(forward), program)


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_of_plain_tensors(assign):
    def build():
        model = Net()
        model.blocks[1].up.weight = model.blocks[0].up.weight
        return model

    def shard(model):
        state = copy.deepcopy(model.state_dict())
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        sw.shard(model)(torch.ones(1, 6))
        model.load_state_dict(state, assign=assign)

    check(build, shard=shard)


def test_load_state_dict_of_shards_and_of_a_wrong_shape():
    source, model = sw.shard(built(Net)), sw.shard(Net())
    model.load_state_dict(source.state_dict())
    assert_same_model(model, built(Net), "")
    with pytest.raises(RuntimeError, match=r"size mismatch for head\.bias"):
        model.load_state_dict({"head.bias": torch.ones(7)}, strict=False)


def test_optimizer_state_loaded_from_one_process():
    reference = built(Net)
    original = torch.optim.AdamW(reference.parameters())
    same_batch_step(reference, original, 0)
    model = sw.shard(copy.deepcopy(reference))
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(copy.deepcopy(original.state_dict()))
    same_batch_step(reference, original, 1)
    same_batch_step(model, optimizer, 1)
    assert_same_model(model, reference, "")


def _new_head(model):
    model.head = nn.Linear(6, 2)


def _new_weight(model):
    model.blocks[0].up.weight = nn.Parameter(torch.randn(11, 6))


def _new_shape(model):
    model.head.weight, model.head.bias = nn.Parameter(torch.randn(9, 6)), None


def _new_block(model):
    model.blocks.insert(1, Block())


def _new_tie(model):
    model.blocks[0].up.weight = model.blocks[1].up.weight


def _new_data(model):
    model.head.weight.data, model.head.bias.data = torch.randn(9, 6), torch.randn(9)


def _weight_norm(model):
    nn.utils.parametrizations.weight_norm(model.head)


@pytest.mark.parametrize(
    "change", [_new_data, _weight_norm, _new_head, _new_weight, _new_shape, _new_block, _new_tie]
)
def test_parameters_added_after_sharding_are_sharded_too(change):
    def changed(model):
        torch.manual_seed(5)
        change(model)
        return model

    def shard(model):
        vars(model).update(vars(built(Net)))
        changed(sw.shard(model))

    model = check(lambda: changed(Net()), shard=shard)
    assert all(isinstance(each, DTensor) for each in model.parameters())


@pytest.mark.parametrize("adapters_first", [True, False])
def test_lora(adapters_first):
    import peft

    def adapt(model):
        torch.manual_seed(5)
        config = peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    def shard(model):
        if adapters_first:
            return sw.shard(model)
        vars(model).update(vars(adapt(sw.shard(built(llama)))))

    check(lambda: adapt(llama()), language_step, shard=shard, steps=2)


def test_a_shallow_copy_shares_the_weights_and_runs_as_itself():
    def program(model, rank, step):
        model.factor = 1
        other = copy.copy(model)
        other.factor = 3
        return plain_step(other, rank, step), plain_step(model, rank, step)

    check(net_with(lambda self, x: Net.forward(self, x) * self.factor), program)


def test_running_out_of_memory_at_the_very_end_of_backward():
    def program(model, rank, step):
        if step == 0:
            model.blocks[3].up.weight.register_hook(lambda grad: grad * 2)
        if is_sharded(model):
            policy = model._shardwise.owned[0].grad_policy
            policy.hook = (lambda _: Explode.backward(None, None)) if rank == 0 else None
            with pytest.raises(torch.OutOfMemoryError):
                model(torch.ones(3, 6)).sum().backward()
            policy.hook = None
            model.zero_grad()
        plain_step(model, rank, step)

    check(Net, program)


@pytest.mark.parametrize("caught_inside", [False, True])
def test_an_error_in_join_while_another_rank_only_serves(caught_inside):
    def program(model, rank, step):
        if is_sharded(model):
            with pytest.raises((IndexError, RuntimeError)), sw.join(model):
                if rank == 0:
                    with contextlib.suppress(*[IndexError] * caught_inside):
                        model(torch.ones(3, 6), [0, 9])
        with if_sharded(sw.join, model):
            return plain_step(model, rank, step)

    check(Net, program)


def test_a_new_head_that_no_call_of_the_model_notices():
    results = []
    for model in (built(Net), sw.shard(built(Net))):
        torch.manual_seed(1)
        model.head = nn.Linear(6, 2)
        optimizer = torch.optim.SGD(model.head.parameters(), lr=0.1)
        batches = torch.randn(ranks(), 3, 6)
        x = batches[rank()] if is_sharded(model) else batches
        model.head(x).square().mean().backward()
        optimizer.step()
        results.append(model.head.weight.detach())
    assert_same(results[1], results[0])


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("in_gathered", [True, False])
def test_resizing_the_vocabulary(tied, in_gathered):
    def program(model, rank, step):
        if step == 1:
            torch.manual_seed(9)
            inside = (
                if_sharded(sw.gathered, model, True) if in_gathered else contextlib.nullcontext()
            )
            with inside:
                model.resize_token_embeddings(58)
        return language_step(model, rank, step).item()

    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    check(lambda: llama(tie_word_embeddings=tied), program, optimizer=sgd, steps=2)


def test_swapping_data_in_forward_and_back():
    def forward(self, x):
        kept = self.head.weight.data
        self.head.weight.data = kept.sign()
        output = Net.forward(self, x)
        self.head.weight.data = kept
        return output

    check(net_with(forward))
