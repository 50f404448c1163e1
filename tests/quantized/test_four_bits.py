"""bitsandbytes' 4 bits, against the same model as transformers loads it in one process."""

import copy
import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM as Auto

import shardwise as sw
from shardwise import _quantized, hf
from shardwise._files import unread
from shardwise._files.folder import Folder
from shardwise._quantized import files
from tests import test_docs
from tests.harness import jobs
from tests.harness.commands import inside
from tests.harness.jobs import FSDP, launched, shared_tiny
from tests.harness.oracle import assert_same, built, full, mesh, rank, ranks
from tests.harness.published import publish
from tests.harness.runs import ONE_TRANSPORT, assert_equal, first_rank_only
from tests.quantized.common import (
    assert_same_bits,
    assert_trains_alike,
    bitsandbytes,
    four_bits,
    language_step,
    trainable,
)

pytestmark = [
    pytest.mark.needs("bitsandbytes", "peft"),
    pytest.mark.cpu("the simulated device has no 4-bit kernels"),
]
WIDE = {"hidden_size": 64, "intermediate_size": 300, "num_hidden_layers": 1}


def stock(folder, **options):
    launched()
    return Auto.from_pretrained(folder, **options)


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))


@pytest.mark.ranks(3, **ONE_TRANSPORT)
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"quant_storage": torch.bfloat16}),
        ("llama", {"use_double_quant": False, "quant_type": "fp4"}),
        ("gpt2", {"quant_storage": torch.float32}),
    ],
    ids=["double", "single", "transposed"],
)
def test_every_way_of_loading_gives_the_same_bits(family, changes, tmp_path):
    sizes = WIDE if family == "llama" else {}
    folder = shared_tiny(tmp_path / "plain", family, torch.bfloat16, **sizes)
    options = {"quantization_config": four_bits(**changes)}
    expected = stock(folder, **options)
    saved = publish(expected, tmp_path / "saved")

    def prepared(*args, **kwargs):
        launched(**FSDP)
        accelerator, model = hf.Accelerator(), Auto.from_pretrained(*args, **kwargs)
        assert all(unread.stored_of(each) for each in model.parameters())
        return accelerator.prepare(model)

    with mock.patch.object(files, "PIECE", 4096):
        models = [prepared(folder, **options), prepared(saved)]
        models += [sw.from_pretrained(folder, **options), sw.shard(stock(folder, **options))]
        models += [sw.from_pretrained(saved)] if family == "llama" else []
    for model in models:
        assert assert_same_bits(model, expected) >= 7
    sw.export(tmp_path / "exported", models[2])
    models[0].save_pretrained(tmp_path / "written", max_shard_size="1GB")
    for each in ("exported", "written"):
        assert_equal(jobs.weights_in(tmp_path / each), jobs.weights_in(saved))
    assert assert_same_bits(models[0], stock(tmp_path / "exported"))
    with torch.no_grad():
        for each in models[2].parameters():
            each.zero_()
    sw.load(tmp_path / "exported", models[2])
    assert assert_same_bits(models[2], expected) >= 7


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_rank_reads_in_pieces_and_keeps_its_share(tmp_path):
    folder = shared_tiny(tmp_path, hidden_size=128, intermediate_size=512, num_hidden_layers=1)
    config, sizes, read = four_bits(), [], Folder.read_into

    def counting(*args):
        sizes.append(args[-1].nbytes)
        return read(*args)

    with mock.patch.object(files, "PIECE", 4096), mock.patch.object(Folder, "read_into", counting):
        model = sw.from_pretrained(folder, quantization_config=config)
    assert max(sizes) < 128 * 512 * 4 / 8
    layer = model.model.layers[0].mlp.up_proj
    assert layer.weight.to_local().nbytes * 8 < 128 * 512 * 4.4 / ranks()


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize(
    ("options", "lora"),
    [({}, {"use_dora": True}), ({"offload": True, "recompute": True, "fused_loss": True}, {})],
    ids=["dora", "frugal"],
)
def test_trains_and_exports_the_adapter(options, lora, tmp_path):
    folder, config = shared_tiny(tmp_path / "base", attention_bias=True), four_bits()
    model, expected = assert_trains_alike(
        lambda: with_lora(
            sw.from_pretrained(folder, quantization_config=config, **options), **lora
        ),
        lambda: with_lora(stock(folder, quantization_config=config), **lora),
    )
    sw.export(tmp_path / "ours", model)
    publish(expected, tmp_path / "theirs")
    assert_same(jobs.weights_in(tmp_path / "ours"), jobs.weights_in(tmp_path / "theirs"))
    with pytest.raises(RuntimeError, match="cannot be merged"):
        model.merge_adapter()


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_what_else_a_script_does(tmp_path):
    folder, config = shared_tiny(tmp_path / "base"), four_bits()
    import peft

    model = sw.from_pretrained(folder, quantization_config=config)
    expected, tokens = stock(folder, quantization_config=config), torch.tensor([[5, 6, 7, 8]])
    for each in (model, expected):
        torch.manual_seed(1)
        each.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False))
    logits = expected.train()(tokens).logits  # In evaluation, some CPUs would round to bf16.
    assert_same(copy.deepcopy(model)(tokens).logits, logits)
    with sw.gathered(model):
        assert_same(model(tokens).logits, logits)
    options = {"max_new_tokens": 2, "do_sample": False}
    assert torch.equal(model.generate(tokens, **options), expected.generate(tokens, **options))
    sw.export(tmp_path / "ours", model)
    publish(expected, tmp_path / "theirs")
    assert_same(jobs.weights_in(tmp_path / "ours"), jobs.weights_in(tmp_path / "theirs"))
    split = sw.from_pretrained(folder, quantization_config=config, mesh=sw.mesh(context=2))
    assert_same(
        split(tokens, labels=tokens, use_cache=False).loss,
        stock(folder, quantization_config=config).train()(tokens, labels=tokens).loss,
    )


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_backward_gathers_the_base_again():
    linear = bitsandbytes().nn.Linear4bit
    model = nn.Sequential(*(linear(64, 64, False, torch.float32) for _ in range(3)))
    sw.shard(model, units=[linear])
    output = model(torch.randn(2, 64, requires_grad=True))
    with pytest.raises(RuntimeError, match="all-gathered only during backward"):
        _ = output.grad_fn.saved_tensors
    output.sum().backward()


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_compiled_blocks():
    linear = bitsandbytes().nn.Linear4bit

    def block():
        return nn.Sequential(nn.Linear(8, 64), linear(64, 8, True, torch.float32).to("cpu"))

    def step(model):
        loss = model(torch.randn(2, 8)).square().mean()
        loss.backward()
        return loss

    def build():
        return nn.Sequential(block(), block())

    assert_trains_alike(lambda: sw.shard(build(), compile={"backend": "aot_eager"}), build, step)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_resumes_on_other_ranks(tmp_path):
    folder = shared_tiny(tmp_path / "base")

    def start(config, **options):
        model = with_lora(sw.from_pretrained(folder, quantization_config=config, **options))
        return model, torch.optim.AdamW(trainable(model).values())

    def step(model, optimizer):
        torch.manual_seed(rank())
        language_step(model)
        optimizer.step()
        optimizer.zero_grad()

    first, second = start(four_bits()), start(four_bits(), mesh=mesh(2, 1))
    step(*first)
    sw.save(tmp_path / "run", *first)
    sw.load(tmp_path / "run", *second)
    step(*first)
    step(*second)
    assert_same(second[0].state_dict(), full(first[0].state_dict()))
    with pytest.raises(ValueError, match="bitsandbytes_fp4"):
        sw.load(tmp_path / "run", *start(four_bits(quant_type="fp4")), strict=False)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16], ids=str)
