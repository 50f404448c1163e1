"""Trainer and its subclasses, against the stock ones under DDP."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.hf import Trainer, TrainerMixin
from tests.harness import jobs
from tests.harness.devices import IS_SIMULATED
from tests.harness.jobs import FSDP, arguments, assert_follows, launched, rows, shared_tiny
from tests.harness.oracle import BF16, assert_same, is_sharded, rank, ranks
from tests.harness.published import publish, tiny
from tests.harness.runs import ONE_TRANSPORT, assert_equal, first_rank_only, state


def both(make, stock=transformers.Trainer, ours=Trainer, **variables):
    """`make(kind, name)` builds a trainer."""
    trainers = []
    for kind, name, own in ((stock, "stock", {}), (ours, "ours", FSDP | variables)):
        launched(**own)
        trainers.append(make(kind, name))
        trainers[-1].train()
    return trainers[::-1]


@pytest.mark.ranks(2, 3, **ONE_TRANSPORT)
@pytest.mark.parametrize(
    "changes",
    [
        {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2},
        {"gradient_checkpointing": True, "max_grad_norm": 0, "neftune_noise_alpha": 1},
    ],
    ids=["accumulation", "checkpointing"],
)
def test_training_follows_ddp(changes, tmp_path):
    folder = shared_tiny(tmp_path / "base", attention_dropout=0.2)

    def make(kind, name):
        model = AutoModelForCausalLM.from_pretrained(folder)
        args = arguments(tmp_path / name, **changes)
        return kind(model, args, None, rows(20), rows(7), jobs.tokenizer())

    assert_follows(*both(make, FSDP_STATE_DICT_TYPE="SHARDED_STATE_DICT"))
    assert not is_sharded(AutoModelForCausalLM.from_pretrained(tmp_path / "ours"))


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_two_axes_follow_ddp_on_the_same_batches(tmp_path):
    def make(kind, name):
        is_ours = name == "ours"
        args = arguments(tmp_path / name, per_device_train_batch_size=1 + is_ours, max_steps=2)
        return kind(tiny("llama"), args, train_dataset=rows(8))

    sizes = {"PARALLELISM_CONFIG_TP_SIZE": 2, "PARALLELISM_CONFIG_DP_SHARD_SIZE": 2}
    assert_follows(*both(make, **sizes))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_the_count_of_tokens_is_not_rounded_to_bf16(tmp_path):
    launched(ACCELERATE_MIXED_PRECISION="bf16")
    trainer = Trainer(tiny("llama"), arguments(tmp_path))
    batch = {key: each[None] for key, each in rows(1)[0].items()}
    losses = [trainer.model(**batch, num_items_in_batch=torch.tensor(n)).loss for n in (1.0, 257.0)]
    assert_same(losses[0], 257 * losses[1])


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_generating_before_training_where_ranks_stop_at_different_times(tmp_path):
    class Ours(TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    def make(kind):
        args = arguments(
            tmp_path, transformers.Seq2SeqTrainingArguments, predict_with_generate=True
        )
        data = [{"input_ids": each["input_ids"], "labels": each["input_ids"]} for each in rows(7)]
        trainer = kind(
            tiny("t5", pad_token_id=0, num_layers=2, dropout_rate=0.0), args, train_dataset=data
        )
        stop = lambda ids, *_, **__: ids.new_full((2,), ids.size(1)) > 2 + 2 * rank()  # noqa: E731
        return trainer, lambda: trainer.predict(data, max_length=6, stopping_criteria=[stop])

    launched()
    before = make(transformers.Seq2SeqTrainer)[1]()
    launched()
    stock, predict = make(transformers.Seq2SeqTrainer)
    stock.train()
    after = predict()
    launched(**FSDP)
    ours, predict = make(Ours)
    for expected in (before, after):
        found = predict()
        assert is_sharded(ours.model) and (found.predictions == expected.predictions).all()
        assert_same(found.metrics["test_loss"], expected.metrics["test_loss"])
        if expected is before:
            ours.train()


def with_lora(model, dropout=0.1):
    torch.manual_seed(1)
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=dropout, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("when", ["before", "after"])
def test_lora_before_or_after_sharding(when, tmp_path):
    folder = shared_tiny(tmp_path / "base", dtype=torch.bfloat16)

    def make(kind, name):
        is_early = name == "ours" and when == "after"
        load = sw.from_pretrained if is_early else AutoModelForCausalLM.from_pretrained
        return kind(with_lora(load(folder)), arguments(tmp_path / name), train_dataset=rows(12))

    ours, stock = both(make)
    assert_follows(ours, stock, rtol=0.01, atol=0.002)
    base = [each for each in ours.model.parameters() if not each.requires_grad]
    assert {(each.dtype, each.grad) for each in base} == {(torch.bfloat16, None)}
    launched()
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert_equal(state(opened), state(ours.model))


def resumable(folder, kind=Trainer, lora=False, dropout=0.2, **changes):
    model = tiny("llama", attention_dropout=dropout)
    usual = {"max_steps": 5, "save_strategy": "steps", "save_steps": 2}
    args = arguments(folder, **usual | changes)
    return kind(with_lora(model, dropout) if lora else model, args, None, rows(12), rows(5))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("case", ["FULL_STATE_DICT", "SHARDED_STATE_DICT", "lora"])
def test_resuming_is_exact(case, tmp_path):
    lora, kind = case == "lora", "SHARDED_STATE_DICT" if case == "lora" else case
    launched(**FSDP, FSDP_STATE_DICT_TYPE=kind)
    unbroken = resumable(tmp_path, lora=lora, save_total_limit=2)
    unbroken.train()
    with first_rank_only() as is_first:
        assert {each.name for each in tmp_path.glob("ch*")} == {"checkpoint-4", "checkpoint-5"}
        last = tmp_path / "checkpoint-4"
        assert any(last.glob("*.safetensors")) == (case != "SHARDED_STATE_DICT")
        assert (b"embed_tokens" in (last / ".metadata").read_bytes()) != lora
        if is_first:
            (tmp_path / "checkpoint-5" / "trainer_state.json").write_text("{")
    launched(**FSDP, FSDP_STATE_DICT_TYPE=kind)
    resumed = resumable(tmp_path, lora=lora)
    with pytest.raises(ValueError, match=r"The last complete one is .*checkpoint-4"):
        resumed.train(str(tmp_path / "checkpoint-5"))
    with pytest.warns(UserWarning, match="checkpoint-5 was not saved to its end"):
        resumed.train(resume_from_checkpoint=True)
    assert_equal(state(resumed.model, resumed.optimizer), state(unbroken.model, unbroken.optimizer))
    assert jobs.figures(resumed) == jobs.figures(unbroken)


@pytest.mark.ranks(2, 3, **ONE_TRANSPORT)
def test_resuming_on_another_number_of_ranks(kept_folder):
    """Whichever size comes first saves. Both take six rows in a step."""
    launched(**FSDP)
    folder = kept_folder
    size = {"per_device_train_batch_size": 6 // ranks(), "max_steps": 3}
    args = arguments(folder / str(ranks()), save_strategy="steps", save_steps=1, **size)
    saved = folder / str(5 - ranks())
    trainer = Trainer(tiny("llama"), args, train_dataset=rows(12))
    trainer.train(str(saved / "checkpoint-1") if saved.exists() else None)
    assert trainer.state.global_step == 3
    if saved.exists():
        folders = (folder / str(size) / "checkpoint-3" for size in (2, 3))
        assert_same(*map(jobs.weights_in, folders))


@pytest.fixture(scope="module")
def kept_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("resume")


def as_fsdp_saves(folder, trainer, kind):
    """Accelerate's FSDP cannot run on CPUs, so this writes its files with the same torch calls."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    trainer.optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    sw.load(folder, trainer.model)
    named = get_optimizer_state_dict(trainer.model, trainer.optimizer.optimizer)
    if kind == "sharded":
        dcp.save(
            {"model": trainer.model.state_dict()}, checkpoint_id=folder / "pytorch_model_fsdp_0"
        )
        dcp.save({"optimizer": named}, checkpoint_id=folder / "optimizer_0")
    with first_rank_only() as is_first:
        if is_first and kind == "full":
            torch.save(trainer.model.state_dict(), folder / "pytorch_model_fsdp.bin")
            torch.save(named, folder / "optimizer.bin")
        for name in ("model.safetensors", "optimizer.pt") if is_first else ():
            (folder / name).unlink()


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("kind", ["ddp", "ddp with lora", "full", "sharded"])
def test_a_checkpoint_of_the_stock_trainer_resumes(kind, tmp_path):
    # The stock Trainer saves the generators of only the devices that it knows.
    lora, dropout = "lora" in kind, 0.0 if IS_SIMULATED else 0.2
    launched()
    stock = resumable(tmp_path / "stock", transformers.Trainer, lora, dropout, max_steps=3)
    stock.train()
    expected = state(stock.model)
    dist.barrier()
    if "ddp" not in kind:
        as_fsdp_saves(tmp_path / "stock" / "checkpoint-2", stock, kind)
    launched(**FSDP)
    ours = resumable(tmp_path / "ours", lora=lora, dropout=dropout, max_steps=3)
    ours.train(str(tmp_path / "stock" / "checkpoint-2"))
    assert_same(state(ours.model), expected)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("changes", [{}, {"save_only_model": True, "lora": True}], ids=str)
