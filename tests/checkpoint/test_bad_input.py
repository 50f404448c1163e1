"""Each fault gets one error on every rank that names the cause, and nothing has changed."""

import json
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import shardwise as sw
from tests.harness.models import Net
from tests.harness.oracle import rank
from tests.harness.published import publish, tiny
from tests.harness.runs import ONE_TRANSPORT, assert_equal, first_rank_only, start, state, train


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def flip(path, where):
    data = bytearray(path.read_bytes())
    data[where] ^= 1
    path.write_bytes(data)


def shorten(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def one(folder, pattern):
    (found,) = folder.glob(pattern)
    return found


def refuses(folder, tmp_path, faults, call):
    for number, (damage, message) in enumerate(faults):
        copy = tmp_path / f"copy-{number}"
        with first_rank_only() as is_first:
            if is_first:
                damage(shutil.copytree(folder, copy))
        with pytest.raises(OSError, match=message) as caught:
            call(copy)
        assert str(copy) in str(caught.value)
        yield caught.value
    assert not list(tmp_path.rglob("ran"))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_damaged_checkpoint(tmp_path):
    saved = start()
    train(*saved)
    sw.save(tmp_path / "good", *saved)
    model, optimizer = start(1)
    train(model, optimizer)
    before = state(model, optimizer)
    faults = [
        (lambda at: one(at, "*-1.distcp").unlink(), r"-1\.distcp is missing, and it holds model\."),
        (
            lambda at: shorten(one(at, "*-1.distcp")),
            r"-1\.distcp is truncated: .*(model|optimizer)\.",
        ),
        (
            lambda at: flip(one(at, "*-1.distcp"), 3000),
            r"-1\.distcp has been altered: model\.table",
        ),
        (lambda at: flip(one(at, "*-0.distcp"), -1), r"-0\.distcp has been altered"),
        (lambda at: one(at, "*.json").unlink(), r"\.json is missing"),
        (lambda at: shorten(one(at, "*.json")), r"\.json is damaged or cut short"),
        (lambda at: replace(one(at, "*.json"), "float32", "float16"), r"\.json has been altered"),
        (
            lambda at: replace(one(at, "*.json"), '"version": 1', '"version": 2'),
            "Upgrade shardwise",
        ),
        (lambda at: (at / ".metadata").unlink(), r"\.metadata is missing"),
        (lambda at: shorten(at / ".metadata"), r"\.metadata has been altered"),
        (lambda at: flip(at / ".metadata", 8), r"\.metadata"),
        (lambda at: (at / ".metadata").write_bytes(pickle.dumps(Payload(at / "ran"))), "mkdir"),
    ]
    for error in refuses(
        tmp_path / "good", tmp_path, faults, lambda p: sw.load(p, model, optimizer)
    ):
        assert not isinstance(error, FileNotFoundError), error
    assert_equal(state(model, optimizer), before)
    for nothing in (tmp_path / "absent", tmp_path):
        with pytest.raises(FileNotFoundError, match="Check the path"):
            sw.load(nothing, model)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_checkpoint_of_something_else(tmp_path):
    def run(seed, depth=2, kind=torch.optim.AdamW, **parts):
        torch.manual_seed(seed)
        model = Net(depth)
        for name, part in parts.items():
            setattr(model, name, part)
        return sw.shard(model), kind(model.parameters(), lr=0.01 * (1 + seed))

    train(*(saved := run(0)))
    sw.save(tmp_path, *saved)
    for (model, optimizer), extra, message in (
        (run(1, head=nn.Linear(6, 4)), None, r"head.weight with shape \[5, 6\], .* \[4, 6\]"),
        (run(1, depth=3), None, "lacks blocks.2.norm.weight, .* and 1 more"),
        (run(1, depth=1), None, "has blocks.1.norm.weight"),
        (run(1, kind=torch.optim.SGD), None, "another kind of optimizer than torch.SGD"),
        (run(1, kind=lambda p, lr: torch.optim.AdamW([*p][1:])), None, "stem.weight in group 0"),
        (run(1), {"step": 0}, "has no step, only model, optimizer"),
    ):
        before = state(model, optimizer)
        with pytest.raises(ValueError, match=message):
            sw.load(tmp_path, model, optimizer, extra=extra)
        assert_equal(state(model, optimizer), before)

    model, optimizer = run(1, depth=3)
    expected = state(model)["model"] | state(saved[0])["model"]
    assert sw.load(tmp_path, model, optimizer, extra={"step": 0}, strict=False) == {"step": 0}
    assert_equal(state(model)["model"], expected)
    assert len(optimizer.state) == len(saved[1].state) and optimizer.param_groups[0]["lr"] == 0.01
    with pytest.raises(ValueError, match="No name matches"):
        sw.load(tmp_path, sw.shard(nn.Linear(2, 2)), strict=False)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_what_cannot_be_saved(tmp_path):
    model, optimizer = start()
    sw.save(tmp_path / "run", model)
    (tmp_path / "file").touch()
    before = sorted(tmp_path.rglob("*"))
    dist.barrier()
    endless = []
    endless.append(endless)
    only_here = {"own": start()[0].head.weight} if rank() else {"other": start()[0].head.bias}
    for path, options, kind, message in (
        ("file", {}, OSError, "is a file"),
        ("file/below", {}, OSError, "Cannot write .*below"),
        (f"rank-{rank()}" if rank() else "run", {}, OSError, "Pass the same path on all ranks"),
        ("run", {"extra": {"a": {"b": object() if rank() else 1}}}, ValueError, "extra.a.b is a"),
        ("run", {"extra": {"a": endless}}, ValueError, "contains itself"),
        ("run", {"extra": [1]}, ValueError, "extra must be a dict"),
        ("run", {"optimizer": [optimizer, optimizer]}, ValueError, "others by name in `extra`"),
        ("run", {"extra": only_here}, RuntimeError, "do not hold parts of the same tensors"),
    ):
        with pytest.raises(kind, match=message):
            sw.save(tmp_path / path, model, **options)
    with pytest.raises(OSError, match="is a file"):
        sw.export(tmp_path / "file", model)
    with pytest.raises(ValueError, match="dtype='int8' is not supported"):
        sw.export(tmp_path / "run", model, dtype="int8")
    with pytest.raises(ValueError, match=r"takes a path and then an nn\.Module"):
        sw.save(model, tmp_path)
    with pytest.raises(RuntimeError, match=r"rank 0 is at save\(\), while rank 1 is at export"):
        (sw.export if rank() else sw.save)(tmp_path / "run", model)
    with first_rank_only():
        assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_damaged_model_folder(tmp_path):
    folder = publish(tiny("llama"), tmp_path / "good", max_shard_size="15KB")
    index, first, up = (
        "model.safetensors.index.json",
        "model-00001-*",
        "layers.0.mlp.up_proj.weight",
    )

    def edit(at, change):
        tensors = load_file(one(at, first))
        change(tensors)
        save_file(tensors, one(at, first))

    def lose(at):
        edit(at, lambda tensors: tensors.pop(f"model.{up}"))

    def only_bin(at):
        (at / index).unlink()
        torch.save({"x": Payload(at / "ran")}, at / "pytorch_model.bin")

    faults = [
        (lambda at: one(at, first).unlink(), "00001-of-00002.safetensors is missing, and it holds"),
        (lambda at: [one(at, first).unlink(), (at / index).unlink()], "00001-of-00002.* missing"),
        (lambda at: shorten(one(at, first)), r"is truncated: .* model\..*weight ends at"),
        (lambda at: flip(one(at, first), 7), "the limit is 100,000,000"),
        (
            lambda at: one(at, first).write_text("version https://git-lfs.github.com"),
            "git lfs pull",
        ),
        (lose, f"lacks model.{up}, which {index} says"),
        (lambda at: [lose(at), (at / index).unlink()], f"lacks model.{up}, which LlamaForCausalLM"),
        (
            lambda at: edit(at, lambda tensors: tensors.update({f"model.{up}": torch.ones(3)})),
            rf"{up} with shape \[3\], and the model has \[24, 16\]",
        ),
        (lambda at: replace(at / index, '"model-00001', '"../good/model-00001'), "outside its"),
        (lambda at: replace(at / index, '"model-00001', f'"{folder}/model-00001'), "outside its"),
        (lambda at: (at / index).write_text(json.dumps({})), "weight_map"),
        (lambda at: (at / index).write_text("[" * 100_000), "not valid JSON"),
        (lambda at: shorten(at / "config.json"), "config.json is not valid JSON"),
        (lambda at: replace(at / "config.json", '"llama"', '"lama"'), "cannot use .*config.json"),
        (lambda at: (at / "config.json").unlink(), "config.json is missing"),
        (lambda at: [one(at, first).unlink(), os.mkfifo(at / "model.safetensors")], "ordinary"),
        (only_bin, "names posix.mkdir, which is not allowed"),
    ]
    assert len(list(refuses(folder, tmp_path, faults, sw.from_pretrained))) == len(faults)

    other = publish(tiny("llama", initializer_range=0.1), tmp_path / "other", max_shard_size="15KB")
    with pytest.raises(OSError, match="differs from the first rank's"):
        sw.from_pretrained(other if rank() else folder)
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        sw.from_pretrained(tmp_path / "absent")
    for options, message in (
        ({"precison": "bf16"}, "has no option 'precison'"),
        ({"precision": "bf17"}, "Unknown precision"),
        ({"model_class": "LlamaModel"}, "is not a class of transformers"),
        ({"ignore": ["head"]}, "Its top modules are model, lm_head"),
        ({"init": print}, "has 0 such modules"),
    ):
        with pytest.raises(ValueError, match=message):
            sw.from_pretrained(folder, **options)
