"""Load, train and export a tiny form of each of transformers' causal language models.

Each that has a tensor plan is also trained with that, and with its blocks recomputed.

torchrun --nproc-per-node 2 -m scripts.sweep_models [MODEL_TYPE ...]
"""

import collections
import contextlib
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shardwise as sw
from tests.harness.oracle import assert_same, average_gradients, mesh
from tests.harness.published import assert_as_transformers, contents, publish
from tests.harness.runs import assert_equal, first_ranks, state

MOST_PARAMETERS = 60_000_000

SIZES = {
    64: "hidden_size d_model n_embd n_embed embed_dim emb_dim embedding_size word_embed_proj_dim "
    "lru_width attention_hidden_size embedding_dim mamba_d_ssm moe_latent_size",
    32: "intermediate_size ffn_dim d_ff dff n_inner d_inner ffn_hidden_size moe_intermediate_size "
    "decoder_ffn_dim encoder_ffn_dim shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp expert_ffn_hidden_size moe_shared_expert_intermediate_size "
    "dense_intermediate_size prefix_dense_intermediate_size",
    16: "head_dim d_head d_kv kv_lora_rank q_lora_rank v_head_dim mamba_d_state state_size "
    "ssm_state_size linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input "
    "global_head_dim index_head_dim mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads index_n_heads",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "n_group topk_group",
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"

_LATENT = {"head_dim": 8, "qk_head_dim": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_HYBRID = ["linear_attention", "full_attention"] * 2
REPAIRS = {
    **dict.fromkeys(["axk1", "deepseek_v3", "sarvam_mla", "longcat_flash"], _LATENT),
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "bailing_hybrid": {**_LATENT, "n_group": 1, "topk_group": 1},
    "bamba": _MAMBA,
    "granitemoehybrid": {**_MAMBA, "layer_types": _HYBRID},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 128},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "blt": {"encoder_hash_byte_group_vocab": 50, "patch_in_forward": False},
    "deepseek_v2": {**_LATENT, **_EXPERTS},
    "dots1": _EXPERTS,
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "kimi_linear": {**_LATENT, "num_experts_per_token": 2},
    "kolibri1_1": {"index_layers": [], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 4},
    "reformer": {  # Its dropout seeds itself from the clock.
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
        "is_decoder": True,
        "axial_pos_embds": False,
        "attn_layers": ["local"] * 2,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_head_dim": 32, "layers_block_type": ["linear_attention", "hybrid"] * 2},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "zamba2": {"n_mamba_heads": 8, "mamba_headdim": 16, "attention_head_dim": 32},
}
"""For defaults that are incomplete, and sizes that must fit each other."""


def shrunk(settings, depth, widths):
    """A config's dict, with smaller sizes. Some models need their depth, or their proportions."""
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if widths}
    sizes |= dict.fromkeys(DEPTHS.split(), depth) if depth else {}
    layers = next((settings[name] for name in DEPTHS.split() if settings.get(name)), None)
    new = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            value = shrunk(value, depth, widths)
        elif isinstance(value, list) and depth and len(value) == layers and layers > depth:
            value = value[:depth]
        elif type(value) is int and name in sizes:
            value = min(value, sizes[name])
        elif (
            type(value) is int and name.startswith("vocab_size") and widths != "not the vocabulary"
        ):
            value = min(value, 301)
        elif type(value) is int and name.endswith("token_id") and widths != "not the vocabulary":
            value = min(value, 300)
        new[name] = value
    return new


def step(model, seed, training=True):
    torch.manual_seed(seed)
    logits = model.train(training)(input_ids=torch.randint(3, 30, (2, 8)), use_cache=False)[0]
    logits.float().log_softmax(-1)[..., 0].mean().backward()


def tiny(name):
    """A model that transformers itself can build, and whether it can train it."""
    kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name])
    fallback = None
    for depth, widths in ((4, True), (None, True), (4, "not the vocabulary"), (1, False)):
        try:
            settings = shrunk(kind.config_class().to_dict(), depth, widths) | REPAIRS.get(name, {})
            config = kind.config_class.from_dict(settings)
            with torch.device("meta"):
                if kind(config).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = kind(config)
            fallback = fallback or model
            step(model, 0)
            return model, True
        except Exception:
            continue
    return fallback, False


def check(name, folder):
    original, trains = tiny(name)
    if original is None:
        return "no tiny config"
    kind = type(original)
    with contextlib.suppress(Exception):
        original.save_pretrained(folder / "probe")  # It writes on the first rank only.
    dist.barrier()
    try:
        replicas = [kind.from_pretrained(folder / "probe") for _ in range(dist.get_world_size())]
    except Exception:
        return "transformers cannot reload it"
    torch.manual_seed(0)
    replicas[0] = kind.from_pretrained(folder / "probe")
    torch.manual_seed(0)
    model = sw.from_pretrained(folder / "probe")
    assert_as_transformers(model, replicas[0])
    sw.export(folder / "ours", model)
    assert_equal(contents(folder / "ours"), contents(publish(replicas[0], folder / "theirs")))
    if not trains:
        return "loaded and exported"
    for seed, each in (*enumerate(replicas), (dist.get_rank(), model)):
        each.load_state_dict(replicas[0].state_dict())
        step(each, seed)
    average_gradients(replicas)
    grads = [{k: v.grad for k, v in each.named_parameters()} for each in (model, replicas[0])]
    assert_same(*grads, rtol=1e-3, atol=1e-4)
    sw.save(folder / "checkpoint", model)
    sw.load(folder / "checkpoint", replicas[1])
    assert_equal(state(replicas[1]), state(model))
    return "loaded, trained and exported" + check_split(folder / "probe", replicas[0])


def check_split(folder, plain):
    options = {"mesh": mesh(1, 1, dist.get_world_size()), "tensor_plan": "auto", "recompute": True}
    try:
        model = sw.from_pretrained(folder, **options)
    except ValueError as error:
        if "heads, which" not in str(error) and "has none" not in str(error):
            raise
        return ", too few heads to split" if "heads" in str(error) else ""
    model.load_state_dict(plain.state_dict())
    plain.zero_grad()
    for each in (model, plain):
        step(each, 0, training=False)
    grads = [{k: v.grad for k, v in each.named_parameters()} for each in (model, plain)]
    assert_same(*grads, rtol=1e-3, atol=1e-4)
    return ", and split"


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    sw.mesh()
    counts, is_first = collections.Counter(), dist.get_rank() == 0
    for name in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        folder, detail = first_ranks(Path(tempfile.mkdtemp()) if is_first else None), ""
        try:
            outcome = check(name, folder)
        except Exception as error:
            outcome, detail = "FAILED", f"{type(error).__name__}: {error}"[:400]
        dist.barrier()
        counts[outcome] += 1
        if is_first:
            shutil.rmtree(folder)
            print(f"{name}: {outcome} {detail}", flush=True)
    if is_first:
        print(f"transformers {transformers.__version__}: {dict(counts)}")
    sys.exit("FAILED" in counts)


if __name__ == "__main__":
    main()
