"""A plain loop on our Accelerator, against the stock one under DDP."""

import functools
import shutil

import accelerate
import pytest
import torch
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, wrap
from torch.distributed.tensor import DTensor

import shardwise as sw
from shardwise._modules import module_state
from shardwise.hf import Accelerator
from tests.harness.devices import DEVICE
from tests.harness.jobs import FSDP, launched, rows, weights_in
from tests.harness.models import Block, Net
from tests.harness.oracle import BF16, assert_same, built, full, rank, ranks
from tests.harness.published import tiny
from tests.harness.runs import ONE_TRANSPORT, assert_equal, first_rank_only, state

Plugin = functools.partial(accelerate.FullyShardedDataParallelPlugin, fsdp_version=2)


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Job:
    """Two models, which `order` prepares: their own optimizer each, one scheduler, one loader."""

    def __init__(self, kind, order="together", **options):
        self.accelerator = accelerator = kind(gradient_accumulation_steps=2, **options)
        models = [built(lambda: nn.Linear(6, 6)), built(Net)]
        if order == "models first":
            models = [accelerator.prepare_model(models[0]), accelerator.prepare(models[1])]
        optimizers = [torch.optim.AdamW(each.parameters(), 0.01, eps=1e-3) for each in models]
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.9)
        if order == "optimizers first":
            optimizers = accelerator.prepare(*optimizers)
        data = torch.randn(5 * 2 * ranks(), 6, generator=torch.Generator().manual_seed(1))
        loader = torch.utils.data.DataLoader(data, 2)
        self.scheduler, *rest = accelerator.prepare(scheduler, loader, *optimizers, *models)
        self.loader, self.optimizers, self.models = rest[0], rest[1:3], rest[3:]
        self.counter = Counter()
        accelerator.register_for_checkpointing(self.counter)

    def epoch(self, clips=True):
        accelerator, seen = self.accelerator, []
        for batch in self.loader:
            with accelerator.accumulate(*self.models):
                loss = self.models[1](self.models[0](batch)).square().mean()
                accelerator.backward(loss)
                seen.append(accelerator.gather_for_metrics(loss.detach().expand(2)))
                if accelerator.sync_gradients and clips:
                    seen.append(accelerator.clip_grad_norm_(self.models[1].parameters(), 0.1))
                for each in self.optimizers:
                    each.step()
                    each.zero_grad()
                self.scheduler.step()
                self.counter.count += 1
        return seen

    def state(self):
        models = map(self.accelerator.unwrap_model, self.models)
        found = list(map(state, models, self.optimizers))
        return [*found, self.scheduler.get_last_lr(), self.counter.count]

    def weights(self):
        return [each["model"] for each in self.state()[:2]]


