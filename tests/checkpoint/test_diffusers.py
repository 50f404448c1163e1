"""`from_pretrained` gives what diffusers gives, and diffusers opens what `export` writes."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwise as sw
from shardwise import fsdp
from shardwise._cli.main import main
from shardwise._files import weight_files
from shardwise._files.folder import Folder
from tests.checkpoint.tiny_diffusers import (
    assert_as_diffusers,
    layout_of,
    library,
    load_train_and_export,
    output,
    tiny,
)
from tests.harness.oracle import assert_same, rank
from tests.harness.published import contents, publish
from tests.harness.published import tiny as tiny_transformers
from tests.harness.runs import ONE_TRANSPORT, assert_equal, first_rank_only, state

pytestmark = [pytest.mark.cpu("Diffusers' own models are the reference, on the host")]
two_ranks = pytest.mark.ranks(2, **ONE_TRANSPORT)

DIT, WAN, UNET = "DiTTransformer2DModel", "WanTransformer3DModel", "UNet2DConditionModel"
WEIGHTS = "diffusion_pytorch_model.safetensors"
SMALL = {
    DIT: {"num_layers": 1},
    WAN: {"num_layers": 1, "attention_head_dim": 12},
    UNET: {
        "block_out_channels": (32,),
        "down_block_types": ("CrossAttnDownBlock2D",),
        "up_block_types": ("UpBlock2D",),
        "mid_block_type": None,
        "layers_per_block": 1,
    },
}


def small(name):
    return tiny(name, **SMALL[name])


def edit(file, change):
    with first_rank_only() as is_first:
        if is_first:
            save_file(change(load_file(file)), file)


@pytest.mark.parametrize("name", [DIT, WAN, UNET])
@two_ranks
def test_loaded_trained_and_exported(tmp_path, name):
    assert load_train_and_export(small(name), tmp_path)


@two_ranks
def test_the_models_of_a_pipeline(tmp_path):
    diffusers = library()
    original = small(DIT)
    publish(original, tmp_path / "transformer")
    publish(tiny_transformers("t5"), tmp_path / "text_encoder")
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(OSError, match=r"as subfolder \(text_encoder, transformer\)"):
        sw.from_pretrained(tmp_path)
    expected = type(original).from_pretrained(tmp_path, subfolder="transformer")
    counts, read = [], Folder.read_into
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Folder, "read_into", lambda *a: counts.append(a[3].nbytes) or read(*a))
        assert_as_diffusers(sw.from_pretrained(tmp_path, subfolder="transformer"), expected)
    assert 0.49 < sum(counts) / (tmp_path / "transformer" / WEIGHTS).stat().st_size < 0.53
    # The older class picks the newer one from the config.
    for kind in (diffusers.AutoModel, diffusers.Transformer2DModel):
        model = sw.from_pretrained(tmp_path, kind, subfolder="transformer")
        assert_as_diffusers(model, expected)
    encoder = sw.from_pretrained(tmp_path, diffusers.AutoModel, subfolder="text_encoder")
    assert_equal(state(encoder), state(tiny_transformers("t5")))


@two_ranks
def test_variants_and_formats_even_if_a_rank_lacks_the_files(tmp_path):
    model, folder, saved = small(DIT), tmp_path / "model", {}
    for variant, safe, size in (
        *(("ema", True, "500KB"), ("old", True, "500KB"), ("fp16", True, "1GB")),
        *((None, False, "500KB"), ("fp16", False, "1GB"), (None, True, "500KB")),
    ):
        model.proj_out_2.bias.data += 1
        publish(model, folder, variant=variant, safe_serialization=safe, max_shard_size=size)
        saved[variant, safe] = state(model)
        if variant == "ema":
            with pytest.raises(OSError, match="Its variants are: ema"):
                sw.from_pretrained(folder)
    with first_rank_only() as is_first:
        if is_first:
            (folder / f"{WEIGHTS}.index.old.json").rename(folder / f"{WEIGHTS}.old.index.json")
    path = tmp_path / "absent" if rank() else folder
    for (variant, safe), expected in saved.items():
        options = {"variant": variant, "use_safetensors": None if safe else False}
        assert_equal(state(loaded := sw.from_pretrained(path, **options)), expected)
    loaded.proj_out_2.bias.data += 1
    sw.load(folder, loaded)
    assert_equal(state(loaded), saved[None, True])


@two_ranks
def test_old_names_of_attention_and_shared_modules(tmp_path):
    diffusers = library()
    original = diffusers.AutoencoderKL(block_out_channels=(32,))
    publish(original, tmp_path / "vae")
    edit(tmp_path / "vae" / WEIGHTS, lambda t: {k.replace("to_q", "query"): t[k] for k in t})
    model = sw.from_pretrained(tmp_path / "vae")
    assert_as_diffusers(model, type(original).from_pretrained(tmp_path / "vae"))
    sw.load(tmp_path / "vae", model)

    class Shared(diffusers.ModelMixin, diffusers.ConfigMixin):
        @diffusers.configuration_utils.register_to_config
        def __init__(self, width=4):
            super().__init__()
            self.first = self.second = torch.nn.Linear(width, width)

    sw.export(tmp_path / "shared", model := sw.shard(Shared()))
    with pytest.raises(ValueError, match="pass the class as model_class"):
        sw.from_pretrained(tmp_path / "shared")
    assert_equal(state(sw.from_pretrained(tmp_path / "shared", Shared)), state(model))


OWN_CODE = """
import diffusers, torch

