"""What programs that are built on FSDP2 expect of it."""

import copy
import functools

import pytest
import torch
import torch.distributed.fsdp as torch_fsdp
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardwise as sw
from shardwise import fsdp
from tests.harness.commands import TORCHRUN, run
from tests.harness.devices import DEVICE
from tests.harness.models import Net
from tests.harness.oracle import assert_same, built, check, full, rank, ranks
from tests.harness.runs import ONE_TRANSPORT

BOTH = (torch_fsdp.fully_shard, fsdp.fully_shard)


@functools.cache
def grid(**sizes):
    return init_device_mesh(DEVICE, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4))


def batch(index):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(index), device="cpu").to(
        DEVICE
    )


def gradients(model):
    return {name: full(each.grad) for name, each in model.named_parameters()}


def mean_gradients(build, count):
    plain = built(build)
    (sum(plain(batch(index)).square().sum() for index in range(count)) / count).backward()
    return gradients(plain)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_modules_are_torchs_fsdp_modules_and_their_slices_are_not():
    model = built(mlp)
    for each in (*model, model):
        fsdp.fully_shard(each)
    for each in (model, model[0], copy.deepcopy(model)):
        assert isinstance(each, torch_fsdp.FSDPModule)
        assert torch_fsdp.fully_shard.state(each) is fsdp.fully_shard.state(each) is not None
    assert type(model[:1]) is nn.Sequential
    assert_same(model[1:](model[:1](batch(0))), built(mlp)(batch(0)))
    assert isinstance(copy.deepcopy(fsdp.fully_shard(nn.ReLU())), torch_fsdp.FSDPModule)
    assert {each.dtype for each in model.double().parameters()} == {torch.float64}


@pytest.mark.parametrize("is_fsdp", [True, False])
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_torchs_replicate_around_a_sharded_part(is_fsdp):
    model = built(mlp)
    (fsdp.fully_shard if is_fsdp else sw.shard)(model[1])
    with pytest.raises(RuntimeError, match=r"cannot wrap 1\.weight"):
        nn.parallel.DistributedDataParallel(model)
    replicate(model)
    model(batch(rank())).square().sum().backward()
    assert_same(gradients(model), mean_gradients(mlp, 2))


