"""Uses that could end with other weights or other state than the user thinks."""

import json
import shutil

import pytest
import torch
import transformers

import shardwise as sw
from shardwise._cli.main import main
from tests.harness import published
from tests.harness.models import Net
from tests.harness.oracle import built, rank
from tests.harness.runs import ONE_TRANSPORT, assert_equal, first_rank_only, start, train

two_ranks = pytest.mark.ranks(2, **ONE_TRANSPORT)


@two_ranks
def test_not_inside_gathered(tmp_path):
    model, optimizer = start()
    sw.save(tmp_path, model, optimizer)
    for function in (sw.save, sw.load):
        with sw.gathered(model), pytest.raises(RuntimeError, match="after leaving"):
            function(tmp_path, model, optimizer)


def with_adapters(*names, **settings):
    import peft

    config = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False, **settings}
    model = published.tiny("llama")
    torch.seed()
    model = peft.get_peft_model(model, peft.LoraConfig(**config))
    for name in names:
        model.add_adapter(name, peft.LoraConfig(**config))
        model.set_adapter(name)
    return model


def test_each_adapter_gets_its_own_weights_and_no_full_model_beside_it(tmp_path):
    saved, loaded = with_adapters("second"), with_adapters("second")
    sw.export(tmp_path / "out", saved)
    with pytest.raises(OSError, match="the model also has second"):
        sw.load(tmp_path / "out", loaded)
    for path in ("out/adapter_model.safetensors", "out/second"):
        sw.load(tmp_path / path, loaded)
    assert_equal(loaded.state_dict(), saved.state_dict())
    with pytest.raises(FileExistsError, match="adapter_config"):
        sw.export(tmp_path / "out", published.tiny("llama"))


@pytest.mark.ranks(2, exact=True, **ONE_TRANSPORT)
def test_a_copy_in_which_one_tensor_is_stale(tmp_path):
    model = published.tiny("llama", num_hidden_layers=4, hidden_size=64)
    published.publish(model, tmp_path / "0")
    model.model.layers[2].mlp.up_proj.weight.data.add_(1)
    published.publish(model, tmp_path / "1")
    with pytest.raises(OSError, match="differs from the first rank's"):
        sw.from_pretrained(tmp_path / str(rank()))


def test_untied_weights_do_not_fit_a_tied_model(tmp_path):
    sw.save(tmp_path, published.tiny("llama", tie_word_embeddings=False))
    with pytest.raises(OSError, match=r"lm_head\.weight is tied"):
        sw.load(tmp_path, published.tiny("llama"))


def test_objects_inside_containers(tmp_path):
    model, optimizer = start(shard=lambda model: model)
    saved, loaded = (torch.optim.lr_scheduler.StepLR(optimizer, size) for size in (3, 5))
    sw.save(tmp_path, model, extra={"all": [saved], "state": {"step": 3}})
    sw.load(tmp_path, model, extra={"all": (loaded,)})
    assert loaded.step_size == 3
    state = {"step": 0, "scheduler": loaded}
    with pytest.raises(OSError, match=r"lacks state\.scheduler"):
        sw.load(tmp_path, model, extra={"state": state})
    sw.load(tmp_path, model, extra={"state": state}, strict=False)
    assert state == {"step": 3, "scheduler": loaded}


@pytest.mark.parametrize("saved_after", [2, 4])
def test_a_loader_with_a_generator_of_its_own(tmp_path, saved_after):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader():
        generator = torch.Generator().manual_seed(1)
        return StatefulDataLoader(range(8), batch_size=2, shuffle=True, generator=generator)

    model, unbroken, resumed, seen = Net(), loader(), loader(), []
    for batch in (each for _ in range(3) for each in unbroken):
        seen.append(batch.tolist())
        if len(seen) == saved_after:
            sw.save(tmp_path, model, extra={"loader": unbroken})
    sw.load(tmp_path, model, extra={"loader": resumed})
    assert [each.tolist() for _ in range(3) for each in resumed] == seen[saved_after:]


def test_remains_of_a_checkpoint_are_not_taken_for_none(tmp_path):
    sw.save(tmp_path, Net())
    for path in (tmp_path / ".metadata", *tmp_path.glob("*.json")):
        path.unlink()
    with pytest.raises(OSError, match="metadata is missing") as caught:
        sw.load(tmp_path, Net())
    assert not isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.Adamax])
def test_a_related_optimizer_is_another_kind(tmp_path, kind):
    model, optimizer = start(
        shard=lambda m: m, optimizer=lambda m: torch.optim.AdamW(m.parameters())
    )
    train(model, optimizer, 1)
    sw.save(tmp_path, model, optimizer)
    with pytest.raises(OSError, match="another kind"):
        sw.load(tmp_path, model, kind(model.parameters()))


