"""`fully_shard` and its arguments, beside torch's own."""

import dataclasses
import functools
import inspect

import pytest
import torch
import torch.distributed.fsdp as torch_fsdp
from torch import nn
from torch.distributed.checkpoint import state_dict as checkpoints
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from shardwise import fsdp
from shardwise.fsdp import MixedPrecisionPolicy, fully_shard
from tests.harness.devices import DEVICE
from tests.harness.models import Net, unit_names
from tests.harness.oracle import (
    assert_same,
    assert_same_model,
    built,
    check,
    full,
    plain_step,
    rank,
)

on_two = pytest.mark.ranks(2)


def by_blocks(model, shard=fully_shard, **options):
    for block in model.blocks:
        shard(block, **options)
    return shard(model, **options)


def _parameters(function):
    def plain(value):
        if not dataclasses.is_dataclass(value):
            return value
        # A field that an older torch lacks has the default `None`.
        return {name: each for name, each in vars(value).items() if each is not None}

    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, plain(each.default)) for each in found]


def _public_functions(module):
    functions = {name: getattr(module, name, None) for name in fsdp.__all__}
    for name in ("FSDPModule", "UnshardHandle"):
        methods = vars(functions.pop(name)).items()
        functions |= {f"{name}.{key}": each for key, each in methods if not key.startswith("_")}
    return {name: _parameters(each) for name, each in functions.items() if each is not None}


def test_our_signatures_are_the_installed_torchs():
    ours = _public_functions(fsdp)
    for name, theirs in _public_functions(torch_fsdp).items():
        # An older torch has fewer arguments.
        assert ours[name][: len(theirs)] == theirs, name
    theirs = {
        name
        for name in torch_fsdp.__all__
        if "_fully_shard" in getattr(getattr(torch_fsdp, name), "__module__", "")
    }
    assert theirs <= set(fsdp.__all__)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("reshard", [None, True, False, 1])
def test_the_usual_loop(reshard):
    model = check(Net, shard=by_blocks, reshard_after_forward=reshard)
    assert isinstance(model, fsdp.FSDPModule)
    assert isinstance(model, Net)
    assert type(model).__name__ == "FSDPNet"
    root, block = (each._shardwise.owned[0].reshard for each in (model, model.blocks[0]))
    assert root.after_forward == (reshard is True)
    assert block.after_forward == (reshard is None or reshard is True)


@on_two
@pytest.mark.parametrize("policy", [MixedPrecisionPolicy, torch_fsdp.MixedPrecisionPolicy])
def test_mixed_precision_gives_what_fsdp2_gives(policy):
    dtypes = (torch.bfloat16, torch.float32)
    mesh = init_device_mesh(DEVICE, (torch.distributed.get_world_size(),))
    theirs = torch_fsdp.MixedPrecisionPolicy(*dtypes)
    results = []
    for model in (
        by_blocks(built(Net), mesh=mesh, mp_policy=policy(*dtypes)),
        by_blocks(built(Net), torch_fsdp.fully_shard, mesh=mesh, mp_policy=theirs),
    ):
        torch.manual_seed(rank())
        output = plain_step(model, 0, 0)
        results.append([output, full([each.grad for each in model.parameters()])])
    assert_same(*results)


class Scaled(Net):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([1.001, 0.999, 1.0, 1.002, 2019.0]))

    def forward(self, x):
        return super().forward(x) * self.gain


def keeping_the_gain(parameter):
    return parameter.dtype if parameter.shape == (5,) and parameter[-1] == 2019 else None