@pytest.mark.parametrize("sizes", [{"dp": 4}, {"dp": 2, "tp": 2}, {"copies": 2, "dp": 2}])
@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_parameters_on_the_entire_mesh(sizes):
    mesh, model = grid(**sizes), built(mlp)
    for layer, dim in zip(model, (0, 1), strict=True):
        for name, each in layer.named_parameters():
            split = Shard(dim) if dim < each.dim() else Replicate()
            placements = [split if axis == "tp" else Replicate() for axis in sizes]
            layer.register_parameter(name, nn.Parameter(distribute_tensor(each, mesh, placements)))
    dims = fsdp.DataParallelMeshDims("dp", "copies" if "copies" in sizes else None)
    for each in (*model, model):
        fsdp.fully_shard(each, mesh=mesh, dp_mesh_dims=dims)
    count = ranks() // sizes.get("tp", 1)
    placements = [Replicate() if axis == "tp" else Shard(0) for axis in sizes]
    given = DTensor.from_local(batch(rank() // sizes.get("tp", 1)), mesh, placements)
    model(given).redistribute(placements=placements).to_local().square().sum().backward()
    assert_same(gradients(model), mean_gradients(mlp, count))
    assert set(model[0].weight.device_mesh.mesh_dim_names) == set(sizes)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_all_gather_hooks_that_are_attached_later():
    model = fsdp.fully_shard(built(lambda: nn.Linear(6, 4, bias=False)))
    plain = model(batch(0))
    local = model.weight._local_tensor
    local.fsdp_pre_all_gather = lambda mesh: ((local * 2,), None)
    local.fsdp_post_all_gather = lambda outputs, metadata, dtype, out=None: (outputs[0], ())
    assert_same(model(batch(0)), 2 * plain)


@pytest.mark.parametrize("as_shards", [True, False])
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_meta_model_that_is_assigned_and_unsharded(as_shards):
    with torch.device("meta"):
        model = mlp()
    for each in (model[0], model):
        fsdp.fully_shard(each, mesh=grid(dp=2))
    state = built(mlp).state_dict()
    if as_shards:
        state = {k: distribute_tensor(v, grid(dp=2), [Shard(0)]) for k, v in state.items()}
    model.load_state_dict(state, assign=True)
    for each in (model, model[0]):
        each.unshard()
    model(batch(rank())).square().sum().backward()
    assert_same(gradients(model), mean_gradients(mlp, 2))


class Halved(nn.Sequential):
    @torch.no_grad()
    def init_weights(self):
        for each in self.parameters():
            each.copy_(each * 0.5)
        self[0].weight.copy_(self[0].weight * 0.5)


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_initialising_and_copying_under_tensor_parallelism():
    mesh = grid(dp=2, tp=2)
    model, plain = (built(lambda: Halved(*mlp())) for _ in range(2))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fsdp.fully_shard(model, mesh=mesh["dp"])
    for each in (model, plain):
        each.init_weights()
    assert_same(dict(model.state_dict()), dict(plain.state_dict()))
    assert set(model[0].weight.device_mesh.mesh_dim_names) == {"dp", "tp"}
    values = torch.arange(48.0).view(8, 6)
    with torch.no_grad():
        model[0].weight.copy_(distribute_tensor(values, mesh, [Shard(1), Shard(0)]))
    assert_same(model[0].weight, values)


@pytest.mark.parametrize("shape", [None, (4,), (2, 2), (1, 4)])
@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_shards_are_on_the_users_mesh(shape):
    mesh = init_device_mesh(DEVICE, shape or (4,))
    model = check(Net, steps=1, shard=fsdp.fully_shard, mesh=mesh if shape else None)
    weight, values = model.stem.weight, torch.arange(36.0).view(6, 6)
    assert weight.device_mesh == mesh
    for given in (mesh, grid(other=4)):
        values = values + 1
        placements = [*[Replicate()] * (given.ndim - 1), Shard(0)]
        with torch.no_grad():
            weight.copy_(distribute_tensor(values, given, placements))
        assert_same(weight, values)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(6, 6)
        self.experts = nn.Parameter(torch.randn(4, 6, 6))

    def forward(self, x):
        return (self.router(x) @ self.experts.to_local()).sum(0)


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_a_mesh_for_each_parameter(width):
    common = pytest.importorskip("torch.distributed.fsdp._fully_shard._fsdp_common")
    sparse, dense, found = grid(efsdp=4 // width, ep=width), grid(fsdp=4), []
    on_sparse = common.FSDPMeshInfo(sparse["efsdp"], shard_mesh_dim=0)
    on_dense = common.FSDPMeshInfo(dense, shard_mesh_dim=0)

    def place(each):
        return common.ShardPlacementResult(Shard(0), on_sparse if each.dim() == 3 else on_dense)

    for fully_shard in BOTH if DEVICE == "cpu" else BOTH[1:]:
        model = built(lambda: nn.Sequential(Experts(), nn.Linear(6, 2)))
        model[0].experts = nn.Parameter(
            distribute_tensor(model[0].experts, sparse["ep"], [Shard(0)])
        )
        fully_shard(model[0], mesh=dense, shard_placement_fn=place)
        fully_shard(model, mesh=dense)
        model(batch(rank())).square().sum().backward()
        found.append(gradients(model))
    assert_same(found[-1], found[0])
    assert "ep" in model[0].experts.device_mesh.mesh_dim_names
    norm = torch.nn.utils.get_total_norm(found[0].values())
    assert_same(sw.clip_grad_norm_(model, 1.0), norm)


@pytest.mark.cpu(reason="The script starts gloo on the host.")
def test_an_unmodified_program(tmp_path):
    (tmp_path / "train.py").write_text("""
import sys, torch
from torch.distributed._composable.fsdp import FSDPModule, fully_shard as older
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
torch.distributed.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
older(model[1])
model[1].register_forward_pre_hook(lambda _, args: (args[0].float(),))
fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
model(torch.ones(2, 4)).sum().backward()
assert isinstance(model, FSDPModule) and sys.argv[1:] == ["--flag"]
print(*{type(each).__module__ for each in model.parameters()})
torch.distributed.destroy_process_group()
""")
    assert "shardwise." in run([*TORCHRUN, "-m", "shardwise.fsdp", "train.py", "--flag"], tmp_path)
