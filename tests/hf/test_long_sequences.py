"""`cp_size`, `sp_size`, `fused_loss` and offloaded activations, against the stock classes."""

import functools
from unittest import mock

import accelerate
import pytest
import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_utils import seed_worker

import shardwise as sw
from shardwise._modules import module_state
from shardwise._parallel.context.part import Tokens
from shardwise.hf import Accelerator, Trainer, TrainerMixin
from tests.harness.jobs import FSDP, arguments, assert_follows, launched, rows, shared_tiny
from tests.harness.oracle import assert_same, rank, ranks
from tests.harness.published import tiny
from tests.harness.runs import ONE_TRANSPORT, first_rank_only
from tests.hf.test_trainer import WORDS, both

CONTEXT = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_CP_SIZE": 2}


def padded(count):
    """Rows that are padded on the left, so that a dropped mask shows."""
    masks = [(torch.arange(7) >= index % 4 - 1).long() for index in range(count)]
    return [row | {"attention_mask": mask} for row, mask in zip(rows(count), masks, strict=True)]


def logged(trainer, key):
    return [line[key] for line in trainer.state.log_history if key in line]


@pytest.mark.ranks(4, **ONE_TRANSPORT)
@pytest.mark.parametrize("more", ["", "offload", "offload fused"])
def test_trainer_follows_ddp_on_the_same_batches(more, tmp_path):
    def make(kind, name):
        size = 1 + (name == "ours")
        changes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}
        if name == "ours":
            sizes = {"sp_size" if more else "cp_size": 2, "dp_shard_size": 2}
            changes["parallelism_config"] = accelerate.ParallelismConfig(**sizes)
        if name == "ours" and more:
            changes["fsdp_config"] = {"fused_loss": "fused" in more, "activation_cpu_offload": True}
        changes |= {"gradient_accumulation_steps": 2, "include_num_input_tokens_seen": "all"}
        args = arguments(tmp_path / name, max_steps=2, eval_strategy="epoch", **changes)
        return kind(tiny("llama"), args, train_dataset=padded(16), eval_dataset=padded(8))

    ours, stock = both(make)
    assert_follows(ours, stock)
    assert module_state.units_under(ours.model)[0].parallelism.context_size == 2
    assert module_state.of(ours.model.model.layers[0]).block.offloads_inputs == bool(more)
    assert (module_state.of(ours.model).calls.around_forward is not None) == ("fused" in more)
    assert ours.state.num_input_tokens_seen == stock.state.num_input_tokens_seen == 16 * 7
    assert ours.state.total_flos == stock.state.total_flos
    found, expected = (each.predict(padded(5)) for each in (ours, stock))
    assert_same(torch.tensor(found.predictions), torch.tensor(expected.predictions))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("fused", [False, True])
