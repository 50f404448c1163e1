"""`from_pretrained` takes the keywords that transformers takes, and opens the same folders."""

import json
import re
import shutil
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import shardwise as sw
from shardwise._cli.main import main
from tests.harness.oracle import rank
from tests.harness.published import assert_as_transformers, contents, publish, tiny
from tests.harness.runs import ONE_TRANSPORT, assert_equal, first_rank_only, state

two_ranks = pytest.mark.ranks(2, **ONE_TRANSPORT)
AUTO = transformers.AutoModelForCausalLM
INDEX = "model.safetensors.index.json"


def compared(folder, kind=AUTO, **options):
    model = sw.from_pretrained(folder, kind, **options)
    assert_as_transformers(model, kind.from_pretrained(folder, **options))
    return model


def edit(file, change):
    """Change a file's JSON or tensors in place."""
    with first_rank_only() as is_first:
        if is_first and file.suffix == ".json":
            change(value := json.loads(file.read_text()))
            file.write_text(json.dumps(value))
        elif is_first:
            change(value := load_file(file))
            save_file(value, file, {"format": "pt"})


@two_ranks
def test_keywords(tmp_path):
    folder = publish(tiny("llama"), tmp_path / "model")
    publish(tiny("llama", initializer_range=0.1), folder, variant="one")
    publish(tiny("llama", initializer_range=0.2), folder, variant="many", max_shard_size="9KB")
    with first_rank_only() as is_first:
        if is_first:
            weights = tiny("llama", initializer_range=0.3).state_dict()
            torch.save(weights, folder / "pytorch_model.bin")
            tiny("llama", rms_norm_eps=0.1).config.save_pretrained(tmp_path / "config")
    config, concrete = tiny("llama", rms_norm_eps=0.5).config, transformers.LlamaForCausalLM
    for kind, options in (
        (AUTO, {"variant": "one", "use_safetensors": True}),
        (AUTO, {"variant": "many"}),
        (AUTO, {"use_safetensors": False}),
        (AUTO, {"config": config, "attn_implementation": "eager"}),
        (concrete, {"config": tmp_path / "config", "attention_dropout": 0.1}),
        (AUTO, {"generation_config": transformers.GenerationConfig(max_new_tokens=3)}),
        (AUTO, {"low_cpu_mem_usage": True, "device_map": None, "quantization_config": None}),
        (AUTO, {"weights_only": True, "force_download": False, "use_kernels": False}),
        (AUTO, {"pad_token_id": 5}),
        (concrete, {"pad_token_id": 5}),
    ):
        compared(folder, kind, **options)
    assert config.dtype is None
    bert = publish(tiny("bert"), tmp_path / "bert")
    assert compared(bert, transformers.AutoModel, add_pooling_layer=False).pooler is None
    _, report = sw.from_pretrained(bert, transformers.AutoModel, output_loading_info=True)
    assert report["missing_keys"] == {"pooler.dense.weight", "pooler.dense.bias"}

    for options, message in (
        ({"device_map": "auto"}, "does not support device_map='auto'"),
        ({"device_map": 0}, "does not support device_map=0"),
        ({"weights_only": False}, "never runs a pickle"),
        ({"config": {"vocab_size": 3}}, "wrong type"),
        ({"config": config, "num_labels": 3}, "has no option 'num_labels'"),
    ):
        with pytest.raises(ValueError, match=message):
            sw.from_pretrained(folder, **options)
    for options in ({"variant": "ema"}, {"use_safetensors": False}):
        with pytest.raises(FileNotFoundError, match="Check variant and use_safetensors"):
            sw.from_pretrained(bert, **options)
    (bert / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="has an adapter beside its weights"):
        sw.from_pretrained(bert)


CUSTOM_GENERATE = """
def generate(model, input_ids, laps):
    return [model(input_ids).logits.shape for _ in range(laps)]
"""


@two_ranks
def test_custom_generate(tmp_path):
    folder = publish(tiny("llama"), tmp_path / "model")
    with first_rank_only() as is_first:
        if is_first:
            (folder / "custom_generate").mkdir()
            (folder / "custom_generate/generate.py").write_text(CUSTOM_GENERATE)
    tokens = torch.ones(1, 3, dtype=torch.long)
    assert sw.from_pretrained(folder).generate(tokens, max_new_tokens=1).shape == (1, 4)
    with pytest.MonkeyPatch.context() as patch:
        cache = str(tmp_path / f"code{rank()}")
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)
        model = sw.from_pretrained(folder, trust_remote_code=True)
        with pytest.raises(OSError, match="custom_generate"):
            absent = tmp_path / "absent"
            absent.mkdir(exist_ok=True)
            sw.from_pretrained(absent if rank() else folder, trust_remote_code=True)
    with torch.no_grad():
        assert model.generate(input_ids=tokens, laps=1 + rank()) == [(1, 3, 53)] * (1 + rank())


