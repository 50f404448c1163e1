"""`from_pretrained` gives what transformers gives, and `export` writes what it writes."""

import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import shardwise as sw
from shardwise._cli.main import main
from shardwise._files import boxes, weight_files
from shardwise._files.folder import Folder
from tests.harness.oracle import assert_same, average_gradients, full, rank, ranks
from tests.harness.published import FAMILIES, assert_as_transformers, batch, contents, publish, tiny
from tests.harness.runs import ONE_TRANSPORT, assert_equal, first_rank_only, start, state


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_loaded_trained_and_exported(tmp_path, family):
    kind = type(original := tiny(family))
    folder = publish(original, tmp_path / "in")
    model = sw.from_pretrained(folder)
    replicas = [kind.from_pretrained(folder) for _ in range(ranks())]
    assert model.name_or_path == model.config.name_or_path == str(folder)
    assert_as_transformers(model, replicas[0])

    for index, each in (*enumerate(replicas), (rank(), model)):
        torch.manual_seed(index)
        each.train()(**batch(family)).loss.backward()
    average_gradients(replicas)
    for each in (model, replicas[0]):
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert_same(dict(model.state_dict()), dict(replicas[0].state_dict()))

    sw.export(tmp_path / "out", model)
    trained = replicas[0].eval()
    trained.load_state_dict(state(model)["model"])
    assert_equal(contents(tmp_path / "out"), contents(publish(trained, tmp_path / "theirs")))
    inputs = batch(family)
    assert_equal(kind.from_pretrained(tmp_path / "out")(**inputs).logits, trained(**inputs).logits)

    sw.save(tmp_path / "checkpoint", model)
    with first_rank_only() as is_first:
        if is_first:
            assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "command")]) == 0
            assert_equal(contents(tmp_path / "command"), contents(tmp_path / "theirs"))

    sw.load(folder, model)
    assert_equal(state(model), state(original))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_each_rank_reads_only_its_part_of_stacked_experts(tmp_path):
    folder = publish(tiny("mixtral", intermediate_size=2048, num_local_experts=4), tmp_path)
    counts, read = [], Folder.read_into
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Folder, "read_into", lambda *a: counts.append(a[3].nbytes) or read(*a))
        sw.from_pretrained(folder)
    assert 0.5 < sum(counts) / (folder / "model.safetensors").stat().st_size < 0.53


def without_index(model, folder):
    model.save_pretrained(folder, max_shard_size="6KB")
    (folder / "model.safetensors.index.json").unlink()


def pickled(model, folder, **options):
    model.save_pretrained(folder)
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin", **options)


def pickled_in_parts(model, folder):
    pickled(model, folder)
    (folder / "pytorch_model.bin").unlink()
    names = {name: f"part-{i % 2}.bin" for i, name in enumerate(model.state_dict())}
    for file in set(names.values()):
        torch.save({k: v for k, v in model.state_dict().items() if names[k] == file}, folder / file)
    index = json.dumps({"weight_map": names}, indent=2).replace("\n", "\r\n")
    (folder / "pytorch_model.bin.index.json").write_text(index, encoding="utf-8-sig")


