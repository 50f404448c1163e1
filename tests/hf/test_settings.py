"""Configs as people write them."""

import functools
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import transformers
import yaml
from hypothesis import given
from hypothesis import strategies as st

from shardwise.hf import _arguments, _fit, _keys, _sources
from shardwise.hf._settings import settle

CLEAN = {
    "version": 2,
    "reshard_after_forward": False,
    "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "transformer_layer_cls_to_wrap": ["A", "B"],
    "offload_params": False,
    "activation_checkpointing": True,
    "state_dict_type": "SHARDED_STATE_DICT",
    "backward_prefetch": "BACKWARD_PRE",
}
SPELLINGS = {
    "version": [("version", "2"), ("version", 1)],
    "reshard_after_forward": [
        *(("reshard_after_forward", each) for each in ("false", "False", "no", "SHARD_GRAD_OP")),
        *(("sharding_strategy", each) for each in ("shard_grad_op", 2, "2", "SHARD_GRAD_OP ")),
    ],
    "auto_wrap_policy": [
        ("auto_wrap_policy", "transformer_based_wrap"),
        ("auto_wrap_policy", None),
    ],
    "transformer_layer_cls_to_wrap": [
        *(("transformer_layer_cls_to_wrap", each) for each in ("A, B", "B,A", "['A', 'B']")),
        ("transformer_cls_names_to_wrap", ["A,B"]),
    ],
    "offload_params": [("cpu_offload", "false"), ("offload_params", 0), ("offload_params", "")],
    "activation_checkpointing": [("activation_checkpointing", "TRUE")],
    "state_dict_type": [("state_dict_type", each) for each in ("sharded_state_dict", 3)],
    "backward_prefetch": [("backward_prefetch_policy", "backward_pre")],
}


@pytest.fixture(autouse=True)
def clean_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "FSDP" not in k})


def of_yaml(folder, config, flags=(), ranks=4, **blocks):
    (folder / "a.yaml").write_text(yaml.safe_dump({"fsdp_config": config, **blocks}))
    return settle(_sources.of_file_and_variables(folder / "a.yaml", flags), ranks)


def of_arguments(config=None, fsdp=True):
    arguments = transformers.TrainingArguments("out", fsdp=fsdp, fsdp_config=config, use_cpu=True)
    found, copied = (settle(_arguments.said_in(e), 4) for e in (arguments, replace(arguments)))
    assert found == copied
    return found


@st.composite
def spelled(draw):
    config = {"_description": "A comment"} if draw(st.booleans()) else {}
    for key in draw(st.permutations(list(CLEAN))):
        key, value = draw(st.sampled_from([(key, CLEAN[key]), *SPELLINGS[key]]))
        key = draw(st.sampled_from(["", "fsdp_"])) + key
        config[draw(st.sampled_from([key, key.upper(), key.replace("_", "-")]))] = value
    return config


