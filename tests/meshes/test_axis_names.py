"""Axes that are named as in torchtitan and Accelerate."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

import shardwise as sw
from shardwise import fsdp
from shardwise._setup.mesh_roles import UserMesh
from tests.harness.devices import DEVICE
from tests.harness.models import Net
from tests.harness.oracle import check

pytestmark = pytest.mark.ranks(4, transports=("strict",), exact=True)


def named(text, *, connects=True):
    """From "dp=2 tp=2"."""
    names, sizes = zip(*(each.split("=") for each in text.split()), strict=True)
    ranks = torch.arange(4, device="cpu").view(*map(int, sizes))
    return DeviceMesh(DEVICE, ranks, mesh_dim_names=names, _init_backend=connects)


def roles(text, has_plan=False):
    mesh = named(text, connects=False)
    found = UserMesh(mesh)._roles(has_plan=has_plan)
    return {role: mesh.mesh_dim_names[axis] for role, axis in found.items() if mesh.size(axis) > 1}


def test_roles_follow_the_names_in_any_order():
    for text, has_plan, expected in [
        ("dp_shard=2 dp_replicate=2", False, {"shard": "dp_shard", "replicate": "dp_replicate"}),
        (
            "dp_shard_cp=2 dp_replicate=2",
            False,
            {"shard": "dp_shard_cp", "replicate": "dp_replicate"},
        ),
        ("fsdp=2 dp=2", False, {"shard": "fsdp", "replicate": "dp"}),
        ("tp=2 fsdp=2", True, {"shard": "fsdp", "tensor": "tp"}),
        ("model=2 dp=2", True, {"shard": "dp", "tensor": "model"}),
        ("dp_replicate=2 tp=2", True, {"replicate": "dp_replicate", "tensor": "tp"}),
        ("pp=1 dp_replicate=1 dp_shard=4 cp=1 tp=1", False, {"shard": "dp_shard"}),
        ("dp=4 cp=1", False, {"shard": "dp"}),
        ("pp=1 a=2 b=2", False, {"replicate": "a", "shard": "b"}),
        ("dp_shard=1 cp=4", False, {"shard": "cp"}),
        ("dp_replicate=4", False, {"shard": "dp_replicate"}),
        ("dp_cp=4", False, {"shard": "dp_cp"}),
        ("a=2 b=2", True, {"shard": "a", "tensor": "b"}),
        ("a=2 b=1 c=2", False, {"replicate": "a", "tensor": "c"}),
    ]:
        assert roles(text, has_plan) == expected, text


def test_an_axis_that_means_something_else_is_refused():
    for text, message in [
        ("pp=2 dp_shard=2", r"'pp' stands for pipeline.*mesh\['dp_shard'\]"),
        ("dp_shard=2 cp=2", r"'cp' stands for context.*mesh\['dp_shard', 'cp'\]._flatten"),
        ("sp=2 dp=2", "'sp' stands for context"),
        ("efsdp=2 ep=2", "'ep' stands for expert"),
        ("pp_dp_shard=4", "stands for pipeline"),
        ("dp_shard=2 fsdp=2", "more axes"),
    ]:
        with pytest.raises(ValueError, match=message):
            roles(text)


def test_refusals_reach_the_user_and_the_cures_work():
    mesh = named("dp_shard=2 cp=2")
    for shard in (sw.shard, fsdp.fully_shard):
        with pytest.raises(ValueError, match="context parallelism"):
            shard(Net(1), mesh=mesh)
    check(lambda: Net(1), steps=1, mesh=mesh["dp_shard", "cp"]._flatten("dp_shard_cp"))
    with pytest.raises(ValueError, match="nothing says how to split"):
        sw.shard(Net(1), mesh=named("dp=2 tp=2"))


def test_training_on_axes_in_another_order_and_of_one_rank():
    model = check(lambda: Net(1), steps=1, mesh=named("dp_shard=2 pp=1 dp_replicate=2"))
    assert model.stem.weight.device_mesh.mesh.tolist() == [[0, 2], [1, 3]]
