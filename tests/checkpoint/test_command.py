"""The `shardwise` command."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from shardwise._cli.main import main
from tests.checkpoint.test_released_formats import VERSION_1, expected_weights
from tests.harness.runs import assert_equal


def test_inspect(capsys):
    assert main(["inspect", str(VERSION_1)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "model.0.weight [3, 2] float32 24 B dim 0" in lines
    assert {"mesh shard=2 (2 ranks)", "checksums verified"} < set(lines)
    assert main(["inspect", "--json", str(VERSION_1)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["version"], report["mesh"]) == (True, 1, {"shard": 2})
    weight = {
        "name": "model.0.weight",
        "shape": [3, 2],
        "dtype": "float32",
        "bytes": 24,
        "cut": [0],
    }
    assert weight in report["tensors"]


def test_damage_fails_both_commands(tmp_path, capsys):
    copy = shutil.copytree(VERSION_1, tmp_path / "copy")
    (path,) = copy.glob("*-1.distcp")
    path.write_bytes(b"x" + path.read_bytes()[1:])
    for arguments in (["inspect", copy], ["export", copy, tmp_path / "out"]):
        assert main([*map(str, arguments), "--json"]) == 1
        output = capsys.readouterr()
        assert f"{path} has been altered: model.0.weight" in output.err
        assert json.loads(output.out)["ok"] is False
    assert not list((tmp_path / "out").iterdir())
    assert main(["inspect", str(tmp_path / "absent")]) == 1


def test_export(tmp_path, capsys):
    assert main(["export", str(VERSION_1), str(tmp_path), "--dtype", "bf16"]) == 0
    halved = {k: v.bfloat16() if k[0] == "0" else v for k, v in expected_weights(0).items()}
    assert_equal(load_file(tmp_path / "model.safetensors"), halved)


def test_names_from_a_file_cannot_steer_the_terminal(tmp_path, capsys):
    torch.save({"\x1b[2J\n": torch.ones(1)}, tmp_path / "weights.pt")
    assert main(["inspect", str(tmp_path)]) == 0
    assert "\\x1b[2J\\n  [1]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ([], 2),
        (["export", "a"], 2),
        (["export", "a", "b", "--dtype=int4"], 2),
        (["inspect", "-h"], 0),
    ],
)
def test_arguments(arguments, code):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code == code
