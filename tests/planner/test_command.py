"""`shardwise plan`, and its page."""

import html
import itertools
import json
import math
import os
import re
import shutil

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image
from torch import nn

import shardwise as sw
from shardwise._cli import limits, models
from shardwise._cli.main import main
from shardwise._planner import page as pages
from tests.harness.commands import run

LLAMA = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "vocab_size": 100}
LLAMA |= {"num_hidden_layers": 3, "num_attention_heads": 4, "torch_dtype": "bfloat16"}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
HEADS = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2}
BERT = {"model_type": "bert", **SMALL}
CONFIGS = {
    "LlamaForCausalLM": LLAMA,
    "MixtralForCausalLM": {**LLAMA, "model_type": "mixtral", "num_key_value_heads": 2},
    "T5ForConditionalGeneration": {
        "model_type": "t5",
        "num_layers": 2,
        "decoder_start_token_id": 0,
    },
    "ViTForImageClassification": {"model_type": "vit", **SMALL},
    "SD3Transformer2DModel": {**HEADS, "caption_projection_dim": 16},
    "FluxTransformer2DModel": {**HEADS, "num_single_layers": 2, "axes_dims_rope": [2, 2, 4]},
    "WanTransformer3DModel": {**HEADS, "attention_head_dim": 12, "ffn_dim": 32},
}


@pytest.fixture
def command(tmp_path, capsys):
    def command(config, *flags, code=0):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text)
        try:
            status = main(["plan", str(tmp_path), "--ranks=4", "--sequence=64", *flags])
        except SystemExit as error:
            status = error.code
        output, errors = capsys.readouterr()
        assert status == code, errors
        return errors if code else json.loads(output) if "--json" in flags else output

    return command


@pytest.mark.parametrize("name", CONFIGS)
def test_architectures(name, command):
    config = CONFIGS[name]
    config = (
        {**config, "architectures": [name]}
        if "model_type" in config
        else {**config, "_class_name": name}
    )
    found = command(config, "--json", "--precision=bf16", "--device=cuda", "--recompute")
    assert found["left_out"] is None and f"({name})" in found["model"]
    assert found["peak_bytes"] > 16 * found["parameters"] / 4


def test_the_answer_and_its_flags(command):
    text = " ".join(command(LLAMA).split())
    for part in ("fp32 shards", "fused AdamW", "own loss", "no key-value cache", "an estimate"):
        assert part in text
    assert "LlamaForCausalLM" in text and "model.layers.* 3" in text
    flags = ["--replicate=2", "--tensor=2", "--units=LlamaMLP", "--offload", "--recompute=0.5"]
    flags += ["--reshard-after-forward=false", "--cluster=A100", "--link-gbps=7", "--dtype=bf16"]
    found = command(LLAMA, "--json", *flags)
    assert list(found["settings"].values()) == [2, 1, 2, False, 0.5, True, 1, False, False, 1]
    assert (
        found["units"][1]["name"] == "model.layers.0.mlp" and "bf16 shards" in found["assumptions"]
    )
    assert (
        found["time_estimate"]["cluster"]["link_gbps"] == 7 and found["wire_bytes"]["tensor axis"]
    )
    assert "shardwise.shard(model" in command(LLAMA, "--fit", "80 GiB", "--batch=2k")


def test_dtypes_reach_the_inputs_and_the_computation(command):
    def found(*flags):
        name = "SD3Transformer2DModel"
        config = {**CONFIGS[name], "_class_name": name}
        return command(config, "--json", "--dtype=bf16", "--batch=64", *flags)

    assert found()["parts"]["activations"] == pytest.approx(
        found("--precision=bf16")["parts"]["activations"], rel=0.02
    )
    assert "compute in fp32" in found("--precision=fp32")["assumptions"]


def test_what_is_set_aside_is_said(command):
    config = {**LLAMA, "max_position_embeddings": 32, "quantization_config": {"bits": 4}}
    said = "; ".join(command(config, "--json", "--offload", "--device=cpu")["assumptions"])
    for part in ("no quantization", "32 positions", "input_ids [1, 64]", "saved by offload"):
        assert part in said


def test_weights_that_ignore_the_default_device_are_not_kept(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "xlnet", "n_layer": 1}')
    shape = models.Shape(1, None, None)
    example = models.example_of(tmp_path / "config.json", shape, torch.bfloat16, None)
    assert all(each.is_meta for each in example.model.parameters())


def test_a_pipeline_on_the_hub_is_searched(monkeypatch):
    def download(name, file, subfolder, revision):
        if subfolder != "unet":
            raise LocalEntryNotFoundError(file)
        return f"{subfolder}/{file}"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert models.find_config("some/pipeline", None, None).parent.name == "unet"