def test_the_best_model_is_loaded_at_the_end(changes, tmp_path):
    launched(**FSDP, FSDP_STATE_DICT_TYPE="SHARDED_STATE_DICT")
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 1}
    trainer = resumable(tmp_path, eval_strategy="steps", eval_steps=2, **best, **changes)
    seen = {}

    def score(_):
        seen[trainer.state.global_step] = state(trainer.model)
        return {"score": -abs(trainer.state.global_step - 2)}

    trainer.compute_metrics = score
    trainer.train()
    assert len(seen) > 1
    assert_equal(state(trainer.model), seen[2])


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_an_earlier_runs_files_do_not_pass_for_this_ones(tmp_path):
    last = tmp_path / "checkpoint-1"
    runs = [("FULL", False), ("SHARDED", False), ("SHARDED", True)]
    for number, (kind, only_model) in enumerate(runs, 1):
        launched(**FSDP, FSDP_STATE_DICT_TYPE=f"{kind}_STATE_DICT")
        trainer = resumable(tmp_path, max_steps=1, learning_rate=number, save_only_model=only_model)
        trainer.train()
        dist.barrier()
        assert (last / "model.safetensors").exists() == (number != 2)
        sw.load(last, found := tiny("llama"))
        assert_equal(state(found), state(trainer.model))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("case", ["resized", "prompt", "prefix"])
