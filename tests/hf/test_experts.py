"""`expert_parallel` from the settings, against the stock classes."""

import warnings

import accelerate
import pytest
import torch

import shardwise as sw
from shardwise.hf import Accelerator
from tests.harness.jobs import FSDP, arguments, assert_follows, launched, rows
from tests.harness.oracle import built
from tests.harness.published import tiny
from tests.harness.runs import ONE_TRANSPORT
from tests.hf.test_trainer import both
from tests.meshes.test_experts import family


def mixture():
    return built(family("Glm4Moe"))


def mesh_of_experts(model):
    mesh = model.model.layers[1].mlp.experts.down_proj.device_mesh
    return dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True))


@pytest.mark.ranks(4, **ONE_TRANSPORT)
@pytest.mark.parametrize("replicas", [1, 2])
def test_trainer_follows_ddp(replicas, tmp_path):
    def make(kind, name):
        changes = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
        if name == "ours":
            sizes = {"dp_replicate_size": replicas, "dp_shard_size": 4 // replicas}
            changes["parallelism_config"] = accelerate.ParallelismConfig(**sizes)
            changes["fsdp_config"] = {"expert_parallel": 2}
        args = arguments(tmp_path / name, max_steps=2, **changes)
        return kind(mixture(), args, train_dataset=rows(32), eval_dataset=rows(8))

    ours, stock = both(make)
    assert_follows(ours, stock)
    assert mesh_of_experts(ours.model)["expert"] == 2


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("variable", ["FSDP_EXPERT_PARALLEL", "PARALLELISM_CONFIG_EP_SIZE"])
def test_accelerator_reads_it(variable):
    launched(**FSDP, **{variable: 2})
    accelerator = Accelerator()
    assert mesh_of_experts(accelerator.prepare(mixture()))["expert"] == 2
    accelerator.prepare_model(torch.nn.Linear(2, 2), evaluation_mode=True)
    with pytest.raises(ValueError, match="needs experts"):
        accelerator.prepare(tiny("llama"))
    early = sw.shard(mixture(), expert_parallel=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert accelerator.prepare(early) is early
    with pytest.warns(UserWarning, match="settings for expert_parallel"):
        accelerator.prepare(sw.shard(mixture()))
    launched(**FSDP, **{variable: 3})
    with pytest.raises(ValueError, match=f"{variable}: 3 .* does not divide the 2 ranks"):
        Accelerator()