def test_checkpoints_in_bitsandbytes_own_format(storage, tmp_path):
    """The first release saved the state dict as the library gives it."""
    library = bitsandbytes().nn

    def build(seed, kind="nf4"):
        torch.manual_seed(seed)
        linear = library.Linear4bit(64, 9, quant_type=kind, quant_storage=storage).to("cpu")
        stack = nn.Module()
        stack.weight = nn.Parameter(torch.randn(3, 8, 64))
        library.parametrize.replace_parameter_4bit(stack, "weight", True)
        return nn.Sequential(linear, stack)

    expected, model = build(0), sw.shard(build(1))
    sw.save(tmp_path, expected)
    sw.load(tmp_path, model)
    assert assert_same_bits(model, expected) == 2
    with pytest.raises(ValueError, match="bitsandbytes_fp4"):
        sw.load(tmp_path, sw.shard(build(1, "fp4")), strict=False)
    with pytest.raises(TypeError, match=r"casts it to weight\.dtype"):
        model[0](torch.ones(2, 64).to(model[0].weight.dtype))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize(
    ("width", "ranks_of_experts", "is_loaded"), [(24, 1, True), (256, 2, True), (24, 2, False)]
)
def test_stacked_experts(width, ranks_of_experts, is_loaded, tmp_path):
    sizes = WIDE | {"intermediate_size": width}
    folder, config = shared_tiny(tmp_path, "mixtral", **sizes), four_bits()
    down = "model.layers.0.mlp.experts.down_proj"
    lora = {"target_modules": ["q_proj"], "target_parameters": [down]}

    def plain():
        model = stock(folder, quantization_config=config)
        for name in ("gate_up_proj", "down_proj"):
            experts = model.model.layers[0].mlp.experts
            bitsandbytes().nn.parametrize.replace_parameter_4bit(experts, name, True)
        return model

    def rounded():
        """In one process, PEFT cannot train an adapter on bitsandbytes' parametrization."""
        model, quantized = stock(folder, quantization_config=config), plain().model.layers[0].mlp
        for name, each in model.model.layers[0].mlp.experts.named_parameters():
            each.detach().copy_(getattr(quantized.experts, name))
        return model

    def sharded():
        options = {"expert_parallel": ranks_of_experts, "recompute": is_loaded}
        if not is_loaded:
            return sw.shard(plain(), **options)
        return sw.from_pretrained(
            folder, quantization_config=config, quantize_experts=True, **options
        )

    assert assert_same_bits(sharded(), plain()) == 6
    assert_trains_alike(lambda: with_lora(sharded(), **lora), lambda: with_lora(rounded(), **lora))