@pytest.mark.ranks(2, 3, **ONE_TRANSPORT)
@pytest.mark.parametrize("order", ["together", "models first", "optimizers first"])
def test_a_loop_follows_ddp(order, tmp_path):
    launched()
    stock = Job(accelerate.Accelerator, order)
    expected = stock.epoch()
    launched(**FSDP)
    ours = Job(Accelerator, order)
    assert all(isinstance(p, DTensor) for each in ours.models for p in each.parameters())
    assert_same(ours.epoch(), expected)
    assert_same(ours.weights(), stock.weights())
    whole = ours.accelerator.get_state_dict(ours.models[1])
    assert_same(dict(whole), stock.weights()[1] if rank() == 0 else {})
    for name, options in {"export": {}, "parts": {"max_shard_size": 400}}.items():
        ours.accelerator.save_model(ours.models[1], tmp_path / name, **options)
        files = weights_in(tmp_path / name)
        assert (len(files) > 1) == bool(options)
        assert_same({k: v for each in files.values() for k, v in each.items()}, stock.weights()[1])


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(precision):
    clips = precision == "bf16"  # Accelerate would unscale a second optimizer's gradients twice.
    launched()
    expected = Job(accelerate.Accelerator).epoch(clips)
    launched(**FSDP, ACCELERATE_MIXED_PRECISION=precision)
    ours = Job(Accelerator)
    assert (ours.accelerator.scaler is not None) == (precision == "fp16")
    seen = []
    ours.models[1].stem.register_forward_hook(lambda m, *_: seen.append(m.weight.dtype))
    assert_same(ours.epoch(clips), expected, **BF16)
    with ours.accelerator.autocast():
        assert set(seen) == {torch.get_autocast_dtype(DEVICE)} and torch.is_autocast_enabled(DEVICE)
    half = built(Net).bfloat16()
    half.stem.requires_grad_(False)
    optimizer = torch.optim.SGD(half.parameters())
    half, optimizer = ours.accelerator.prepare(half, optimizer)
    ours.accelerator.backward(half(torch.randn(2, 6)).mean())
    dtypes = {(p.requires_grad, p.dtype, p.to_local().dtype) for p in half.parameters()}
    assert dtypes == {(True, *[torch.float32] * 2), (False, *[torch.bfloat16] * 2)}
    assert optimizer.param_groups[0]["params"][-1].grad.dtype == torch.float32


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_accumulating_keeps_shards_and_defers_only_the_replicas():
    launched()
    stock = Job(accelerate.Accelerator)
    expected = stock.epoch()
    launched(**FSDP, FSDP_SHARDING_STRATEGY="HYBRID_SHARD", LOCAL_WORLD_SIZE=2)
    ours = Job(Accelerator)
    assert_same(ours.epoch(), expected)
    model = ours.models[1]
    with ours.accelerator.no_sync(model):
        model(torch.randn(2, 6)).sum().backward()
    grad = model.stem.weight.grad
    assert grad.placements[0].is_partial() and 2 * grad.to_local().numel() <= grad.numel() + 6


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("saver", [Accelerator, accelerate.Accelerator])
def test_state_resumes(saver, tmp_path):
    launched()
    first = Job(saver)
    first.epoch()
    first.accelerator.save_state(tmp_path)
    saved, number = first.state(), torch.rand(3)
    expected = first.epoch()
    launched(**FSDP)
    second = Job(Accelerator)
    second.accelerator.load_state(tmp_path)
    assert_equal(torch.rand(3), number)
    assert_equal(second.state(), saved)
    assert_same(second.epoch(), expected)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_numbered_checkpoints_rotate_and_a_broken_one_is_passed_over(tmp_path):
    launched(**FSDP)
    project = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=2)
    job = Job(Accelerator, project_config=project)
    for job.counter.count in range(3):
        job.accelerator.save_state()
    folder = tmp_path / "checkpoints"
    assert sorted(each.name for each in folder.iterdir()) == ["checkpoint_1", "checkpoint_2"]
    with first_rank_only() as is_first:
        if is_first:
            (folder / "checkpoint_2" / ".metadata").unlink()
    job.accelerator.load_state()
    assert job.counter.count == 1
    with first_rank_only() as is_first:
        if is_first:
            shutil.rmtree(folder)
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        job.accelerator.load_state()


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_clipping_by_value_and_unwrapping_follow_ddp():
    found = []
    for kind in (accelerate.Accelerator, Accelerator):
        launched(ACCELERATE_MIXED_PRECISION="bf16")
        accelerator = kind()
        model = accelerator.prepare(built(Net))
        inputs = torch.full((2, 6), rank() + 1.0, device=accelerator.device)
        with accelerator.no_sync(model):
            loss = model(inputs).sum()
        with accelerator.trigger_sync_in_backward(model):
            accelerator.backward(loss)
        accelerator.clip_grad_value_(model.parameters(), 0.1)
        output = accelerator.unwrap_model(model, keep_fp32_wrapper=False)(inputs).float()
        found.append([output.detach(), *(full(each.grad) for each in model.parameters())])
    assert_same(*found, **BF16)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_joining_can_make_batches_even():
    launched(**FSDP)
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(even_batches=False))
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(3)))
    with accelerator.join_uneven_inputs([], even_batches=True):
        assert len(list(loader)) == 2
    assert len(list(loader)) == 2 - rank()


def heads(model):
    return {name for name, each in model.named_modules() if module_state.of(each).owned} - {""}


