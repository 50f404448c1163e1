"""Tiny diffusers models, and comparisons with what diffusers makes of their files."""

import inspect
import re
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

import shardwise as sw
from shardwise._cli.diffusion import inputs_for
from tests.harness.oracle import assert_same, average_gradients, rank, ranks
from tests.harness.published import contents, publish
from tests.harness.runs import assert_equal, state

MOST_PARAMETERS = 30_000_000

_DEPTH = re.compile(r"layers$|depth$|_blocks$|^layers_per_block$")
_WIDTH = re.compile(
    r"dim\d?$|_dim_t5$|hidden_size$|intermediate_size$|^d_(model|ff)$|n_channels$|vocab_size$|book_size$"
)
_BLOCKS = {"block_out_channels": (32, 32, 32, 32), "attention_head_dim": 8}
_CROSS = {"in_channels": 8, "norm_num_groups": 4, "attention_head_dim": 4}
REPAIRS = {
    "UNet2DModel": _BLOCKS,
    "UNet2DConditionModel": _BLOCKS,
    "UNet3DConditionModel": _BLOCKS,
    "I2VGenXLUNet": _BLOCKS,
    "DreamLiteUNetModel": {"block_out_channels": (32, 32, 32), "attention_head_dim": 8},
    "AuraFlowTransformer2DModel": {"attention_head_dim": 16, "caption_projection_dim": 32},
    "LuminaNextDiT2DModel": {"num_kv_heads": 2, "ffn_dim_multiplier": 1.0},
    "Kandinsky3UNet": {**_BLOCKS, "groups": 4},
    "MotionAdapter": {"block_out_channels": (32,) * 4},
    "UNetMotionModel": {"block_out_channels": (32,) * 4},
    "UNetSpatioTemporalConditionModel": {
        "block_out_channels": (32,) * 4,
        "num_attention_heads": (2,) * 4,
    },
    "StableCascadeUNet": {
        "block_out_channels": (32, 32),
        "num_attention_heads": (2, 2),
        **dict.fromkeys(("down_num_layers_per_block", "up_num_layers_per_block"), (1, 1)),
    },
    "UVit2DModel": {"block_out_channels": 32, "in_channels": 32},
    "Transformer2DModel": _CROSS,
    "DreamLiteTransformer2DModel": _CROSS,
    "TransformerTemporalModel": _CROSS,
    "DiTTransformer2DModel": {"sample_size": 8},
    "PixArtTransformer2DModel": {"sample_size": 8},
    "SD3Transformer2DModel": {"pos_embed_max_size": 8},
    "WanVACETransformer3DModel": {"vace_layers": [0]},
    "BriaFibo2Transformer2DModel": {"injection_layer_ids": (1,)},
    "HiDreamImageTransformer2DModel": {"patch_size": 2, "caption_channels": [32, 32]},
    "LatteTransformer3DModel": {"in_channels": 4, "patch_size": 2, "sample_size": 8}
    | {"caption_channels": 32, "cross_attention_dim": 176, "norm_type": "ada_norm_single"},
    "HunyuanDiT2DModel": {"in_channels": 4, "patch_size": 2, "hidden_size": 176},
    "EasyAnimateTransformer3DModel": {"in_channels": 4, "out_channels": 4, "patch_size": 2},
    "OmniGenTransformer2DModel": {
        "pad_token_id": 0,
        "rope_scaling": dict.fromkeys(("long_factor", "short_factor"), [1.0] * 48),
    },
}
"""For defaults that are incomplete, and sizes that must fit each other."""


