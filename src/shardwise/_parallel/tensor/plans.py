"""From `tensor_plan=` to a style for each module, checked against the model and the mesh."""

import difflib
import fnmatch
import math
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from shardwise import _private
from shardwise._options import divisors

SUMMED = "replicated_with_grad_allreduce"
"""Transformers' name for a module that each rank applies to its own heads."""

_STYLES: dict[str, Any] = {
    **dict.fromkeys(("colwise", "unit_colwise"), ColwiseParallel()),
    **dict.fromkeys(("rowwise", "unit_rowwise"), RowwiseParallel()),
    **dict.fromkeys(
        ("colwise_gather_output", "colwise_rep", "embedding_colwise"),
        ColwiseParallel(output_layouts=Replicate()),
    ),
    **dict.fromkeys(
        ("rowwise_split_input", "rowwise_rep", "embedding_rowwise"),
        RowwiseParallel(input_layouts=Replicate()),
    ),
    SUMMED: SUMMED,
}
_SPLITTING = ("colwise", "unit_colwise")
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "heads", "num_attention_heads")


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Under the names that they have without `torch.compile`."""
    return {
        ".".join(part for part in name.split(".") if part != _private.COMPILED): module
        for name, module in model.named_modules(remove_duplicate=False)
    }


def _matching(pattern: str, modules: Mapping[str, nn.Module]) -> list[str]:
    """As in `parallelize_module`, a wildcard stays within one part of a name."""
    parts = [re.compile(fnmatch.translate(part)) for part in pattern.split(".")]
    return [
        name
        for name in modules
        if name.count(".") == len(parts) - 1
        and (name or not pattern)
        and all(part.match(own) for part, own in zip(parts, name.split("."), strict=True))
    ]


def read(
    plan: Any, modules: Mapping[str, nn.Module], tensor: int, ranks: int
) -> list[tuple[str, Any]]:
    """Pairs of a module's name and its style, for a tensor axis of this size among all `ranks`."""
    is_auto = isinstance(plan, str) and plan == "auto"
    styles = _own_plan(modules) if is_auto else _given_plan(plan, modules)
    _check_heads(styles, modules, tensor, ranks)
    return styles


def _given_plan(plan: Any, modules: Mapping[str, nn.Module]) -> list[tuple[str, Any]]:
    if not isinstance(plan, Mapping) or not plan or not all(isinstance(k, str) for k in plan):
        raise ValueError(
            f'tensor_plan={plan!r:.80} is not understood. Use "auto" for a transformers model, or '
            'a dict such as {"layers.*.up": ColwiseParallel(), "layers.*.down": RowwiseParallel()}.'
        )
    found = []
    for pattern, given in plan.items():
        style = _STYLES.get(given) if isinstance(given, str) else given
        if not isinstance(style, ParallelStyle) and style is not SUMMED:
            raise ValueError(
                f"tensor_plan: {given!r:.80}, for {pattern!r}, is not a style. Use an instance of "
                f"torch's ParallelStyle, such as ColwiseParallel(), or one of {', '.join(_STYLES)}."
            )
        if not (names := _matching(pattern, modules)):
            known = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in modules if name))
            near = difflib.get_close_matches(pattern, known, 5, cutoff=0)
            raise ValueError(
                f"tensor_plan: {pattern!r} matches no module of the model. "
                f"The nearest names that do: {', '.join(map(repr, near))}."
            )
        found += [(name, style) for name in names]
    return found