@given(spelled(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_every_spelling_gives_the_same_settings(tmp_path_factory, config, encoding):
    folder = tmp_path_factory.getbasetemp()
    expected = of_yaml(folder, CLEAN)
    assert (expected.units, expected.reshard, expected.recompute) == (("A", "B"), False, True)
    assert (expected.offload, expected.exports) == (False, False)
    (folder / "a.json").write_bytes(json.dumps(config, indent=1).encode(encoding))
    assert of_yaml(folder, config) == of_arguments(str(folder / "a.json")) == expected


@pytest.mark.parametrize(
    ("fsdp", "sizes", "reshard", "offload"),
    [
        ("full_shard auto_wrap offload", (1, 4, 1), True, True),
        (["shard_grad_op", "auto_wrap"], (1, 4, 1), False, False),
        ("HYBRID_SHARD", (2, 2, 1), True, False),
        ("hybrid_shard_zero2,auto_wrap", (2, 2, 1), False, False),
        ("no_shard", (4, 1, 1), True, False),
        ("true", (1, 4, 1), True, False),
    ],
)
def test_the_older_form_of_the_argument(fsdp, sizes, reshard, offload):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    found = of_arguments({}, fsdp)
    assert (found.sizes, found.reshard, found.offload) == (sizes, reshard, offload)


def test_the_launchers_defaults_say_nothing_and_its_flags_win(tmp_path):
    os.environ.update(FSDP_SHARDING_STRATEGY="FULL_SHARD", FSDP_MIN_NUM_PARAMS="100000000")
    os.environ.update(FSDP_RESHARD_AFTER_FORWARD="false", FSDP_OFFLOAD_PARAMS="false")
    config = {"fsdp_reshard_after_forward": False, "cpu_offload": True}
    found = of_yaml(tmp_path, config, parallelism_config={"dp_replicate_size": 2, "tp_size": "2"})
    assert (found.reshard, found.offload, found.units, found.sizes) == (0, 1, "auto", (2, 1, 2))
    assert not of_yaml(tmp_path, config, ["fsdp_offload_params"]).offload
    of_arguments()
    assert "true" not in os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"]
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "true"
    of_arguments()
    assert os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] == "true"


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ({"fsdp_ofload_params": True}, "Did you mean fsdp_offload_params"),
        ({"activation_checkpoint": True}, "Did you mean activation_checkpointing"),
        ({"offload_params": "maybe"}, "offload_params: maybe .* true or false"),
        ({"sharding_strategy": "FULL_SHRAD"}, "sharding_strategy: .* Did you mean FULL_SHARD"),
        ({"min_num_params": "lots"}, "min_num_params: lots"),
        ({"version": 3}, "version: 3"),
        ({"transformer_layer_cls_to_wrap": [1]}, "cls_to_wrap"),
        ({"ignored_modules": "("}, "ignored_modules: .* regular expression"),
        ({"activation_cpu_offload": True, "activation_checkpointing": False}, "contradicts"),
        ({"xla": "true"}, "xla: true"),
        (
            {"cpu_offload": True, "offload_params": False},
            "cpu_offload.* contradicts offload_params",
        ),
        ({"reshard_after_forward": True, "sharding_strategy": 2}, "contradicts sharding_strategy"),
        ({"min_num_params": 9, "transformer_layer_cls_to_wrap": "A"}, "contradicts min_num_params"),
        ({"auto_wrap_policy": "NO_WRAP", "transformer_layer_cls_to_wrap": "A"}, "contradicts"),
    ],
)
def test_a_bad_setting_is_named(config, text, tmp_path):
    for read in (functools.partial(of_yaml, tmp_path), of_arguments):
        with pytest.raises(ValueError, match=text):
            read(dict(config))


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.json", '{"version": 2,}', "a.json cannot be read"),
        ("a.json", '{"cpu_offload": true, "cpu_offload": false}', "cpu_offload twice"),
        ("a.yaml", "cpu_offload: true\ncpu_offload: false", "cpu_offload twice"),
        ("a.json", "", "it is empty"),
        ("a.json", "[1]", "must have keys and values"),
        ("a.json", "[" * 100_000, "cannot be read"),
        ("a.json", " " * (2 << 20), "more than 1,048,576 bytes"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named(name, content, text, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=text):
        of_arguments(str(tmp_path / name))


def test_the_settings_for_long_sequences(tmp_path):
    os.environ.update(PARALLELISM_CONFIG_CP_SIZE="1", PARALLELISM_CONFIG_SP_SIZE="1")
    os.environ.update(FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD="false")  # The launcher's defaults.
    for key in ("activation_checkpointing_offload", "activation_cpu_offload"):
        config = {key: True, "fused_loss": "true"}
        for found in (of_yaml(tmp_path, config), of_arguments(dict(config))):
            assert (found.recompute, found.options) == ("offload", {"fused_loss": True})
    for key in ("cp_size", "parallelism_config_sp_size"):
        found = of_yaml(tmp_path, {}, parallelism_config={key: 2, "tp_size": 2})
        assert (found.sizes, found.context, found.copies) == ((1, 1, 2), 2, 4)
    with pytest.raises(ValueError, match=r"cp_size: 2 .* contradicts sp_size: 2"):
        of_yaml(tmp_path, {}, parallelism_config={"cp_size": 2, "sp_size": 2})
    with pytest.raises(ValueError, match=r"NO_SHARD .* contradicts cp_size: 4"):
        of_yaml(tmp_path, {"sharding_strategy": "NO_SHARD"}, parallelism_config={"cp_size": 4})


def test_a_setting_that_the_policy_does_not_use_gets_a_warning():
    with pytest.warns(UserWarning, match="min_num_params: 1e8 in fsdp_config has no effect"):
        found = of_arguments(
            {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "min_num_params": "1e8"}
        )
    assert found.units == "auto"


def test_the_stock_trainer_does_not_run_without_settings_that_only_we_read():
    arguments = transformers.TrainingArguments("out", fsdp="hybrid_shard", use_cpu=True)
    with pytest.raises(TypeError, match=r"need shardwise\.hf\.Trainer"):
        transformers.Trainer(args=arguments)


def test_the_docs_have_every_key():
    text = (Path(__file__).parents[2] / "docs/reference/hugging-face.md").read_text()
    keys = [*_keys.FSDP, *(each for each in _keys.PARALLELISM if each.endswith("size"))]
    assert [key for key in keys if f"`{key}`" not in text] == []


def test_a_version_that_does_not_fit_is_named(monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "_load_optimizer_and_scheduler", lambda self: None)
    with pytest.raises(ImportError, match=f"transformers {transformers.__version__} has no arg"):
        _fit.check()
    monkeypatch.delattr(transformers.Trainer, "_wrap_model")
    with pytest.raises(ImportError, match=r"has no Trainer\._wrap_model"):
        _fit.check()
