"""The strategy against Lightning's own DDP, on the same ranks."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.testing import assert_close

import shardwise as sw
from tests.harness.commands import inside
from tests.harness.devices import DEVICE
from tests.harness.runs import ONE_TRANSPORT

pytestmark = pytest.mark.needs("lightning")
on_cpu = pytest.mark.cpu(reason="uses Lightning's CPU accelerator, which its DDP can run on")
DDP = "ddp_find_unused_parameters_true"
on_two = pytest.mark.ranks(2, **ONE_TRANSPORT)


@on_cpu
@on_two
@pytest.mark.parametrize("case", ["norm", "value", "late", "manual", "bf16", "fp16", "true"])
def test_fit_and_resume_match_ddp(case, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins import MixedPrecision

    from tests.lightning import runs

    kind = {"late": runs.Late, "manual": runs.Manual}.get(case, runs.Task)
    options = {
        "norm": {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2},
        "value": {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
        "bf16": {"precision": "bf16-mixed"},
        "fp16": {"gradient_clip_val": 0.1},
        "true": {"precision": "bf16-true"},
    }.get(case, {})
    tolerance = {"atol": 0.01, "rtol": 0.01} if case in ("bf16", "fp16", "true") else {}

    def fit(strategy, epochs, ckpt_path=None):
        saver = ModelCheckpoint(tmp_path / strategy, monitor="loss", save_top_k=2, save_last=True)
        # This scale overflows in the first steps.
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)] if case == "fp16" else []
        trainer = runs.trainer(strategy, plugins, max_epochs=epochs, callbacks=[saver], **options)
        trainer.fit(model := kind(), runs.loader(), runs.loader(), ckpt_path=ckpt_path)
        dist.barrier()
        files = sorted(os.listdir(tmp_path / strategy))
        return model, (trainer.global_step, files, scaler.get_scale())

    for epochs, ckpt_path in [(2, None), (3, "last")]:
        (ours, progress), (theirs, expected) = (
            fit(each, epochs, ckpt_path) for each in ("shardwise", DDP)
        )
        assert isinstance(ours.scale, DTensor) and progress == expected
        assert_close(runs.weights(ours), runs.weights(theirs), **tolerance)
    if case == "norm":
        ours, theirs = (fit(s, 4, tmp_path / DDP / "last.ckpt")[0] for s in ("shardwise", DDP))
        assert_close(runs.weights(ours), runs.weights(theirs))


@pytest.fixture(scope="module")
def saved_by_two(tmp_path_factory):
    from tests.harness.ranks import Ranks

    folder, job = tmp_path_factory.mktemp("two"), Ranks(2)
    try:
        assert job.run(save_both, {"folder": folder}, {}, 100) == {}
    finally:
        job.close()
    return folder


def save_both(folder):
    from tests.lightning import runs

    for strategy in ("shardwise", DDP):
        trainer = runs.trainer(strategy)
        trainer.fit(runs.Manual(lr=0.01), runs.loader())
        trainer.save_checkpoint(folder / strategy)


@on_cpu
@pytest.mark.ranks(3, **ONE_TRANSPORT)
def test_resume_on_another_number_of_ranks(saved_by_two):
    from tests.lightning import runs

    models = {strategy: runs.Manual() for strategy in ("shardwise", DDP)}
    for strategy, model in models.items():
        runs.trainer(strategy, max_epochs=4).fit(
            model, runs.loader(), ckpt_path=saved_by_two / strategy
        )
    assert_close(*map(runs.weights, models.values()))
    plain = runs.Task()
    saved = sw.load(saved_by_two / "shardwise", plain)["lightning"]
    assert saved["hyper_parameters"] == {"lr": 0.01}
    assert_close(runs.weights(plain), dict(torch.load(saved_by_two / DDP)["state_dict"]))


@on_cpu
@on_two
def test_uneven_evaluation_matches_ddp():
    from tests.lightning import runs

    def evaluate(strategy):
        trainer, model = runs.trainer(strategy, use_distributed_sampler=False), runs.Task()
        own = runs.loader(2 + 4 * dist.get_rank())
        trainer.fit(model, runs.loader(), own)
        scores = [each(model, own, verbose=False) for each in (trainer.validate, trainer.test)]
        return scores, runs.trainer(strategy).predict(model, runs.loader(5))

    assert_close(evaluate("shardwise"), evaluate(DDP))


@on_cpu
@on_two
def test_ranks_along_the_tensor_axis_get_the_same_batches():
    from shardwise.lightning import ShardwiseStrategy
    from tests.lightning import runs

    plan = {"net.0": ColwiseParallel(), "net.2": RowwiseParallel()}
    strategy = ShardwiseStrategy(mesh=lambda: sw.mesh(tensor=2), tensor_plan=plan)
    ours, theirs = runs.Task(), runs.Task()
    runs.trainer(strategy).fit(ours, runs.loader(2))
    assert strategy.distributed_sampler_kwargs == {"num_replicas": 1, "rank": 0}
    runs.trainer(DDP, use_distributed_sampler=False).fit(theirs, runs.loader(2))
    assert_close(runs.weights(ours), runs.weights(theirs))


@on_cpu
@on_two
def test_a_hook_that_drops_weights_and_a_meta_model(tmp_path):
    from shardwise.lightning import ShardwiseStrategy
    from tests.lightning import runs

    class Partial(runs.Task):
        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["scale"]

    def init(module):
        for each in module.parameters(recurse=False):
            torch.nn.init.normal_(each)

    with torch.device("meta"):
        model = Partial()
    trainer = runs.trainer(ShardwiseStrategy(init=init), max_epochs=1)
    trainer.fit(model, runs.loader())
    trainer.save_checkpoint(tmp_path / "run")
    with pytest.raises(ValueError, match="lacks scale"):
        sw.load(tmp_path / "run", plain := runs.Task())
    sw.load(tmp_path / "run", plain, strict=False)
    assert_close(runs.weights(plain.net), runs.weights(model.net))


@on_cpu
@on_two
@pytest.mark.parametrize("empty", [False, True])
def test_fabric_matches_ddp(empty, tmp_path):
    from tests.lightning import runs

    def train(strategy, resumes):
        fabric = runs.fabric(strategy)
        with fabric.init_module(empty_init=empty and strategy == "shardwise"):
            model = runs.network()
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.05))
        state = {"optimizer": optimizer, "net": model, "step": 0}
        if resumes:
            assert fabric.load(tmp_path / strategy, state) == {"note": "kept"}
        norms = []
        for index, (x, y) in enumerate(fabric.setup_dataloaders(runs.loader(16))):
            with fabric.no_backward_sync(model, enabled=index % 2 == 0):
                fabric.backward((model(x) - y).pow(2).mean())
            if index % 2:
                norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.5))
                fabric.clip_gradients(model, optimizer, clip_val=0.1)
                optimizer.step()
                optimizer.zero_grad()
                state["step"] += 1
        fabric.save(tmp_path / strategy, {**state, "note": "kept"})
        return runs.weights(model), norms, state["step"]

    for resumes in (False, True):
        assert_close(train("shardwise", resumes), train("ddp", resumes))


@on_cpu
@on_two
def test_refusals(tmp_path):
    from shardwise.lightning import ShardwiseStrategy
    from tests.lightning import runs

    with pytest.raises(TypeError, match="no option 'static_graph'"):
        ShardwiseStrategy(static_graph=True)
    with pytest.raises(ValueError, match="needs a gradient scaler"):
        runs.fabric(ShardwiseStrategy(precision="fp16")).setup(runs.network())
    with pytest.raises(ValueError, match="sharded already"):
        runs.fabric(ShardwiseStrategy(recompute=True)).setup(sw.shard(runs.network()))
    with pytest.raises(ValueError, match=r"hparams\.lr is a object.*ignore="):
        trainer = runs.trainer("shardwise", callbacks=[], default_root_dir=tmp_path)
        trainer.fit(runs.Task(lr=object()), runs.loader())
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    fabric = runs.fabric(ShardwiseStrategy(mesh=sw.mesh(tensor=2), tensor_plan=plan))
    fabric.setup_dataloaders(runs.loader())
    with pytest.raises(ValueError, match="model before the dataloaders"):
        fabric.setup(runs.network())


@on_cpu
@on_two
def test_the_guide(tmp_path):
    from tests.lightning import runs
    from tests.test_docs import run

    # What torchrun would tell Lightning.
    rank = str(dist.get_rank())
    os.environ.update(TORCHELASTIC_RUN_ID="test", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
    with inside(tmp_path):
        page = run("guides/lightning.md")
    assert page.trainer.current_epoch == 3 and page.state["step"] == 2
    assert_close(runs.weights(page.plain), runs.weights(page.task))


@on_two
def test_on_the_device_a_resumed_run_is_the_unbroken_one(tmp_path):
    from tests.lightning import runs

    torch.set_default_device(None)

    def trainer(epochs):
        options = {"gradient_clip_val": 0.1, "accelerator": runs.OfHarness()}
        return runs.trainer("shardwise", max_epochs=epochs, **options)

    first, unbroken, resumed = trainer(1), runs.Task(), runs.Task()
    first.fit(runs.Task(), runs.loader())
    first.save_checkpoint(tmp_path)
    trainer(2).fit(unbroken, runs.loader())
    trainer(2).predict(resumed, runs.loader(5))  # On a device, this is in inference mode.
    trainer(2).fit(resumed, runs.loader(), ckpt_path=tmp_path)
    assert resumed.scale.device.type == resumed.device.type == DEVICE
    assert_close(runs.weights(resumed), runs.weights(unbroken), rtol=0, atol=0)
