"""Tiny transformers models in folders, and comparisons with what transformers makes of them."""

import json

import torch
from torch.distributed.tensor import DTensor

from tests.harness.oracle import built
from tests.harness.runs import assert_equal, first_rank_only

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = {**_SIZES, "intermediate_size": 24, "vocab_size": 53}
_SPECIAL = {"bos_token_id": 1, "eos_token_id": 2}

FAMILIES = {
    "llama": ("LlamaForCausalLM", {**_TEXT, "tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {**_SIZES, **_SPECIAL, "vocab_size": 53, "n_positions": 16}),
    "mixtral": ("MixtralForCausalLM", {**_TEXT, "num_key_value_heads": 1, "num_local_experts": 3}),
    "bert": ("BertForMaskedLM", {**_TEXT, "max_position_embeddings": 16}),
    "t5": (
        "T5ForConditionalGeneration",
        {**_SIZES, "vocab_size": 53, "d_ff": 22, "d_kv": 8, "decoder_start_token_id": 0},
    ),
    "vit": (
        "ViTForImageClassification",
        {**_SIZES, "intermediate_size": 22, "image_size": 8, "patch_size": 4},
    ),
}


def tiny(family, **changes):
    import transformers

    transformers.logging.disable_progress_bar()
    name, sizes = FAMILIES[family]
    kind = getattr(transformers, name)
    model = built(lambda: kind(kind.config_class(**{**sizes, **changes})))
    with torch.no_grad():
        for each in model.parameters():  # Norms and biases start equal everywhere.
            each.add_(torch.randn_like(each) * 0.02)
    return model


def publish(model, folder, **options):
    with first_rank_only() as is_first:
        if is_first:
            model.save_pretrained(folder, **options)
    return folder


def batch(family):
    if family == "vit":
        return {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.randint(2, (2,))}
    tokens = torch.randint(3, 50, (2, 7))
    return {"input_ids": tokens, "labels": tokens}


def assert_as_transformers(model, expected):
    assert type(model) is type(expected) and model.training == expected.training
    for each in (model, expected):
        each.config.name_or_path = ""
    assert model.config.to_dict() == expected.config.to_dict()
    if expected.can_generate():
        assert model.generation_config.to_dict() == expected.generation_config.to_dict()
    # Tied parameters appear once.
    assert_equal(dict(model.named_parameters()), dict(expected.named_parameters()))
    assert_equal(dict(model.named_buffers()), dict(expected.named_buffers()))
    for own, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert isinstance(own, DTensor) and own.requires_grad == theirs.requires_grad


def contents(folder, suffix=""):
    from safetensors.torch import load_file

    readers = {".json": lambda path: json.loads(path.read_text()), ".safetensors": load_file}
    return {
        str(path.relative_to(folder)): readers.get(path.suffix, lambda path: path.read_text())(path)
        for path in folder.rglob(f"*{suffix}")
        if path.is_file()
    }