@two_ranks
def test_without_a_dtype_in_the_config(tmp_path):
    model = tiny("llama").bfloat16()
    model.model.norm.float()
    for name, size in (("one", "1GB"), ("many", "6KB")):
        folder = publish(model, tmp_path / name, max_shard_size=size)
        edit(folder / "config.json", lambda config: config.pop("dtype"))
        assert compared(folder).dtype == torch.bfloat16
    edit(folder / INDEX, lambda index: index["metadata"].update(dtype="float16"))
    assert compared(folder).dtype == torch.float16


@two_ranks
def test_tensors_that_the_model_does_not_need(tmp_path):
    folder = publish(tiny("llama"), tmp_path, max_shard_size="15KB")
    first, second = sorted(folder.glob("model-*"))
    wrong = {"model.gone": first.name, "model.embed_tokens.weight": second.name}
    edit(folder / INDEX, lambda index: index["weight_map"].update(wrong))
    fp4 = lambda *shape: torch.ones(shape, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)  # noqa: E731
    edit(first, lambda tensors: tensors.update({"unused": fp4(3, 2)}))
    compared(folder)
    edit(first, lambda tensors: tensors.update({"model.embed_tokens.weight": fp4(53, 8)}))
    with pytest.raises(OSError, match=r"embed_tokens\.weight the unsupported dtype 'F4'"):
        sw.from_pretrained(folder)


def save_distributed(model, folder):
    publish(model.config, folder)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        dcp.save({k: v.clone() for k, v in model.state_dict().items()}, storage_writer=writer)
    return folder


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.ranks(3, **ONE_TRANSPORT)
def test_distributed_safetensors(tmp_path, family):
    original = tiny(family)
    theirs = publish(original, tmp_path / "theirs")
    folder = save_distributed(sw.from_pretrained(theirs), tmp_path / "saved")
    files = sorted(each.name for each in folder.glob("shard-*"))
    assert len(files) == torch.distributed.get_world_size()
    model = sw.from_pretrained(tmp_path / "absent" if rank() == 1 else folder)
    assert_equal(state(model), state(original))
    sw.export(tmp_path / "out", model)
    assert_equal(contents(tmp_path / "out", ".safetensors"), contents(theirs, ".safetensors"))
    other = sw.shard(tiny(family, initializer_range=0.1))
    sw.load(folder, other)
    assert_equal(state(other), state(original))
    with pytest.raises(FileExistsError, match="would mix the weights"):
        sw.export(folder, model)

    with first_rank_only() as is_first:
        if is_first:
            assert main(["export", str(folder), str(tmp_path / "command")]) == 0
            found, expected = (
                load_file(e / "model.safetensors") for e in (tmp_path / "command", theirs)
            )
            assert_equal(found, {"lm_head.weight": original.lm_head.weight, **expected})
            for file in files:
                (shutil.copytree(folder, tmp_path / file) / file).unlink()
                assert main(["export", str(tmp_path / file), str(tmp_path / "cut")]) == 1
    for file in files:
        with pytest.raises(OSError, match="copy all the files of one save"):
            sw.from_pretrained(tmp_path / file, ignore_mismatched_sizes=True)

    # A consolidated copy may lie beside them, and another save may not.
    publish(original, folder)
    assert_equal(state(sw.from_pretrained(folder)), state(original))
    publish(tiny(family, initializer_range=0.1), folder)
    with pytest.raises(OSError, match="from different saves"):
        sw.from_pretrained(folder)


@two_ranks
def test_conversions_apply_without_compiling_a_pattern_for_each_tensor(tmp_path):
    folder = publish(tiny("mixtral"), tmp_path / "model")
    with mock.patch.object(re, "compile", wraps=re.compile) as compiled:
        model = sw.from_pretrained(folder)
    assert not [each for each in compiled.call_args_list if "q_proj.weight" in str(each)]
    assert_as_transformers(model, AUTO.from_pretrained(folder))