def _own_words(modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """For each name that the model's own plan matches, transformers' word for its style."""
    prefix = next((name for name, each in modules.items() if hasattr(type(each), "tp_plan")), None)
    plan: Any = {} if prefix is None else modules[prefix].tp_plan or {}
    words: dict[str, str] = {}
    for pattern, word in plan.items():
        pattern = f"{prefix}.{pattern}" if prefix else pattern
        names = _matching(pattern, modules)
        words |= dict.fromkeys(names, word)
        # An entry may also name a parameter, which no style here can split.
        owners, _, key = pattern.rpartition(".")
        for owner in () if names else _matching(owners, modules):
            if _private.parameters_of(modules[owner]).get(key) is not None:
                words[f"{owner}.{key}"] = "a parameter"
    return words


def _can_apply(word: str, module: nn.Module | None) -> bool:
    if module is None or word not in _STYLES:
        return False
    is_linear = type(module).forward is nn.Linear.forward
    return word == SUMMED or is_linear or isinstance(module, nn.Embedding)


def _own_plan(modules: Mapping[str, nn.Module]) -> list[tuple[str, Any]]:
    words = _own_words(modules)
    known = [name for name, word in words.items() if _can_apply(word, modules.get(name))]
    # Modules under one parent hand each other split tensors, so all are split or none.
    unsplit = {_parent(name) for name in words.keys() - known if words[name] != "replicate"}
    left = {name for name in known if any(name.startswith(f"{each}.") for each in unsplit)}
    # A weight beside them that the plan does not name may be applied to those split tensors.
    for parent in {_parent(name) for name, word in words.items() if word in _SPLITTING}:
        # Gemma 3n's plan splits the features over which its sparsity takes a mean.
        is_sparse = getattr(modules[parent], "activation_sparsity", 0)
        if is_sparse or _has_other_weights(parent, modules[parent], words):
            unsplit.add(parent)
            left.update(name for name in known if _parent(name) == parent)
    found = [(name, _STYLES[words[name]]) for name in known if name not in left]
    if not found:
        raise ValueError(
            f'tensor_plan="auto" needs a transformers model with a plan for its linear layers, and '
            f"{type(modules['']).__name__} has none. Pass a dict of names to ParallelStyles, such "
            'as {"layers.*.up": ColwiseParallel(), "layers.*.down": RowwiseParallel()}.'
        )
    if unsplit:
        names = sorted({re.sub(r"\b\d+\b", "*", each) for each in unsplit})
        warnings.warn(
            f'tensor_plan="auto" does not split {", ".join(names)}: the model\'s plan has styles '
            "there that torch lacks, or would give other results. They are sharded, and each rank "
            "of the tensor axis computes all of them.",
            stacklevel=2,
        )
    return found


def _has_other_weights(name: str, module: nn.Module, planned: Collection[str]) -> bool:
    if name in planned:
        return False
    children = ((f"{name}.{key}", each) for key, each in module.named_children())
    return any(True for _ in module.parameters(recurse=False)) or any(
        _has_other_weights(key.replace(f".{_private.COMPILED}", ""), each, planned)
        for key, each in children
    )


def for_tied(module: nn.Module, dim: int | None) -> Any:
    """The style for a module outside the plan, whose weight is tied to one that is split."""
    if dim is None or not isinstance(module, (nn.Linear, nn.Embedding)):
        return None
    by_output = (dim == 0) == isinstance(module, nn.Linear)
    return _STYLES["colwise_gather_output" if by_output else "rowwise_split_input"]


def _number(module: nn.Module, names: tuple[str, ...]) -> int | None:
    return next((v for name in names if type(v := getattr(module, name, None)) is int), None)


def _check_heads(
    styles: list[tuple[str, Any]], modules: Mapping[str, nn.Module], tensor: int, ranks: int
) -> None:
    counts = {}
    for name, style in styles:
        module, parent = modules[name], modules[_parent(name)]
        if isinstance(style, ColwiseParallel) and isinstance(module, nn.Linear):
            size, width = _number(parent, _HEAD_SIZES), module.out_features
            heads = width // size if size and width % size == 0 else _number(parent, _HEAD_COUNTS)
            if heads and style.output_layouts[0].is_shard():
                counts[name] = heads
    for name, heads in counts.items():
        if heads % tensor:
            raise ValueError(
                f"{name} has {heads} heads, which a tensor axis of {tensor} ranks does "
                f"not divide. For this model on {ranks} ranks, use tensor="
                f"{divisors(math.gcd(ranks, *counts.values()))}."
            )