@two_ranks
def test_published_folders_with_older_or_looser_settings(tmp_path):
    import transformers
    from safetensors.torch import load_file, save_file

    folder = published.publish(published.tiny("llama"), tmp_path / "model")
    with first_rank_only() as is_first:
        if is_first:
            (folder / "generation_config.json").write_text('{"temperature": 0.6}')
            config = json.loads((folder / "config.json").read_text())
            config["torch_dtype"] = config.pop("dtype")
            (folder / "config.json").write_text(json.dumps(config))
            assert main(["export", str(folder), str(tmp_path / "half"), "--dtype=bf16"]) == 0
            tensors = load_file(shutil.copytree(folder, tmp_path / "cut") / "model.safetensors")
            del tensors["model.embed_tokens.weight"]
            save_file(tensors, tmp_path / "cut" / "model.safetensors")
    assert sw.from_pretrained(tmp_path / "half", subfolder=None).dtype == torch.bfloat16
    sw.export(tmp_path / "out", sw.from_pretrained(folder, torch_dtype="auto"))
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["temperature"] == 0.6
    with pytest.raises(OSError, match=r"lacks model\.embed_tokens"):
        sw.from_pretrained(tmp_path / "cut", transformers.AutoModelForSequenceClassification)


def test_the_command_exports_a_subclass_whose_weights_are_converted(tmp_path):
    plain = published.tiny("mixtral")
    sw.save(tmp_path / "run", type("Reward", (type(plain),), {})(plain.config))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert any(
        ".experts.2." in name for name in published.contents(tmp_path / "out")["model.safetensors"]
    )


@two_ranks
@pytest.mark.parametrize("case", ["another model", "swapped", "deleted", "in extra"])
def test_ranks_that_bring_different_weights_leave_the_files_alone(tmp_path, case):
    model, other = sw.shard(built(Net)), sw.shard(built(Net))
    sw.save(tmp_path, model)
    if case == "in extra":
        with pytest.raises(RuntimeError, match="best has different sharded weights"):
            sw.save(tmp_path, model, extra={"best": other if rank() else model})
    else:
        if case == "swapped" and rank():
            model.blocks[1], model.blocks[2] = model.blocks[2], model.blocks[1]
        if case == "deleted":
            del model.blocks[rank()]
        for function in (sw.save, sw.export, sw.load):
            with pytest.raises(RuntimeError, match="the model has different sharded weights"):
                function(tmp_path, other if case == "another model" and rank() else model)
    sw.load(tmp_path, plain := Net())
    assert_equal(plain.state_dict(), built(Net).state_dict())


@pytest.mark.parametrize("setting", [{"lora_alpha": 64}, {"use_rslora": True}], ids=str)
def test_an_adapter_with_another_scale(tmp_path, setting):
    sw.export(tmp_path, saved := with_adapters(**setting))
    with pytest.raises(OSError, match="Add the adapter as it was when saved"):
        sw.load(tmp_path, loaded := with_adapters())
    sw.load(tmp_path, loaded, strict=False)
    assert_equal(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize("is_native", [False, True])
def test_an_adapter_with_resized_embeddings(tmp_path, is_native):
    import peft

    def build():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
        if is_native:
            model.add_adapter(config)
        return model if is_native else peft.get_peft_model(model, config)

    published.tiny("llama").save_pretrained(tmp_path / "base")
    sw.export(tmp_path / "out", saved := build())
    sw.load(tmp_path / "out", loaded := build())
    assert_equal(loaded.state_dict(), saved.state_dict())


def test_an_exported_prompt(tmp_path):
    import peft

    def build(kind):
        config = kind(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return peft.get_peft_model(published.tiny("llama"), config)

    saved, loaded = build(peft.PromptTuningConfig), build(peft.PromptTuningConfig)
    torch.nn.init.ones_(saved.prompt_encoder.default.embedding.weight)
    sw.export(tmp_path, saved)
    sw.load(tmp_path, loaded)
    assert_equal(loaded.state_dict(), saved.state_dict())
    with pytest.raises(OSError, match="a prompt encoder's output"):
        sw.load(tmp_path, build(peft.PromptEncoderConfig))


def test_the_folder_of_a_checkpointer_is_not_taken_for_an_empty_one(tmp_path):
    sw.save(tmp_path / "best", Net())
    with pytest.raises(FileNotFoundError, match="only the folders best"):
        sw.load(tmp_path, Net())
    sw.save(tmp_path / "step-00000004", Net())
    with pytest.raises(OSError, match="up to step-00000004") as caught:
        sw.load(tmp_path, Net())
    assert not isinstance(caught.value, FileNotFoundError)