@pytest.mark.parametrize(
    ("config", "flags", "code", "text"),
    [
        ("{", [], 1, "config.json is not valid JSON"),
        ({}, [], 1, 'no "model_type"'),
        ({"model_type": "lama"}, [], 1, "'lama', which transformers .* does not know"),
        ({**LLAMA, "architectures": ["Nothing"]}, [], 1, "names the class Nothing"),
        ({**LLAMA, "intermediate_size": -1}, [], 1, "cannot be built"),
        ({"_class_name": "FluxPipeline"}, [], 1, "no model of diffusers"),
        (LLAMA, ["--subfolder=x"], 1, "config.json is missing"),
        (LLAMA, ["--replicate=3"], 1, "does not fit 4 ranks"),
        (LLAMA, ["--batch=1000000", "--sequence=1000000"], 1, "limit"),
        ({**LLAMA, "num_hidden_layers": -1}, [], 1, "is -1, which is impossible"),
        (BERT, ["--sequence=600"], 1, "more than the model's 512 positions"),
        (LLAMA, ["--text-tokens=8"], 1, "is for a diffusion model"),
        (LLAMA, ["--revision=main"], 1, "is for a name on the hub"),
        (LLAMA, ["--html=no/such/page.html"], 1, "cannot be written"),
        (LLAMA, ["--units="], 1, "no module of class ''"),
        (LLAMA, ["--recompute=lots"], 2, "Use true, false, or a fraction"),
        (LLAMA, ["--ranks=0"], 2, "--ranks: '0' is impossible"),
        (LLAMA, ["--fit=lots"], 2, "--fit: 'lots' is not a size"),
    ],
    ids=range(18),
)
def test_bad_input(config, flags, code, text, command):
    assert re.search(text, command(config, *flags, code=code))


FLUX = {**CONFIGS["FluxTransformer2DModel"], "_class_name": "FluxTransformer2DModel"}
UNET = {"_class_name": "UNet2DConditionModel"}


@pytest.mark.parametrize(
    ("config", "name", "most"),
    [
        ({**LLAMA, "model_type": "qwen3", "num_hidden_layers": 10**9}, "num_hidden_layers", 2048),
        ({"model_type": "gpt2", "n_layer": 2049}, "n_layer", 2048),
        ({"model_type": "bart", "decoder_layers": 10**9}, "decoder_layers", 2048),
        ({"model_type": "swin", "depths": [2, 10**9]}, "depths", 2048),
        ({"model_type": "llava", "text_config": {"n_layers": 10**9}}, "text_config.n_layers", 2048),
        ({**BERT, "num_labels": 10**9}, "num_labels", 2**22),
        ({"model_type": "mixtral", "num_local_experts": 10**9}, "num_local_experts", 2**22),
        (
            {"model_type": "marian", "max_position_embeddings": 10**9},
            "max_position_embeddings",
            2**26,
        ),
        ({**FLUX, "num_single_layers": 10**9}, "num_single_layers", 2048),
        ({**UNET, "layers_per_block": 10**9}, "layers_per_block", 2048),
        (
            {**UNET, "transformer_layers_per_block": [[1, 10**9]]},
            "transformer_layers_per_block",
            2048,
        ),
    ],
    ids=range(11),
)
def test_a_huge_count_is_refused_at_once(config, name, most, command):
    assert re.search(f'"{name}" in .* the limit is {most:,}', command(config, code=1))


def test_large_numbers_that_cost_nothing_are_planned(command):
    large = {"rope_theta": 10**9, "vocab_size": 10**9, "max_position_embeddings": 10485760}
    large |= {"model_max_length": 10**30, "created_at": 1712345678, "num_train_tokens": 10**13}
    large |= {"vocab_size_per_layer_input": 262144, "label2id": {"building blocks": 9000}}
    assert command({**LLAMA, **large}, "--json")["parameters"] > 10**11


def test_a_count_with_an_unknown_name_meets_the_deadline(command, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUILD_SECONDS", 0.2)
    monkeypatch.setattr(
        models, "_of_transformers", lambda raw, *_: [0 for _ in range(raw["z"]) if 0]
    )
    assert '"z", 1,000,000,000,000' in command({**LLAMA, "z": 10**12}, code=1)


def test_each_part_has_its_own_colour():
    colours = [tuple(bytes.fromhex(each[1:])) for each in pages._COLOURS]
    assert min(itertools.starmap(math.dist, itertools.combinations(colours, 2))) > 60


def test_a_configs_code_runs_only_when_asked(command, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache")
    )
    (tmp_path / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = Config\n"
    )
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}
    config = {**LLAMA, "model_type": "own", "auto_map": names, "architectures": ["Own"]}
    assert "--trust-remote-code" in command(config, code=1) and not (tmp_path / "ran").exists()
    assert "(Own)" in command(config, "--trust-remote-code")


BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


@pytest.mark.skipif(BROWSER is None, reason="Chromium is not installed")
def test_the_page_in_a_browser(tmp_path):
    name = "<img src=x onerror=\"document['title']='ran'\"></title><script>"
    model = nn.Sequential()
    for key in ("first", name):
        model.add_module(key, nn.Linear(512, 512))
    page = sw.plan(model, ranks=3, inputs=model[0].weight.detach(), precision="bf16").to_html()
    (tmp_path / "plan.html").write_text(page)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += ["--window-size=1000,700", "--screenshot=shot.png", f"--user-data-dir={tmp_path}/data"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    shown = run([BROWSER, *flags, (tmp_path / "plan.html").as_uri()], tmp_path)
    assert not re.search("<(img|script|link)", shown) and name in html.unescape(shown)
    colours = Image.open(tmp_path / "shot.png").convert("RGB").getcolors(1 << 20)
    large = {"#" + bytes(colour).hex() for count, colour in colours if count > 2000}
    assert len(large & set(re.findall(r'polygon [^>]* fill="(#\w+)"', page))) >= 5
    assert 'id="peak"' in shown