class Own(diffusers.ModelMixin, diffusers.ConfigMixin):
    @diffusers.configuration_utils.register_to_config
    def __init__(self, width=4):
        super().__init__()
        self.layer = torch.nn.Linear(width, width, bias=False)
"""


@two_ranks
def test_a_model_with_its_own_code(tmp_path):
    library()
    from diffusers.utils import dynamic_modules_utils

    with first_rank_only() as is_first:
        if is_first:
            config = {"_class_name": "Own", "auto_map": {"AutoModel": "own.Own"}, "width": 3}
            (tmp_path / "config.json").write_text(json.dumps(config))
            (tmp_path / "own.py").write_text(OWN_CODE)
            save_file({"layer.weight": torch.eye(3)}, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        sw.from_pretrained(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamic_modules_utils, "HF_MODULES_CACHE", str(tmp_path / f"code{rank()}"))
        assert_equal(
            sw.from_pretrained(tmp_path, trust_remote_code=True).layer.weight, torch.eye(3)
        )


@two_ranks
def test_what_diffusers_keeps_in_fp32(tmp_path):
    original = small(WAN)
    layout, folder = layout_of(original), publish(original, tmp_path / "in")
    half = type(original).from_pretrained(folder, torch_dtype=torch.bfloat16)
    assert {each.dtype for each in half.parameters()} == {torch.bfloat16, torch.float32}
    model = sw.from_pretrained(folder)
    sw.export(tmp_path / "half", model, dtype=torch.bfloat16)
    expected = contents(publish(half, tmp_path / "theirs"))
    assert_equal(contents(tmp_path / "half"), expected)
    sw.save(tmp_path / "run", model)
    with first_rank_only() as is_first:
        for name in ("run", "in") if is_first else ():
            out = tmp_path / f"{name}-command"
            assert main(["export", str(tmp_path / name), str(out), "--dtype=bf16"]) == 0
            assert_equal(contents(out)[WEIGHTS], expected[WEIGHTS])
            assert type(original).from_pretrained(out).config.ffn_dim == original.config.ffn_dim

    mixed, seen = sw.from_pretrained(tmp_path / "half", precision="bf16"), {}
    assert_equal(dict(mixed.named_parameters()), dict(half.named_parameters()))
    for name in ("time_embedder", "text_embedder"):
        layer = getattr(mixed.condition_embedder, name).linear_1
        layer.register_forward_hook(lambda _, x, y, name=name: seen.update({name: y.dtype}))
    result = output(mixed, layout)
    result.float().square().mean().backward()
    assert seen == {"time_embedder": torch.float32, "text_embedder": torch.bfloat16}
    assert_same(result.float(), output(original.eval(), layout), rtol=0.05, atol=0.1)


@two_ranks
def test_new_and_missing_weights(tmp_path):
    original = small(UNET)
    folder = publish(original, tmp_path / "in")
    with pytest.raises(OSError, match=r"conv_in.weight with shape .* ignore_mismatched_sizes"):
        sw.from_pretrained(folder, in_channels=9)
    wider = {"in_channels": 9, "ignore_mismatched_sizes": True, "low_cpu_mem_usage": False}
    found = state(sw.from_pretrained(folder, **wider))["model"]
    new = found.pop("conv_in.weight")
    assert new.shape[1] == 9 and new.std().item() == pytest.approx(1 / 9 / 3**0.5, rel=0.1)
    assert_equal(found, {k: v for k, v in original.state_dict().items() if k in found})

    with pytest.raises(OSError, match=r"lacks class_embedding.weight, .* pass init="):
        sw.from_pretrained(folder, num_class_embeds=3)
    model = sw.from_pretrained(folder, num_class_embeds=3, init=lambda each: each.weight.zero_())
    assert_equal(model.class_embedding.weight, torch.zeros(3, 128))

    for options, message in (
        ({"in_chanels": 9}, "has no option 'in_chanels'"),
        ({"attn_implementation": "eager"}, "has no option 'attn_implementation'"),
        ({"init": print}, "has 0 new parameters"),
    ):
        with pytest.raises(ValueError, match=message):
            sw.from_pretrained(folder, **options)
    with pytest.raises(OSError, match="cannot build a UNet2DConditionModel"):
        sw.from_pretrained(folder, dtype="bf16", block_out_channels=(32, 32))
    assert torch.get_default_dtype() == torch.float32
    edit(folder / WEIGHTS, lambda t: {k: v for k, v in t.items() if k != "conv_in.bias"})
    with pytest.raises(OSError, match=r"lacks conv_in.bias, which UNet2DConditionModel needs"):
        sw.from_pretrained(folder, init=print)


@two_ranks
def test_an_export_replaces_the_earlier_one(tmp_path):
    model = fsdp.fully_shard(small(DIT))
    for limit in (500_000, 10**9):
        model.proj_out_2.bias.data += 1
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(weight_files, "MAX_FILE_BYTES", limit)
            sw.export(tmp_path, model)
        assert (tmp_path / f"{WEIGHTS}.index.json").exists() != (tmp_path / WEIGHTS).exists()
        again = sw.from_pretrained(tmp_path)
        assert_equal(state(type(again).from_pretrained(tmp_path)), state(model))
    sw.save(tmp_path, again)
    again.proj_out_2.bias.data += 1
    sw.export(tmp_path, again)
    with pytest.raises(OSError, match="both a checkpoint and an export"):
        sw.load(tmp_path, again)


def adapted(model, seed, adapter="default", **settings):
    from peft import LoraConfig

    torch.manual_seed(seed)
    settings = {"r": 3, "lora_alpha": 12, "target_modules": ["to_q", "to_v"], **settings}
    model.add_adapter(LoraConfig(init_lora_weights=False, **settings), adapter)
    return model


@pytest.mark.parametrize(
    ("name", "prefix", "settings"),
    [
        (WAN, "transformer", {"rank_pattern": {"to_v": 5}, "alpha_pattern": {"to_v": 2}}),
        (WAN, "transformer", {"use_rslora": True, "modules_to_save": ["proj_out"]}),
        (UNET, "unet", {"use_dora": True, "target_modules": ["to_k", "conv1"]}),
    ],
)
@two_ranks
def test_lora_is_read_by_diffusers(tmp_path, name, prefix, settings):
    original = small(name)
    layout, folder = layout_of(original), publish(original, tmp_path / "base")
    model = adapted(sw.from_pretrained(folder), 0, **settings)
    output(model, layout, rank()).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    sw.export(tmp_path / "lora", model)
    assert list(contents(tmp_path / "lora")) == ["pytorch_lora_weights.safetensors"]

    plain = type(original).from_pretrained(folder)
    before = output(plain, layout)
    plain.load_lora_adapter(tmp_path / "lora", prefix=prefix, use_safetensors=True)
    assert_same(output(model, layout), output(plain, layout))
    assert not torch.allclose(output(plain, layout), before, atol=1e-3)

    other = adapted(sw.from_pretrained(folder), 1, **settings)
    sw.load(tmp_path / "lora", other)
    assert_equal(state(other), state(model))


@two_ranks
def test_a_peft_wrapper_and_a_fused_adapter(tmp_path):
    original = small(WAN)
    import peft

    config = peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False)
    model = peft.get_peft_model(sw.shard(small(WAN)), config)
    sw.export(tmp_path / "adapter", model)
    plain = peft.PeftModel.from_pretrained(original, tmp_path / "adapter")
    assert_equal(state(plain), state(model))

    model = adapted(sw.shard(small(WAN)), 0)
    model.fuse_lora()
    model.unload_lora()
    sw.export(tmp_path / "fused", model)
    plain = adapted(small(WAN), 0)
    plain.fuse_lora()
    plain.unload_lora()
    assert_same(state(type(plain).from_pretrained(tmp_path / "fused")), state(plain))


@two_ranks
def test_several_adapters_and_what_a_lora_file_cannot_hold(tmp_path):
    def two(seed, **settings):
        return adapted(adapted(sw.shard(small(WAN)), seed, **settings), seed, "style", r=2)

    model, other = two(0), two(1)
    sw.export(tmp_path / "both", model)
    with pytest.raises(OSError, match="the model also has style"):
        sw.load(tmp_path / "both", other)
    for path in ("pytorch_lora_weights.safetensors", "style"):
        sw.load(tmp_path / "both" / path, other)
    assert_equal(state(other), state(model))
    with pytest.raises(OSError, match="has lora_alpha=12, and the adapter 'default' has 3"):
        sw.load(tmp_path / "both/pytorch_lora_weights.safetensors", two(0, lora_alpha=3))
    with pytest.raises(ValueError, match=r"2 adapters\. Pass a folder"):
        sw.export(tmp_path / "one.safetensors", model)

    # What diffusers writes, without a prefix, and what the command converts.
    plain, single = adapted(small(WAN), 2), adapted(sw.shard(small(WAN)), 3)
    with first_rank_only() as is_first:
        if is_first:
            plain.save_lora_adapter(tmp_path / "theirs")
            assert main(["export", str(tmp_path / "both/style"), str(tmp_path / "copy")]) == 0
    sw.load(tmp_path / "theirs", single)
    assert_equal(state(single), state(plain))
    plain.load_lora_adapter(tmp_path / "copy", use_safetensors=True, adapter_name="copy")
    assert (plain.peft_config["copy"].r, plain.peft_config["copy"].lora_alpha) == (2, 12)

    sw.export(tmp_path / "one.safetensors", single)
    before = shutil.copy(tmp_path / "one.safetensors", tmp_path / f"before{rank()}")
    single.proj_out.requires_grad_(True)
    with pytest.raises(ValueError, match=r"proj_out.weight can train, and a LoRA file"):
        sw.export(tmp_path / "one.safetensors", single)
    assert before.read_bytes() == (tmp_path / "one.safetensors").read_bytes()