def shrunk(kind):
    """The constructor's defaults, with two heads, two layers and narrow inputs."""
    given = {k: v.default for k, v in inspect.signature(kind.__init__).parameters.items()}
    given = {name: value for name, value in given.items() if type(value) is int}
    heads = next((value for name, value in given.items() if name.endswith("heads")), None)
    names = ("hidden_size", "dim", "model_dim", "dit_dim", "embed_dim", "token_dim")
    inner = next((given[name] for name in names if name in given), None)
    inner = inner or (heads or 0) * given.get("attention_head_dim", 0)
    new = {}
    for name, value in given.items():
        if name.endswith("heads") or _DEPTH.search(name):
            new[name] = min(value, 2)
        elif _WIDTH.search(name) and value == inner:
            new[name] = 2 * (inner // heads if heads else 64)
        elif _WIDTH.search(name) and value > 256:
            new[name] = 32
    return new | REPAIRS.get(kind.__name__, {})


def library():
    """Diffusers' models import bitsandbytes, which would look for kernels on the hub."""
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        import diffusers.loaders.peft
        import diffusers.models.modeling_utils
    return diffusers


def tiny(name, **changes):
    kind = getattr(library(), name) if isinstance(name, str) else name
    settings = shrunk(kind) | changes
    with torch.device("meta"):
        if (count := kind(**settings).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"It has {count:,} parameters.")
    torch.manual_seed(0)
    with torch.device("cpu"), torch.no_grad():
        model = kind(**settings)
        for each in model.parameters():  # Norms and biases start equal, and some tables empty.
            each.copy_(torch.randn_like(each) * 0.1)
    return model


def batch(model, layout, seed):
    """Random inputs, with the latents in one of the planner's four layouts."""
    torch.manual_seed(seed)
    inputs = inputs_for(model, 2, 16, 4)[layout]
    fill = lambda x: torch.randn(x.shape, device="cpu") if x.is_meta else x.cpu()  # noqa: E731
    return tree_map_only(torch.Tensor, fill, inputs)


def output(model, layout, seed=0):
    device = next(model.parameters()).device
    inputs = tree_map_only(torch.Tensor, lambda x: x.to(device), batch(model, layout, seed))
    return tree_leaves(model(**inputs))[0]


def layout_of(model):
    """The layout in which diffusers itself trains the model, if any."""
    for layout in range(4):
        try:
            loss = output(model.train(), layout).square().mean()
            loss.backward()
        except Exception:
            continue
        model.zero_grad()
        return layout if loss.isfinite() else None
    return None


def assert_as_diffusers(model, expected):
    assert type(model) is type(expected) and model.training == expected.training
    configs = [dict(each.config) for each in (model, expected)]
    for each in configs:
        each["_use_default_values"] = sorted(each.get("_use_default_values", ()))
        each["_name_or_path"] = str(each["_name_or_path"])
    assert configs[0] == configs[1]
    assert_equal(dict(model.named_parameters()), dict(expected.named_parameters()))
    assert_equal(dict(model.named_buffers()), dict(expected.named_buffers()))
    for own, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert isinstance(own, DTensor) and own.requires_grad == theirs.requires_grad


def load_train_and_export(original, folder):
    """Compare each with diffusers. Return whether there were inputs to train on."""
    kind, source = type(original), str(publish(original, folder / "in"))

    def both(**options):
        loaded = []
        for load in (sw.from_pretrained, kind.from_pretrained):
            torch.manual_seed(0)  # Some constructors draw buffers that are not saved.
            loaded.append(load(source, **options))
        assert_as_diffusers(*loaded)
        return loaded

    both(torch_dtype=torch.bfloat16)
    model, plain = both()
    if (layout := layout_of(original)) is not None:
        replicas = [plain, *(kind.from_pretrained(source) for _ in range(1, ranks()))]
        for seed, each in (*enumerate(replicas), (rank(), model)):
            output(each.train(), layout, seed).square().mean().backward()
        average_gradients(replicas)
        grads = [{k: v.grad for k, v in each.named_parameters()} for each in (model, plain)]
        assert_same(*grads, rtol=1e-3, atol=1e-4)
        torch.optim.SGD(model.parameters(), 0.1).step()
    sw.export(folder / "ours", model)
    plain.load_state_dict(state(model)["model"])
    assert_equal(contents(folder / "ours"), contents(publish(plain, folder / "theirs")))
    assert_equal(state(kind.from_pretrained(folder / "ours")), state(model))
    sw.load(source, model)
    assert_equal(state(model), state(original))
    return layout is not None
