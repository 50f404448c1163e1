"""Operations on shards give the result of one process, or an error. None is wrong in silence."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import shardwise as sw
from shardwise.fsdp import MixedPrecisionPolicy, fully_shard
from tests.harness.models import Net, language_step, llama, net_with
from tests.harness.oracle import (
    assert_same,
    assert_same_model,
    built,
    check,
    full,
    mesh,
    plain_step,
    rank,
    ranks,
)

pytestmark = pytest.mark.ranks(2, transports=("p2p",))


@torch.library.custom_op("shardwise_tests::descend", mutates_args=("weight",))
def descend(grad: torch.Tensor, weight: torch.Tensor) -> None:
    weight.sub_(grad.flip(0), alpha=0.1)


# As bitsandbytes defines its own: the schema says what it writes, and no version counter moves.
torch.library.define("shardwise_tests::add", "(Tensor grad, Tensor(a!) weight) -> ()")
torch.library.impl(
    "shardwise_tests::add",
    "default",
    lambda grad, weight: (weight.data.sub_(grad.flip(0)), None)[1],
)

UPDATES = {
    "overload": lambda p: torch.ops.aten.add_.Tensor(p, p.grad, alpha=-0.1),
    "packet": lambda p: torch.ops.aten.sub_(p, p.grad),
    "out overload": lambda p: torch.ops.aten.cumsum.out(p.grad, 0, out=p),
    "custom_op": lambda p: descend(p.grad, p),
    "by keyword": lambda p: descend(weight=p.data, grad=p.grad),
    "schema only": lambda p: torch.ops.shardwise_tests.add(p.grad, p),
    "undeclared": lambda p: nn.functional.hardtanh(p, -0.1, 0.1, True),
    "all_reduce": lambda p: (dist.all_reduce(p.grad, dist.ReduceOp.MAX), p.sub_(p.grad)),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("in_step", [False, True])
def test_an_operator_that_writes_a_weight(update, in_step):
    class Custom(torch.optim.Optimizer):
        @torch.no_grad()
        def apply(self):
            for each in self.param_groups[0]["params"]:
                UPDATES[update](each)

        def step(self):
            return in_step and self.apply()

        def zero_grad(self):
            in_step or self.apply()
            super().zero_grad()

    check(Net, optimizer=lambda parameters: Custom(parameters, {}), steps=2)


CHOICES = {
    "weights": lambda a, b: [a, b][rank()].norm(),
    "data": lambda a, b: [a, b][rank()].data.mean(),
    "gradients": lambda a, b: [a, b][rank()].grad.sum(),
    "a weight or its gradient": lambda a, b: [a, a.grad][rank()].abs().max(),
    "derived": lambda a, b: ([a, b][rank()].detach() * 2).square().norm(),
    "factors": lambda a, b: (a.detach() * (rank() + 1)).norm(),
    "operations": lambda a, b: [a.sum, a.norm][rank()](),
    "orders": lambda a, b: a.norm(1 + rank()),
    "full_tensor": lambda a, b: full([a, b][rank()]),
    "foreach": lambda a, b: torch._foreach_norm([a.grad, b.grad][:: 1 - 2 * rank()]),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_ranks_that_ask_for_different_things_each_get_their_own(choice):
    found = []
    for model in (sw.shard(built(Net)), built(Net)):
        model(torch.arange(6.0)).square().sum().backward()
        found.append(CHOICES[choice](model.blocks[0].up.weight, model.blocks[1].up.weight))
        plain_step(model, 0, 0)
    assert_same(*(torch.stack(list(each)) if choice == "foreach" else each for each in found))


@pytest.mark.parametrize("of", ["data", "grad"])
def test_a_view_follows_its_weight(of):
    results = []
    for model in (sw.shard(built(Net)), built(Net)):
        optimizer, seen = torch.optim.AdamW(model.parameters(), 0.1, eps=1e-3, fused=True), []
        torch.manual_seed(1)
        plain_step(model, 0, 0)
        view = getattr(model.head.weight, of).view(-1)
        for _ in range(3):
            optimizer.step()
            view.clamp_(-0.3, 0.3)
            plain_step(model, 0, 0)
            seen += [view[4:].clone(), view.sum()]
        results.append((seen, model.state_dict()))
    assert_same(*results)


def test_a_view_with_gradients_that_is_kept_between_steps():
    views = {}

    def program(model, rank, step):
        if model not in views:
            views[model] = model.head.weight[1:3]
        (model(torch.randn(3, 6)).mean() + views[model].square().sum()).backward()

    check(Net, program)


@pytest.mark.parametrize("kind", [nn.Parameter, torch.clone])
def test_a_plain_tensor_takes_a_shards_data(kind):
    model, plain = sw.shard(built(Net)), kind(torch.zeros(5, 6))
    plain.data = model.head.weight.data.clone()
    assert not isinstance(plain.data, DTensor)
    assert_same(plain.detach(), built(Net).head.weight.detach())


@pytest.mark.parametrize("kind", ["pissa", "vera", "dora"])
def test_adapters_that_are_added_and_merged_after_sharding(kind):
    import peft

    torch.set_default_device(None)  # PEFT draws on the host.
    options = {"r": 2, "target_modules": ["q_proj"]}
    config = {
        "pissa": lambda: peft.LoraConfig(init_lora_weights="pissa", **options),
        "dora": lambda: peft.LoraConfig(use_dora=True, init_lora_weights=False, **options),
        "vera": lambda: peft.VeraConfig(init_weights=False, **options),
    }[kind]
    results = []
    for model in (sw.shard(built(llama)), built(llama)):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, config())
        language_step(model, 0, 0)
        torch.optim.SGD(model.parameters(), lr=0.5).step()
        model.merge_adapter()
        results.append(model.state_dict())
    assert_same(*results)


SHORT = [(1, 24), (1,), (1, 1), (1, 3, 2)]


@pytest.mark.ranks(2, 3, transports=("p2p",))
@pytest.mark.parametrize("shape", SHORT, ids=str)
def test_edits_of_a_weight_with_fewer_rows_than_ranks(shape):
    values = torch.randn(shape)
    models = [nn.ParameterList([torch.ones(shape)]) for _ in range(2)]
    for (weight,) in (sw.shard(models[0]), models[1]):
        with torch.no_grad():
            weight.copy_(values).mul_(values[0]).addcmul_(values, weight).lerp_(values, 0.5)
            torch._foreach_add_([weight], [values])
            weight.masked_fill_(values < -1, 3)
    assert_same_model(*models, "")


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("order", [2, torch.inf])
def test_torchs_clip_across_two_meshes_and_on_empty_shards(foreach, order):
    def build():
        return nn.Sequential(Net(), nn.Linear(5, 1))

    model, plain = built(build), built(build)
    sw.shard(model[0], mesh=mesh(ranks(), 1, 1))
    sw.shard(model[1])
    norms = []
    for each in (model, plain):
        each(torch.ones(2, 6)).square().mean().backward()
        norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.01, order, foreach=foreach))
    assert_same(*norms)
    assert_same_model(model, plain, "")


@pytest.mark.parametrize("call", ["unsqueeze_", "resize_", "__dlpack__"])
def test_what_cannot_be_done_is_refused_by_name(call):
    model = sw.shard(Net())
    weight = model.head.weight
    with torch.no_grad(), pytest.raises(RuntimeError, match=rf"{call} .*head\.weight.*gathered"):
        getattr(weight, call)(*[] if "dlpack" in call else [1])


# Edits to gathered copies


def _assign(weight):
    weight.data = weight.data * 0.5


HIDDEN_EDITS = {
    "data": lambda w: w.data.mul_(0.5),
    "data =": _assign,
    "data of a view": lambda w: w[1].data.zero_(),
    "data of detach": lambda w: w.detach().data.mul_(0.5),
    "numpy": lambda w: w.detach().numpy().__imul__(0.5),
    "numpy of a view": lambda w: w.data.view(-1)[4:].numpy().fill(0.1),
}


@pytest.mark.cpu("NumPy")
@pytest.mark.parametrize("edit", HIDDEN_EDITS)
def test_an_edit_in_forward_that_autograd_does_not_see(edit):
    def forward(self, x):
        HIDDEN_EDITS[edit](self.head.weight)
        return Net.forward(self, x)

    check(net_with(forward))


@pytest.mark.cpu("DLPack")
def test_a_kernel_that_writes_through_a_pointer_in_forward():
    def forward(self, x):
        torch._foreach_add_([torch.from_dlpack(self.head.weight.detach())], 0.1)
        return Net.forward(self, x)

    check(net_with(forward))


def test_a_weight_that_the_model_keeps_from_an_earlier_forward():
    def forward(self, x):
        return Net.forward(self, x) * vars(self).setdefault("kept", self.head.bias)

    model = check(net_with(forward))
    vars(model).pop("kept")
    with torch.no_grad():
        model(torch.ones(6))
        model.kept.zero_()
    with pytest.raises(RuntimeError, match=r"head\.bias was modified through a reference"):
        model(torch.ones(6))


@pytest.mark.cpu("NumPy")
def test_reading_through_numpy_is_no_edit():
    def forward(self, x):
        return Net.forward(self, x) * float(self.head.weight.detach().numpy().max())

    model = sw.shard(net_with(forward)(), precision="fp16")
    plain_step(model, 0, 0)
    assert model.head.weight.grad is not None


@pytest.mark.cpu("NumPy")
@pytest.mark.parametrize("edit", HIDDEN_EDITS)
def test_an_edit_after_unshard(edit):
    def program(model, rank, step):
        getattr(model, "unshard", bool)()
        HIDDEN_EDITS[edit](model.head.weight)
        getattr(model, "reshard", bool)() if step else None
        plain_step(model, rank, step)

    check(Net, program, shard=fully_shard)


def test_an_edit_after_unshard_in_low_precision_is_refused():
    model = fully_shard(built(Net), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model.unshard()
    model.head.weight.data.mul_(0.999)
    with pytest.raises(RuntimeError, match=r"head\.weight is modified in place"):
        model.reshard()
    assert_same_model(model, built(Net), "")


def _scale_data(weight):
    weight.data *= 0.999


EXACT = {"mul_": lambda w: w.mul_(0.999), "data *=": _scale_data}


@pytest.mark.parametrize("edit", EXACT)
def test_a_small_edit_in_a_bf16_forward_is_exact(edit):
    def forward(self, x):
        with torch.no_grad():
            EXACT[edit](self.head.weight)
        return self.head(x)

    model, plain = sw.shard(built(net_with(forward)), precision="bf16"), built(net_with(forward))
    for each in (model, plain) * 3:
        plain_step(each, 0, 0)
    assert_same(model.head.weight, plain.head.weight, rtol=0, atol=0)


LOSSY = {
    "view": lambda m: m.weight[0].mul_(0.999),
    "copy_": lambda m: m.weight.copy_(m.weight * 0.999),
    "data =": lambda m: setattr(m.weight, "data", m.weight * 0.999),
    "through parameters()": lambda m: next(m.parameters()).data.copy_(m.weight * 0.999),
}


@pytest.mark.parametrize("edit", LOSSY)
def test_any_other_edit_in_a_bf16_forward_is_refused(edit):
    def forward(self, x):
        with torch.no_grad():
            LOSSY[edit](self.head)
        return self.head(x)

    model = sw.shard(built(net_with(forward)), precision="bf16")
    with pytest.raises(RuntimeError, match=r"head\.weight is modified in place.*override_fn"):
        model(torch.ones(1, 6))
    assert_same_model(model, built(Net), "")


def test_a_method_and_max_norm_edit_exactly_under_bf16():
    class Table(nn.Embedding):
        @torch.no_grad()
        def shrink(self):
            self.weight[2].mul_(0.999)

    for options in ({}, {"max_norm": 1.0}):
        plain = built(lambda options=options: Table(5, 6, **options))
        model = sw.shard(copy.deepcopy(plain), precision="bf16")
        for each in (model, plain):
            each.shrink()
            each(torch.tensor([1, 2]))
        assert_same(model.weight, plain.weight, rtol=0, atol=0)


@pytest.mark.parametrize("writeback", [None, False, True])
def test_loading_inside_gathered(writeback):
    model, other = sw.shard(built(Net)), Net()

    def load():
        with sw.gathered(model, writeback):
            rank() or model.load_state_dict(other.state_dict())

    if writeback is None:
        with pytest.raises(RuntimeError, match=r"stem\.weight was modified.*writeback=True"):
            load()
    else:
        load()
    assert_same_model(model, other if writeback else built(Net), "")


def test_an_edit_inside_gathered_that_only_reorders_values_is_noticed():
    model = sw.shard(Net())
    with pytest.raises(RuntimeError, match="was modified"), sw.gathered(model):
        model.stem.weight.data = model.stem.weight.data.flip(0)


# Files of shards


def saved_by_the_first_rank(state):
    file = io.BytesIO()
    torch.save(state, file)
    files = [file.getvalue()]
    dist.broadcast_object_list(files)
    return torch.load(io.BytesIO(files[0]))


@pytest.mark.parametrize("way", ["load_state_dict", "assign", "copy_", "data ="])
def test_another_ranks_shard_never_loads(way):
    source, model = (
        fully_shard(nn.Linear(6, 6, False)),
        sw.shard(built(lambda: nn.Linear(6, 6, False))),
    )
    state = saved_by_the_first_rank(source.state_dict())
    if rank():
        with torch.no_grad(), pytest.raises(RuntimeError, match="part that rank 0 of 2 had"):
            if way == "copy_":
                model.weight.copy_(state["weight"])
            elif way == "data =":
                model.weight.data = state["weight"]
            else:
                model.load_state_dict(state, assign=way == "assign")
    assert_same_model(model, built(lambda: nn.Linear(6, 6, False)), "")


def test_each_rank_loads_its_own_file():
    source, model, file = sw.shard(built(Net)), sw.shard(Net()), io.BytesIO()
    torch.save(source.state_dict(), file)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same(model(torch.ones(6)), built(Net)(torch.ones(6)))


def test_saving_a_view_and_a_gradient():
    model, plain, file = sw.shard(built(Net)), built(Net), io.BytesIO()
    for each in (model, plain):
        each(torch.ones(6)).sum().backward()
    torch.save([model.head.weight.detach()[1], model.head.bias.grad], file)
    expected = [plain.head.weight.detach()[1], plain.head.bias.grad]
    assert_same(torch.load(io.BytesIO(file.getvalue())), expected)


def test_loading_by_swapping_tensors():
    model = sw.shard(Net())
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict(built(Net).state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_same(model(torch.ones(6)), built(Net)(torch.ones(6)))


# Neighbours


def test_other_dtensors_on_our_mesh_are_torchs_own():
    grid = sw.shard(Net()).head.weight.device_mesh
    own = distribute_tensor(torch.ones(4, 2), grid, [Shard(0)])
    assert type(own * 2) is DTensor and own.sum().placements[0].is_partial()
    assert DTensor.__torch_function__ is torch._C._disabled_torch_function_impl


def test_another_optimizer_is_searched_once():
    from shardwise._hooks import optimizers

    sw.shard(Net())
    optimizer, rebind, calls = torch.optim.SGD(Net().parameters()), optimizers.rebind, []
    optimizer.step()
    optimizers.rebind = lambda each: (calls.append(each), rebind(each))[1]
    try:
        optimizer.step()
    finally:
        optimizers.rebind = rebind
    assert not calls


def test_a_step_that_raises_leaves_edits_tracked():
    model = sw.shard(Net())
    with pytest.raises(ZeroDivisionError):
        torch.optim.SGD(model.parameters()).step(lambda: 1 / 0)
    model.head.weight.data.fill_(rank())
    with pytest.raises(RuntimeError, match="drifted apart"):
        model(torch.ones(6))


def test_a_compiled_step():
    def compiled(parameters):
        optimizer = torch.optim.AdamW(parameters, eps=1e-3)
        optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
        return optimizer

    check(lambda: Net(1), optimizer=compiled, steps=2)


def test_a_frozen_16_bit_average_follows_master_weights():
    model = sw.shard(built(Net).bfloat16(), precision="bf16")
    average = copy.deepcopy(model).requires_grad_(False)
    plain_step(model, 0, 0)
    with torch.no_grad():
        model.head.weight.fill_(1), average.head.weight.fill_(0)
        torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.5)
        average.head.weight.lerp_(model.head.weight, 0.5)
    assert_same(average.head.weight, torch.full((5, 6), 0.75).bfloat16())