@on_two
@pytest.mark.parametrize("reduce_dtype", [None, torch.float32])
def test_a_parameter_that_keeps_its_own_dtype(reduce_dtype):
    options = {"reduce_dtype": reduce_dtype, "param_dtype_override_fn": keeping_the_gain}
    model = by_blocks(built(Scaled), mp_policy=MixedPrecisionPolicy(torch.bfloat16, **options))
    plain = built(Scaled).bfloat16()
    plain.gain.data = built(Scaled).gain.data
    x = torch.ones(3, 6)
    for each, given in ((model, x), (plain, x.bfloat16())):
        each(given).sum().backward()
    assert_same(model(x), plain(x.bfloat16()), rtol=0, atol=0)
    assert_same(model.gain.grad, plain.gain.grad)
    if hasattr(torch_fsdp.MixedPrecisionPolicy, "param_dtype_override_fn"):
        policy = torch_fsdp.MixedPrecisionPolicy(torch.bfloat16, **options)
        mesh = init_device_mesh(DEVICE, (2,))
        for shard in (fully_shard, torch_fsdp.fully_shard):
            assert_same(by_blocks(built(Scaled), shard, mesh=mesh, mp_policy=policy)(x), model(x))


@on_two
def test_an_override_that_cannot_be_honoured():
    def policy(override):
        return MixedPrecisionPolicy(torch.bfloat16, param_dtype_override_fn=override)

    with pytest.raises(ValueError, match=r"returned torch\.float16 for weight"):
        fully_shard(nn.Linear(2, 2), mp_policy=policy(lambda _: torch.float16))
    with pytest.raises(ValueError, match=r"models differ.*computed in its own dtype"):
        fully_shard(nn.Linear(2, 2), mp_policy=policy(lambda p: p.dtype if rank() else None))


@on_two
def test_sums_are_by_default_as_exact_as_this_torchs_fsdp2():
    mesh, policy, grads = init_device_mesh(DEVICE, (2,)), (torch.bfloat16,), []
    for module in (fsdp, torch_fsdp):
        own = module.MixedPrecisionPolicy(*policy)
        model = module.fully_shard(nn.Linear(1, 2, bias=False), mesh=mesh, mp_policy=own)
        model(torch.full((1,), 256.0 if rank() else 1.0)).sum().backward()
        grads.append(full(model.weight.grad))
    ours, theirs = ((each - 257 / 2).abs().max() for each in grads)  # 257 is no bf16 number.
    assert ours <= theirs


@on_two
def test_each_unit_casts_its_output():
    model, seen = by_blocks(Net(), mp_policy=MixedPrecisionPolicy(output_dtype=torch.float64)), []
    model.blocks[1].register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(torch.ones(1, 6))
    assert seen == [torch.float64]


@on_two
def test_a_list_of_modules_is_one_unit():
    def shard(model):
        listed = [model.blocks[0], model.blocks[2]]
        assert fully_shard(listed) is listed
        fully_shard(model)

    assert len(unit_names(check(Net, shard=shard))) == 2


@pytest.mark.ranks(2, 3)
def test_shard_placement_fn():
    model = check(
        Net, shard=by_blocks, shard_placement_fn=lambda p: Shard(1) if p.dim() == 2 else None
    )
    assert model.blocks[0].down.weight.placements == (Shard(1),)
    assert model.head.bias.placements == (Shard(0),)


@on_two
def test_ignored_params():
    model = Net()
    by_blocks(model, ignored_params={model.blocks[1].up.weight})
    plain = [name for name, each in model.named_parameters() if not isinstance(each, DTensor)]
    assert plain == ["blocks.1.up.weight"]


@on_two
def test_dp_mesh_dims_of_one_axis():
    mesh = init_device_mesh(DEVICE, (torch.distributed.get_world_size(),), mesh_dim_names=("dp",))
    check(Net, shard=by_blocks, mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims("dp"))


@on_two
def test_meta_then_to_empty_then_load():
    def shard(model):
        state = model.state_dict()
        with torch.device("meta"):
            vars(model).update(vars(Net()))
        by_blocks(model)
        with pytest.raises(RuntimeError, match="to_empty"):
            model(torch.ones(1, 6))
        model.to_empty(device=DEVICE).load_state_dict(state)

    check(Net, shard=shard)


@on_two
def test_an_initialiser_method_after_to_empty():
    class Model(Net):
        def init_weights(self):
            for parameter in self.parameters():
                nn.init.constant_(parameter, 0.5)
            self.head.weight.data[1].zero_()

    with torch.device("meta"):
        model = by_blocks(Model())
    model.to_empty(device=DEVICE).init_weights()
    reference = Model()
    reference.init_weights()
    assert_same_model(model, reference, "")