LAYERS = {"model.layers.0", "model.layers.1"}
MLPS = {f"{each}.mlp" for each in LAYERS}


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_wrapping():
    is_mlp = lambda module: type(module).__name__ == "LlamaMLP"  # noqa: E731
    by_class = {"auto_wrap_policy": "transformer_based_wrap"}
    cases = [
        ({**by_class}, LAYERS),
        ({**by_class, "transformer_cls_names_to_wrap": "LlamaMLP"}, MLPS),
        ({"auto_wrap_policy": "size_based_wrap", "min_num_params": 2000}, LAYERS),
        (
            {"auto_wrap_policy": functools.partial(wrap.lambda_auto_wrap_policy, lambda_fn=is_mlp)},
            MLPS,
        ),
    ]
    for options, expected in cases:
        launched()
        assert heads(Accelerator(fsdp_plugin=Plugin(**options)).prepare(tiny("llama"))) == expected
    launched(FSDP_AUTO_WRAP_POLICY="NO_WRAP")
    assert heads(Accelerator().prepare(tiny("llama"))) == set()
    launched(FSDP_TRANSFORMER_CLS_TO_WRAP="LlamaDecoderLayer, Block")
    llama, net = Accelerator().prepare(tiny("llama", tie_word_embeddings=False), Net())
    assert heads(llama) == {*LAYERS, "model.embed_tokens", "lm_head"}
    assert heads(net) == {name for name, each in net.named_modules() if isinstance(each, Block)}
    with pytest.raises(ValueError, match=r"cls_to_wrap: .* no module of class 'Block'.*LlamaMLP"):
        Accelerator().prepare(tiny("llama"))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_the_settings_reach_the_engine():
    launched(**FSDP, FSDP_USE_ORIG_PARAMS="false")
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    options = {"cpu_offload": True, "activation_checkpointing": True, "ignored_modules": "stem"}
    plugin = Plugin(reshard_after_forward=False, mixed_precision_policy=policy, **options)
    model = Net()
    with pytest.raises(ValueError, match="stem, which trains"):
        Accelerator(fsdp_plugin=plugin).prepare(model)
    model.stem.requires_grad_(False)
    Accelerator(fsdp_plugin=plugin, dynamo_backend="eager").prepare(model)
    state = module_state.of(model.blocks[0])
    (unit,) = state.units
    assert unit.mesh.offloader and not unit.reshard.after_forward and state.block.recomputes
    assert unit.precision.reduce_dtype == torch.bfloat16 and state.block.compiled
    assert type(model.stem.weight) is nn.Parameter


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_sharded_model_is_taken_as_it_is_and_a_wrapper_is_sharded():
    launched(**FSDP, FSDP_OFFLOAD_PARAMS="true")
    inner = sw.shard(built(Net).bfloat16())
    before = list(inner.parameters())
    with pytest.warns(UserWarning, match="settings for offload do not reach it"):
        assert Accelerator().prepare(inner) is inner
    assert all(a is b for a, b in zip(inner.parameters(), before, strict=True))
    launched(**FSDP)
    outer = Accelerator().prepare(nn.Sequential(inner, nn.Linear(2, 2)))
    assert isinstance(outer[1].weight, DTensor) and outer[0].stem.weight is before[0]


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_tensor_ranks_share_a_batch_which_counts_once():
    launched(**FSDP, ACCELERATE_USE_PARALLELISM_CONFIG="true", PARALLELISM_CONFIG_TP_SIZE=2)
    accelerator, plain = Accelerator(), tiny("llama")
    tokens = torch.stack([each["input_ids"] for each in rows(5)])
    model, loader = accelerator.prepare(tiny("llama"), torch.utils.data.DataLoader(tokens, 2))
    assert module_state.units_under(model)[0].mesh.dims["tensor"].size == 2
    logits, lists = [], []
    for batch in loader:
        logits.append(accelerator.gather_for_metrics(model(batch).logits.detach()))
        lists += accelerator.gather_for_metrics(batch.tolist())
    assert_same(full(torch.cat(logits)), plain(tokens).logits.detach())
    assert lists == tokens.tolist()
    with pytest.raises(ValueError, match="tp_size in parallelism_config is 2"):
        accelerator.prepare(sw.shard(Net()))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_what_cannot_be_honoured_is_refused():
    hook = accelerate.DistributedDataParallelKwargs(
        comm_hook=accelerate.DDPCommunicationHookType.FP16
    )
    half = Plugin(mixed_precision_policy=MixedPrecisionPolicy(torch.float16))
    cases = [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, {}, "another engine"),
        ({"PARALLELISM_CONFIG_CP_SIZE": 3}, {}, "CP_SIZE: 3 .* does not fit"),
        ({"PARALLELISM_CONFIG_DP_SHARD_SIZE": 4}, {}, "does not fit the 2 ranks"),
        ({"FSDP_OFLOAD_PARAMS": "true"}, {}, "Did you mean FSDP_OFFLOAD_PARAMS"),
        (
            {"FSDP_OFFLOAD_PARAMS": "true"},
            {"fsdp_plugin": Plugin(cpu_offload=False)},
            "contradicts",
        ),
        ({}, {"fsdp_plugin": half, "mixed_precision": "bf16"}, "contradicts mixed_precision"),
        ({}, {"kwargs_handlers": [hook]}, "comm_hook"),
    ]
    for variables, options, text in cases:
        launched(**variables)
        with pytest.raises(ValueError, match=text):
            Accelerator(**options)
    launched()
    accelerator = Accelerator()
    with pytest.raises(ValueError, match=r"shardwise\.join"):
        accelerator.join_uneven_inputs([], even_batches=False).__enter__()
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        accelerator.prepare(nn.parallel.DistributedDataParallel(Net()))


@pytest.mark.skipif(DEVICE != "cpu", reason="Accelerate does this only where it finds no device")
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_state_that_took_each_rank_for_a_job_is_replaced():
    launched(**FSDP, ACCELERATE_USE_CPU="false")
    early = accelerate.PartialState()
    assert early.num_processes == 1
    assert Accelerator().num_processes == early.num_processes == 2