LAYOUTS = {
    "many": lambda model, folder: model.save_pretrained(folder, max_shard_size="6KB"),
    "no index": without_index,
    "bin": pickled,
    "old bin": lambda model, folder: pickled(model, folder, _use_new_zipfile_serialization=False),
    "bins": pickled_in_parts,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.ranks(3, **ONE_TRANSPORT)
def test_any_files_even_if_a_rank_lacks_them(tmp_path, layout):
    expected = tiny("llama")
    with first_rank_only() as is_first:
        if is_first:
            LAYOUTS[layout](expected, tmp_path / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "PIECE_BYTES", 500)
        model = sw.from_pretrained(tmp_path / ("absent" if rank() == 1 else "model"))
    assert_equal(state(model), state(expected))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_other_classes_and_new_heads(tmp_path):
    import transformers

    torch.set_default_device(None)  # New heads are drawn on the host, as transformers draws them.
    bert, llama = (
        publish(tiny("bert"), tmp_path / "b"),
        publish(tiny("llama").model, tmp_path / "l"),
    )
    for folder, kind, options in (
        (bert, transformers.AutoModelForSequenceClassification, {"num_labels": 5}),
        (bert, transformers.BertModel, {"attn_implementation": "eager"}),
        (llama, transformers.AutoModelForCausalLM, {"tie_word_embeddings": False}),
        (llama, transformers.LlamaModel, {"vocab_size": 60, "ignore_mismatched_sizes": True}),
    ):
        torch.manual_seed(rank())
        model = sw.from_pretrained(folder, kind, **options)
        torch.manual_seed(0)
        assert_as_transformers(model, kind.from_pretrained(folder, **options))

    kind, ones = transformers.BertForTokenClassification, lambda each: each.weight.fill_(1)
    model = sw.from_pretrained(bert, kind, init=ones, ignore=["bert.embeddings"])
    assert_equal(model.classifier.weight, torch.ones(2, 16))
    table = model.bert.embeddings.word_embeddings.weight
    assert not isinstance(table, DTensor)
    assert_equal(table, tiny("bert").bert.embeddings.word_embeddings.weight)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_tie_that_the_file_contradicts(tmp_path):
    model = tiny("llama", tie_word_embeddings=False)
    model.config.tie_word_embeddings = True
    publish(model, tmp_path)
    assert_as_transformers(sw.from_pretrained(tmp_path), type(model).from_pretrained(tmp_path))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_dtypes(tmp_path):
    t5 = tiny("t5")
    publish(t5, tmp_path / "t5")
    model = sw.from_pretrained(tmp_path / "t5", dtype=torch.float16)
    assert_as_transformers(
        model, half := type(t5).from_pretrained(tmp_path / "t5", dtype="float16")
    )
    assert {each.dtype for each in model.parameters()} == {torch.float16, torch.float32}
    sw.export(tmp_path / "half", sw.from_pretrained(tmp_path / "t5"), dtype=torch.float16)
    assert_equal(contents(tmp_path / "half"), contents(publish(half, tmp_path / "theirs")))

    folder = publish(tiny("llama").bfloat16(), tmp_path / "llama")
    assert sw.from_pretrained(folder).dtype == torch.bfloat16
    model = sw.from_pretrained(folder, precision="bf16")
    with torch.no_grad():
        assert model(**batch("llama")).logits.dtype == torch.bfloat16
    assert {each.dtype for each in model.parameters()} == {model.config.dtype} == {torch.bfloat16}
    model.model.embed_tokens.requires_grad_(False)
    model(**batch("llama")).logits.float().square().mean().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    dtypes = {(each.requires_grad, each.dtype) for each in model.parameters()}
    assert dtypes == {(False, torch.bfloat16), (True, torch.float32)}
    sw.export(tmp_path / "mixed", model)
    again = sw.from_pretrained(tmp_path / "mixed", precision="bf16")
    assert_same(again.state_dict(), full(model.state_dict()), rtol=0, atol=0)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_an_adapter_is_exported_whole(tmp_path):
    import peft

    folder = publish(tiny("llama"), tmp_path / "base")

    def adapted(base, seed):
        torch.manual_seed(seed)
        targets = {"target_modules": ["q_proj"], "modules_to_save": ["norm"]}
        return peft.get_peft_model(base, peft.LoraConfig(r=3, init_lora_weights=False, **targets))

    model = adapted(sw.from_pretrained(folder), 0)
    sw.export(tmp_path / "ours", model)
    plain = adapted(type(tiny("llama")).from_pretrained(folder), 1)
    plain.load_state_dict(state(model)["model"])
    assert_equal(contents(tmp_path / "ours"), contents(publish(plain, tmp_path / "theirs")))
    other = adapted(sw.from_pretrained(folder), 2)
    sw.load(tmp_path / "ours", other)
    assert_equal(state(other), state(model))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_export_replaces_its_own_files_and_no_others(tmp_path):
    model = sw.shard(tiny("mixtral"))
    with first_rank_only() as is_first:
        if is_first:
            for name in ("tokenizer.json", "model-notes.safetensors", "pytorch_model.bin"):
                (tmp_path / name).write_text("mine")
    mine = {path.name for path in tmp_path.iterdir()}
    dist.barrier()
    for limit, count in ((10**9, 1), (10_000, 5), (30_000, 2), (10**9, 1)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(weight_files, "MAX_FILE_BYTES", limit)
            patch.setattr(boxes, "PIECE_BYTES", 2000)
            sw.export(tmp_path, model)
        names = {path.name for path in tmp_path.iterdir()}
        assert mine < names and len(names - mine) == 2 + count + (count > 1), names
        assert_equal(state(type(model).from_pretrained(tmp_path)), state(model))
    if rank() == 0:
        model.save_pretrained(tmp_path / "direct")
        assert_equal(state(type(model).from_pretrained(tmp_path / "direct")), state(model))
    dist.barrier()


@pytest.mark.ranks(3, **ONE_TRANSPORT)
def test_any_module_is_exported(tmp_path):
    from safetensors.torch import load_file

    model, _ = start()
    expected = state(model)["model"]
    sw.export(tmp_path, model)
    assert_equal(load_file(tmp_path / "model.safetensors"), expected)
    sw.export(tmp_path / "one.safetensors", model, dtype=torch.bfloat16)
    halved = {
        k: v.bfloat16() if v.is_floating_point() and "running" not in k else v
        for k, v in expected.items()
    }
    assert_equal(load_file(tmp_path / "one.safetensors"), halved)
