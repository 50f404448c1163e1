"""Sharded stages under torch's pipeline schedules, against the entire model in one process."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw
from shardwise import fsdp
from shardwise._engine.reduce_scatter import ReduceScatter
from tests.harness.devices import DEVICE
from tests.harness.models import Block, llama
from tests.harness.oracle import assert_same, built
from tests.harness.runs import ONE_TRANSPORT, state

SCHEDULES = {
    "GPipe": (pipelining.ScheduleGPipe, 1),
    "1F1B": (pipelining.Schedule1F1B, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 2),
    "zero-bubble": (pipelining.ScheduleInterleavedZeroBubble, 2),
}


class Model(nn.Module):
    def __init__(self, is_tied=False):
        super().__init__()
        self.embedding = nn.Embedding(9, 6)
        self.layers = nn.ModuleDict({str(index): Block() for index in range(4)})
        self.head = nn.Linear(6, 9, bias=False)
        self.head.register_buffer("offset", torch.randn(9))
        if is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, x):
        x = x if self.embedding is None else self.embedding(x)
        for layer in self.layers.values():
            x = layer(x)
        return x if self.head is None else self.head(x) + self.head.offset


@functools.cache
def grid(stages=2):
    return init_device_mesh(DEVICE, (stages, 4 // stages), mesh_dim_names=("pp", "dp"))


def loss_of(output, target):
    return nn.functional.cross_entropy(output, target)


def batch(index, step):
    generator = torch.Generator().manual_seed(10 * step + index)
    return torch.randint(9, (2, 8), generator=generator, device="cpu").to(DEVICE)


def by_layers(module, mesh):
    for each in (*module.layers.values(), module):
        fsdp.fully_shard(each, mesh=mesh, reshard_after_forward=False)


class Job:
    def __init__(self, name, shard=sw.shard, mesh=None, build=Model):
        is_v, self.mesh = name == "DualPipeV", mesh or grid()
        kind, each = (pipelining.ScheduleDualPipeV, 2) if is_v else SCHEDULES[name]
        ranks, own = self.mesh["pp"].size(), self.mesh["pp"].get_local_rank()
        count, self.modules, stages = ranks * each, [], []
        device = torch.empty(0).device
        indices = (own, count - 1 - own) if is_v else range(own, count, ranks)
        for index in indices:
            module = built(build)
            module.embedding = module.embedding if index == 0 else None
            module.head = module.head if index == count - 1 else None
            for key in [key for key in module.layers if int(key) * count // 4 != index]:
                del module.layers[key]
            shard(module, mesh=self.mesh["dp"])
            self.modules.append(module)
            group = self.mesh.get_group("pp")
            stages.append(pipelining.PipelineStage(module, index, count, device, group=group))
        self.schedule = kind(stages if each > 1 else stages[0], 4, loss_fn=loss_of)
        self.is_first, self.is_last = 0 in indices, count - 1 in indices
        self.optimizer = adamw(nn.ModuleList(self.modules))

    def backward(self, step):
        tokens, target = batch(self.mesh["dp"].get_local_rank(), step)
        self.schedule.step(*[tokens] * self.is_first, target=target if self.is_last else None)

    def step(self):
        norm = sw.clip_grad_norm_(self.modules, 0.5)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def assert_equals(self, plain):
        for name, each in (pair for module in self.modules for pair in module.state_dict().items()):
            assert_same(each, plain.state_dict()[name], name)


def adamw(model):
    groups = [[p for p in model.parameters() if (p.dim() > 1) == kind] for kind in (True, False)]
    groups = [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-3)


def plain_step(plain, optimizer, step, count=2):
    for tokens, target in (batch(index, step) for index in range(count)):
        (loss_of(plain(tokens), target) / count).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    return norm


@pytest.mark.parametrize("way", ["shard", "shard, once", "fully_shard", "fully_shard, each"])
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.ranks(4)
def test_two_stages_of_two_shards_match_one_process(name, way):
    job, plain = Job(name, sw.shard if way.startswith("shard") else by_layers), built(Model)
    optimizer, reduced, start = adamw(plain), [], ReduceScatter.start

    def counted(bucket, *args, **kwargs):
        reduced.extend(bucket.weights)
        start(bucket, *args, **kwargs)

    for module in job.modules if way == "fully_shard, each" else ():
        module.set_reduce_each_microbatch(True)
    for step in range(3):
        reduced.clear()
        with contextlib.ExitStack() as stack, mock.patch.object(ReduceScatter, "start", counted):
            for module in job.modules if way == "shard, once" else ():
                stack.enter_context(sw.no_sync(module))
            job.backward(step)
            assert_same(job.step(), plain_step(plain, optimizer, step))
    assert len(reduced) == len(set(reduced)) * (1 if way in ("shard, once", "fully_shard") else 4)
    job.assert_equals(plain)


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_a_split_backward_may_follow_entire_ones():
    job, plain = Job("DualPipeV", by_layers), built(Model)
    optimizer = adamw(plain)
    for step in range(2):
        job.backward(step)
        assert_same(job.step(), plain_step(plain, optimizer, step))
    job.assert_equals(plain)


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_checkpoints_move_between_numbers_of_stages(tmp_path):
    job, plain = Job("interleaved"), built(Model)
    optimizer = adamw(plain)
    job.backward(0)
    job.step()
    plain_step(plain, optimizer, 0)
    sw.save(tmp_path / "four", job.modules, job.optimizer, extra={"step": 1})
    sw.export(tmp_path / "export", job.modules)
    assert_same(load_file(tmp_path / "export/model.safetensors"), dict(plain.state_dict()))

    entire = sw.shard(Model())
    loaded = adamw(entire)
    assert sw.load(tmp_path / "four", entire, loaded) == {"step": 1}
    assert_same(state(entire, loaded)["state"], state(plain, optimizer)["state"])
    sw.save(tmp_path / "none", entire, loaded)

    for folder in ("four", "none"):
        other = Job("1F1B", by_layers)
        sw.load(tmp_path / folder, other.modules[0], other.optimizer)
        other.backward(1)
        other.step()
        if folder == "four":
            plain_step(plain, optimizer, 1)
        other.assert_equals(plain)
    sw.export(tmp_path / "export", other.modules)
    job = Job("GPipe", mesh=grid(4))
    sw.load(tmp_path / "export", job.modules)
    job.assert_equals(plain)


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_stages_with_the_same_names_are_not_saved(tmp_path):
    module, mesh = sw.shard(nn.Linear(2, 2), mesh=grid()["dp"]), grid()["pp"]
    device = torch.empty(0).device
    stage = pipelining.PipelineStage(
        module, mesh.get_local_rank(), 2, device, group=mesh.get_group()
    )
    for write in (sw.save, sw.export):
        with pytest.raises(ValueError, match="Two stages have a parameter named"):
            write(tmp_path, stage.submod)


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_a_weight_that_is_tied_across_stages_is_refused():
    job = Job("GPipe", build=functools.partial(Model, is_tied=True))
    stage = job.schedule._stage
    if job.is_first:
        stage.forward_maybe_with_nosync(batch(0, 0)[0])
    torch.distributed.barrier()
    if job.is_last:
        with pytest.raises(ValueError, match="equals the embedding"):
            stage.forward_maybe_with_nosync(torch.ones(2, 6))

    model = llama(tie_word_embeddings=True)
    model.lm_head = None
    stage.submod = sw.shard(model, mesh=grid()["dp"])
    stage = pipelining.PipelineStage(model, stage.stage_index, 2, stage.device, group=stage.group)
    with pytest.raises(ValueError, match="tie_word_embeddings"):
        stage.forward_maybe_with_nosync(batch(0, 0))


@pytest.mark.parametrize("name", ["1F1B", "interleaved"])
@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_a_buffer_that_differs_among_stages_is_not_dropped(tmp_path, name):
    job = Job(name)
    for module in job.modules:
        module.register_buffer("seen", torch.zeros(()))
    sw.save(tmp_path / "equal", job.modules)
    job.modules[-1].seen += 5 * job.is_last
    for write in (sw.save, sw.export):
        with pytest.raises(ValueError, match="different values in a buffer named seen"):
            write(tmp_path / "unequal", job.modules)
    for module in job.modules:
        module.seen = module.seen if module.head is not None else None
    sw.export(tmp_path / "export", job.modules)
    assert load_file(tmp_path / "export/model.safetensors")["seen"] == 5


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_each_stage_resumes_with_its_own_learning_rates(tmp_path, kind):
    job = Job("1F1B")
    first, *rest = job.modules[0].parameters()

    def sgd(*rates):
        pairs = zip(([first], [], rest), rates, strict=True)
        return torch.optim.SGD([{"params": each, "lr": kind(rate)} for each, rate in pairs])

    own = 0.5 if job.is_first else 0.25
    sw.save(tmp_path, job.modules, sgd(own, own, 0.125))
    loaded = sgd(1.0, 1.0, 1.0)
    sw.load(tmp_path, job.modules, loaded)
    assert [float(each["lr"]) for each in loaded.param_groups if each["params"]] == [own, 0.125]
