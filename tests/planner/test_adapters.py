"""Plans for LoRA and 4 bits."""

import json

import pytest
import torch
import transformers

import shardwise as sw
from shardwise._cli.main import main
from tests.harness.oracle import rank
from tests.harness.published import publish, tiny
from tests.harness.runs import ONE_TRANSPORT
from tests.planner.test_against_runs import allocated_at_most, step
from tests.planner.test_command import CONFIGS, LLAMA
from tests.quantized.common import bitsandbytes
from tests.test_docs import output_of

pytestmark = pytest.mark.needs("bitsandbytes", "peft")
WIDE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2}
DEEP = WIDE | {"num_hidden_layers": 5}
NARROW = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
NF4 = ["--lora=4", "--quantize=nf4"]
SAVING = {"recompute": True, "fused_loss": True, "offload": True}
MIXTRAL = CONFIGS["MixtralForCausalLM"] | {"num_hidden_layers": 1}


def nf4(dtype=torch.float32):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def with_lora(model, targets="all-linear"):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets)).train()


CASES = {
    "lora": ("llama", NARROW, 64, ["--lora=4"], {}),
    "weights": ("llama", WIDE, 4, NF4, {}),
    "bf16": ("llama", DEEP, 16, [*NF4, "--dtype=bf16", "--precision=bf16"], {"precision": "bf16"}),
    "saving": (
        *("llama", NARROW | {"vocab_size": 2001}, 256),
        *([*NF4, "--recompute", "--fused-loss", "--offload"], SAVING),
    ),
    "experts": (
        *("mixtral", NARROW, 8),
        [*NF4, "--quantize-experts", "--lora-targets=q_proj,v_proj", "--recompute"],
        {"quantize_experts": True, "recompute": True},
    ),
}


@pytest.mark.cpu("compares with the CPU's kernels and allocator")
@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("case", CASES)
def test_the_command_gives_the_peak_of_a_real_step(case, tmp_path):
    bitsandbytes()
    family, sizes, tokens, flags, options = CASES[case]
    folder = publish(tiny(family, **sizes, use_cache=False), tmp_path / "base")
    shape = ["--ranks=2", "--batch=2", f"--sequence={tokens}", "--device=cpu"]
    planned = json.loads(output_of(["plan", str(folder), *shape, *flags, "--json"]))
    dtype = torch.bfloat16 if case == "bf16" else torch.float32
    config = None if case == "lora" else nf4(dtype)
    base = sw.from_pretrained(folder, dtype=dtype, quantization_config=config, **options)
    model = with_lora(base, ["q_proj", "v_proj"] if case == "experts" else "all-linear")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(3, 50, (2, tokens)))
    step(model, optimizer, batch)
    step(model, optimizer, batch)
    states = (each for state in optimizer.state.values() for each in state.values() if each.dim())
    held = sum(each.to_local().nbytes for each in (*model.parameters(), *states))
    peak = held + allocated_at_most(lambda: step(model, optimizer, batch))
    ratio = planned["peak_bytes"] / peak
    assert ratio > 0.9 and (rank() or ratio < 1.1), (peak, planned["parts"])


@pytest.fixture
def command(tmp_path, capsys):
    bitsandbytes()

    def command(config, *flags, code=0):
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            status = main(["plan", str(tmp_path), "--ranks=2", "--sequence=16", "--json", *flags])
        except SystemExit as error:
            status = error.code
        output, errors = capsys.readouterr()
        assert status == code, errors
        return errors if code else json.loads(output)

    return command


@pytest.mark.cpu("the simulated device has no 4-bit kernels")
def test_a_model_that_the_user_has_loaded_and_adapted(tmp_path, command):
    config = transformers.AutoConfig.for_model(**LLAMA | {"num_hidden_layers": 5}, use_cache=False)
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    base.save_pretrained(folder := tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4())
    model = with_lora(base)
    before = [(type(each), id(each)) for each in (*model.modules(), *model.parameters())]
    batch = dict.fromkeys(("input_ids", "labels"), torch.ones(1, 16, dtype=torch.long))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    found = sw.plan(model, ranks=2, inputs=batch, optimizer=optimizer).to_dict()
    assert before == [(type(each), id(each)) for each in (*model.modules(), *model.parameters())]
    saved = command(base.config.to_dict(), "--lora=4")  # This config says that it is in 4 bits.
    assert found["parameters"] == saved["parameters"] == model.get_nb_trainable_parameters()[1]
    assert found["peak_bytes"] == pytest.approx(saved["peak_bytes"], rel=0.1)
    with pytest.raises(ValueError, match="cannot split quantized"):
        sw.plan(model, ranks=2, mesh={"tensor": 2}, tensor_plan="auto")
    with pytest.raises(ValueError, match="not in `ignore`"):
        sw.plan(model, ranks=2, ignore=[base.model.layers[0]])


def test_scales_and_fitting(command):
    config = LLAMA | WIDE | {"num_hidden_layers": 1}
    double, single = command(config, *NF4), command(config, *NF4, "--no-double-quant")
    values = 4 * 256 * 256 + 3 * 256 * 768
    extra = sum(each["gathered_bytes"] for each in single["units"])
    extra -= sum(each["gathered_bytes"] for each in double["units"])
    assert extra == pytest.approx(3 * values / 64 - 7 * 1024, rel=0.05)  # Less the tables.
    found = command(config, *NF4, "--device=cuda", "--fit=24GB", "--offload")
    assert found["fit"]["fits"] and found["host_bytes"] > values / 4 > found["parts"]["shards"]


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (CONFIGS["FluxTransformer2DModel"] | {"_class_name": "FluxTransformer2DModel"}, NF4[:1]),
        ({"model_type": "gpt2", "n_layer": 1, "n_embd": 48}, NF4),
        (MIXTRAL, [*NF4, "--quantize-experts"]),
        (
            MIXTRAL | {"num_hidden_layers": 5},
            [*NF4, "--quantize-experts", "--lora-targets=q_proj", "--expert-parallel=2"],
        ),
        (LLAMA | {"num_hidden_layers": 1}, [*NF4, "--context=2"]),
    ],
)
def test_other_models_and_axes(config, flags, command):
    found = command(config, *flags)
    assert found["left_out"] is None and found["parts"]["optimizer_state"]


@pytest.mark.parametrize(
    ("config", "flags", "code", "text"),
    [
        (LLAMA, ["--quantize=nf4"], 1, "cannot train"),
        (LLAMA, ["--lora-targets=q_proj"], 1, "--lora 16"),
        (LLAMA, ["--lora=4", "--no-double-quant"], 1, "needs --quantize"),
        (LLAMA, ["--lora=4", "--quantize-experts"], 1, "needs --quantize"),
        (LLAMA, [*NF4, "--quantize-experts"], 1, "has none"),
        (LLAMA, [*NF4, "--tensor=2"], 1, "tensor axis"),
        (LLAMA, ["--lora=4", "--lora-targets=q_proj,vproj"], 1, "no module 'vproj'"),
        (LLAMA, ["--lora=4", "--lora-targets=mlp"], 1, "Name linear layers"),
        (LLAMA, ["--lora=4", "--lora-targets=all-linear,lm_head"], 2, "alone"),
        (LLAMA, ["--lora=0"], 2, "impossible"),
        (LLAMA | {"quantization_config": {"quant_method": "gptq"}}, NF4, 1, "quantized already"),
    ],
)
def test_refusals(config, flags, code, text, command):
    assert text in command(config, *flags, code=code)