@pytest.mark.needs("trl")
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_as_the_guides_of_peft_and_trl_write_it(tmp_path):
    bitsandbytes()
    import datasets
    import peft
    import trl

    folder, config = shared_tiny(tmp_path / "base"), four_bits(quant_storage=torch.bfloat16)

    def train(kind, name, resume=None, **variables):
        launched(**variables)
        model = Auto.from_pretrained(folder, quantization_config=config)
        trainer = kind(
            peft.prepare_model_for_kbit_training(model),
            args=jobs.arguments(
                tmp_path / name, trl.SFTConfig, save_strategy="steps", save_steps=2
            ),
            train_dataset=datasets.Dataset.from_list(
                [{"input_ids": each["input_ids"].tolist()} for each in jobs.rows(12)]
            ),
            processing_class=jobs.tokenizer(),
            peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        trainer.train(resume)
        return trainer

    kind = type("Trainer", (hf.TrainerMixin, trl.SFTTrainer), {})
    train(kind, "first", **FSDP)
    ours = train(kind, "ours", str(tmp_path / "first" / "checkpoint-2"), **FSDP)
    assert _quantized.has_quantized(ours.model)
    jobs.assert_follows(ours, train(trl.SFTTrainer, "stock"))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_refusals(tmp_path):
    library, folder = bitsandbytes().nn, shared_tiny(tmp_path / "base")
    eight = transformers.BitsAndBytesConfig(load_in_8bit=True)
    for options, text in (
        ({"quantization_config": eight}, "LLM.int8"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"quantize_experts": True}, "needs a quantization_config"),
        ({"quantization_config": four_bits(), "quantize_experts": True}, "has none"),
        (
            {"quantization_config": four_bits(), "mesh": mesh(1, 1, 2), "tensor_plan": "auto"},
            "cannot split quantized",
        ),
    ):
        with pytest.raises(ValueError, match=text):
            sw.from_pretrained(folder, **options)
    for build, text in (
        (lambda: library.Linear8bitLt(8, 8, has_fp16_weights=False), "Int8Params"),
        (lambda: library.Embedding4bit(8, 64), "Embedding4bit"),
    ):
        with pytest.raises(ValueError, match=text):
            sw.shard(nn.Sequential(built(build)))
    saved = publish(stock(folder, quantization_config=four_bits()), tmp_path / "saved")
    with first_rank_only() as is_first:
        if is_first:
            tensors = load_file(saved / "model.safetensors")
            del tensors["model.layers.0.mlp.up_proj.weight.absmax"]
            save_file(tensors, saved / "new")
            shutil.move(saved / "new", saved / "model.safetensors")
    with pytest.raises(OSError, match="no absmax"):
        sw.from_pretrained(saved)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_the_guide(tmp_path):
    bitsandbytes()
    shared_tiny(tmp_path / test_docs.HUB_MODEL, dtype=torch.bfloat16)
    with inside(tmp_path):
        assert _quantized.has_quantized(test_docs.run("guides/qlora.md").model)
        test_docs.assert_adapter_has_trained("runs/adapter")