def test_other_adapters_resume(case, tmp_path):
    folder, trainers = shared_tiny(tmp_path / "base"), []
    for seed in range(2):
        launched(**FSDP)
        model = AutoModelForCausalLM.from_pretrained(folder)
        torch.manual_seed(seed)
        if case == "resized":
            model.resize_token_embeddings(60, mean_resizing=False)
            model = with_lora(model)
        else:
            kind = peft.PromptTuningConfig if case == "prompt" else peft.PrefixTuningConfig
            model = peft.get_peft_model(model, kind(task_type="CAUSAL_LM", num_virtual_tokens=3))
        args = arguments(tmp_path / str(seed), max_steps=2, save_strategy="steps", save_steps=1)
        trainers.append(Trainer(model, args, train_dataset=rows(8)))
        trainers[-1].train(str(tmp_path / "0" / "checkpoint-1") if seed else None)
    assert_equal(*(state(each.model) for each in trainers))
    assert_equal(*(jobs.weights_in(tmp_path / each / "checkpoint-2") for each in "01"))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("lora", [False, True])
def test_save_pretrained_as_scripts_call_it(lora, tmp_path):
    def build():
        config = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["norm"])
        return peft.get_peft_model(tiny("llama"), config) if lora else tiny("llama")

    launched(**FSDP)
    publish(build(), tmp_path / "plain")
    trainer = Trainer(build(), arguments(tmp_path))
    accelerator = trainer.accelerator
    for_ddp = {"is_main_process": rank() == 0, "save_function": accelerator.save}
    whole = {"state_dict": accelerator.get_state_dict(trainer.model)}
    for number, options in enumerate([{}, for_ddp, for_ddp | whole, {"max_shard_size": "1GB"}]):
        trainer.model.save_pretrained(tmp_path / str(number), **options)
        assert_equal(jobs.weights_in(tmp_path / str(number)), jobs.weights_in(tmp_path / "plain"))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_subclass_that_writes_its_own_files_gets_whole_weights(tmp_path):
    class Own(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            torch.save(state_dict, tmp_path / "own.pt")

    class Ours(Own, TrainerMixin):
        pass

    launched(**FSDP)
    Ours(tiny("llama"), arguments(tmp_path)).save_model()
    dist.barrier()
    assert_equal(dict(torch.load(tmp_path / "own.pt")), dict(tiny("llama").state_dict()))


WORDS = ["one two", "three and four", "five", "six or seven", "eight nine", "ten at last"] * 2


@pytest.mark.needs("trl")
@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize(
    "case", ["sft", "sft with lora in bf16", "dpo", "dpo with lora", "dpo ahead"]
)
def test_trl(case, tmp_path):
    import trl
    from datasets import Dataset

    folder, is_sft = shared_tiny(tmp_path / "base"), "sft" in case
    stock, config = (trl.SFTTrainer, trl.SFTConfig) if is_sft else (trl.DPOTrainer, trl.DPOConfig)
    pairs = {"prompt": WORDS, "chosen": WORDS[::-1], "rejected": sorted(WORDS)}
    changes = {"precompute_ref_log_probs": True} if "ahead" in case else {}

    def make(kind, name):
        with first_rank_only() as is_first:  # TRL's ranks share a cache beside these files.
            if is_first:
                Dataset.from_dict({"text": WORDS} if is_sft else pairs).save_to_disk(
                    tmp_path / name / "data"
                )
        data = Dataset.load_from_disk(tmp_path / name / "data")
        args = arguments(tmp_path / name, config, max_steps=2, bf16="bf16" in case, **changes)
        lora = peft.LoraConfig(task_type="CAUSAL_LM") if "lora" in case else None
        return kind(str(folder), args=args, train_dataset=data, peft_config=lora)

    ours, stock = both(make, stock, type("Ours", (TrainerMixin, stock), {}))
    assert_follows(ours, stock, **BF16 if "bf16" in case else {"rtol": 1e-3, "atol": 1e-4})
    assert case != "dpo" or is_sharded(ours.ref_model)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_contradictions_stop_the_job_before_training(tmp_path):
    cases = [
        ({"FSDP_ACTIVATION_CHECKPOINTING": "true"}, {"gradient_checkpointing": True}, "recompute"),
        ({"FSDP_RESHARD_AFTER_FORWARD": "false"}, {"fsdp": "full_shard"}, "contradicts full_shard"),
        ({}, {"save_on_each_node": True}, "all hosts share"),
    ]
    for variables, changes, text in cases:
        launched(**FSDP, **variables)
        with pytest.raises(ValueError, match=text):
            Trainer(tiny("llama"), arguments(tmp_path, **changes))