def test_a_bf16_trainer_does_not_gather_the_logits(fused, tmp_path):
    launched(**FSDP, **CONTEXT, ACCELERATE_MIXED_PRECISION="bf16", FSDP_FUSED_LOSS=fused)
    args = arguments(tmp_path, max_steps=1, bf16=True)
    trainer = Trainer(tiny("llama", vocab_size=53), args, None, padded(4), padded(2))
    widths, gathered = [], Tokens.gathered

    def spy(self, own):
        widths.append(own.shape[-1])
        return gathered(self, own)

    with mock.patch.object(Tokens, "gathered", spy):
        trainer.train()
        trainer.evaluate()
        assert widths == []
        assert trainer.predict(padded(2)).predictions.shape == (2, 7, 53)
        assert widths


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_loop_keeps_its_buffers_and_masks():
    launched(**FSDP, **CONTEXT)
    accelerator, plain = Accelerator(), tiny("llama")
    model, loader = accelerator.prepare(tiny("llama"), DataLoader(padded(5), 4))
    seen = []
    for batch in loader:
        buffers = list(batch.values())
        with accelerator.maybe_context_parallel(buffers, [1] * 3, set(buffers)):
            assert [each.shape[1] for each in buffers] == [7] * 3
            expected = plain(**send_to_device(batch, plain.device)).loss
            assert_same(model(**batch).loss.item(), expected.item())
        seen += accelerator.gather_for_metrics(batch["input_ids"]).tolist()
    assert seen == [row["input_ids"].tolist() for row in padded(5)]
    with pytest.raises(ValueError, match="cp_size in parallelism_config is 2"):
        accelerator.prepare(sw.shard(tiny("llama")))
    early = sw.shard(tiny("llama"), mesh=sw.mesh(context=2))
    assert accelerator.prepare(early) is early
    launched(**FSDP)
    with pytest.raises(ValueError, match="cp_size in parallelism_config is 1"):
        Accelerator().prepare(sw.shard(tiny("llama"), mesh=sw.mesh(context=2)))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_the_fused_loss_and_offloaded_inputs_follow_ddp(tmp_path):
    def make(kind, name):
        args = arguments(tmp_path / name, max_steps=2, gradient_accumulation_steps=2)
        return kind(tiny("llama"), args, train_dataset=padded(16))

    ours, stock = both(make, FSDP_FUSED_LOSS=True, FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD=True)
    assert_follows(ours, stock)
    assert module_state.of(ours.model).calls.around_forward is not None
    assert module_state.of(ours.model.model.layers[0]).block.offloads_inputs
    ours.accelerator.prepare_model(torch.nn.Linear(2, 2), evaluation_mode=True)
    with pytest.raises(ValueError, match="fused_loss"):
        ours.accelerator.prepare(torch.nn.Linear(2, 2))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(8))


@pytest.mark.ranks(2, 4, **ONE_TRANSPORT)
def test_a_stream_gives_each_group_its_own_batches():
    groups = ranks() // 2
    launched(**FSDP, **CONTEXT, PARALLELISM_CONFIG_DP_SHARD_SIZE=groups)
    found = [each.tolist() for each in Accelerator().prepare(DataLoader(Stream(), 2))]
    assert found == [[0, 1], [2, 3], [4, 5], [6, 7]][rank() // 2 :: groups]
    config = accelerate.DataLoaderConfiguration(dispatch_batches=True, split_batches=groups == 1)
    with pytest.raises(ValueError, match="dispatch_batches"):
        Accelerator(dataloader_config=config).prepare(DataLoader(Stream(), 2))
    seed = functools.partial(seed_worker, num_workers=1, rank=rank())  # As Trainer makes it.
    loader = Accelerator().prepare(DataLoader(range(8), worker_init_fn=seed))
    assert loader.worker_init_fn.keywords["rank"] == rank() // 2


@pytest.mark.needs("trl")
@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("fused", [False, True])
def test_sft_with_packing_follows_ddp(fused, tmp_path):
    import trl
    from datasets import Dataset

    folder = shared_tiny(tmp_path / "base")

    def make(kind, name):
        with first_rank_only() as is_first:  # TRL's ranks share a cache beside these files.
            if is_first:
                Dataset.from_dict({"text": WORDS}).save_to_disk(tmp_path / name / "data")
        changes = {"packing": True, "max_length": 24, "max_steps": 2}
        changes["per_device_train_batch_size"] = 1 + (name == "ours")
        changes["pad_to_multiple_of"] = 24  # TRL counts padding too, so both need the same.
        args = arguments(tmp_path / name, trl.SFTConfig, **changes)
        data = Dataset.load_from_disk(tmp_path / name / "data")
        return kind(str(folder), args=args, train_dataset=data)

    mixed = type("Ours", (TrainerMixin, trl.SFTTrainer), {})
    ours, stock = both(make, trl.SFTTrainer, mixed, **CONTEXT, FSDP_FUSED_LOSS=fused)
    assert_follows(ours, stock, rtol=1e-3, atol=1e-4)
    assert module_state.units_under(ours.model)[0].parallelism.context_size == 2
    for key in ("num_tokens", "mean_token_accuracy"):
        assert len(logged(stock, key)) >= 2
        assert_same(logged(ours, key), logged(stock, key), key)