def _fifth_dim(parameter):
    return Shard(4)


@on_two
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload_policy": True}, "Use CPUOffloadPolicy"),
        ({"reshard_after_forward": 5}, "not supported"),
        ({"dp_mesh_dims": fsdp.DataParallelMeshDims("a", "b")}, "Name some of those"),
        ({"shard_placement_fn": _fifth_dim}, "a Shard of one of its dims"),
    ],
)
def test_what_is_not_supported_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fully_shard(Net(), **options)


@on_two
def test_register_fsdp_forward_method():
    class Model(Net):
        def _encode(self, batch):
            return batch["x"] @ self.stem.weight

    model = by_blocks(built(Model), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    fsdp.register_fsdp_forward_method(model, "_encode")
    batch = {"x": torch.eye(6)}
    assert_same(model._encode(batch), built(Model).stem.weight.bfloat16())
    with pytest.raises(ValueError, match="no method 'nothing'"):
        fsdp.register_fsdp_forward_method(model, "nothing")


@on_two
@pytest.mark.parametrize("as_full", [False, True, "broadcast"])
def test_torchs_state_dict_functions(as_full):
    options = checkpoints.StateDictOptions(
        full_state_dict=bool(as_full),
        broadcast_from_rank0=as_full == "broadcast",
        cpu_offload=as_full == "broadcast",
    )

    def step(model, optimizer):
        model(torch.full((2, 6), rank() + 1.0)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    models = by_blocks(Net()), by_blocks(Net())
    optimizers = [torch.optim.AdamW(each.parameters()) for each in models]
    step(models[0], optimizers[0])
    weights = checkpoints.get_model_state_dict(models[0], options=options)
    state = checkpoints.get_optimizer_state_dict(models[0], optimizers[0], options=options)
    checkpoints.set_model_state_dict(models[1], weights, options=options)
    state = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, state)
    checkpoints.set_optimizer_state_dict(models[1], optimizers[1], state, options=options)
    for pair in zip(models, optimizers, strict=True):
        step(*pair)
    assert_same(models[1].state_dict(), full(models[0].state_dict()))


@on_two
def test_torchs_distributed_checkpoint(tmp_path):
    saved, loaded = by_blocks(Net()), by_blocks(Net())
    torch.distributed.checkpoint.save(saved.state_dict(), checkpoint_id=tmp_path)
    torch.distributed.checkpoint.load(loaded.state_dict(), checkpoint_id=tmp_path)
    assert_same(loaded(torch.ones(1, 6)), saved(torch.ones(1, 6)))


class Doubled(torch.Tensor):
    """A tensor subclass that travels doubled, and is halved on arrival."""

    @staticmethod
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner):
        self.inner = inner

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        unwrap = functools.partial(torch.utils._pytree.tree_map_only, cls, lambda each: each.inner)
        result = func(*unwrap(args), **unwrap(kwargs or {}))
        keeps = ("detach", "slice", "_to_copy", "clone", "view", "alias")
        return cls(result) if func.overloadpacket.__name__ in keeps else result

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Doubled(inner["inner"])

    def fsdp_post_all_gather(self, outputs, factor, dtype, *, out=None):
        full = (outputs[0] / factor).to(dtype)
        return Doubled(full), (full,)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("arguments", [1, 5])
@pytest.mark.parametrize("dim", [0, -1])
def test_tensor_subclass_hooks(arguments, dim):
    calls = []

    def short(self, mesh):
        calls.append(mesh.size())
        return (self.inner * 2,), 2

    def long(self, mesh, size, stride, module, policy):
        assert (size, type(module), policy) == ((11, 6), nn.Linear, MixedPrecisionPolicy())
        return short(self, mesh)

    def shard(model):
        for block in model.blocks:
            block.up.weight = nn.Parameter(Doubled(block.up.weight.detach()))
        by_blocks(model, shard_placement_fn=lambda each: Shard(dim % each.dim()))

    Doubled.fsdp_pre_all_gather = short if arguments == 1 else long
    check(Net, shard=shard)
    assert len(calls) >= 3 * 6
