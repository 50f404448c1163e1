"""Refusing a meta model whose constructor initialises more than the default initialisers do.

The meta device forgets values, so only signs are left. A weight with such a sign is *in doubt*. The
model's first forward raises, unless that weight has been loaded or edited since it was sharded.
"""

import functools
import weakref
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from shardwise import _private
from shardwise._eager.operators import operator_of
from shardwise._modules import module_state, parameter_table
from shardwise._setup import meta_constructors, meta_init, same_model
from shardwise._setup.meta_constructors import DEFAULT_INITIALISERS, is_from
from shardwise._spec.inventory import Entry, Inventory
from shardwise._weights.shard_tensor import lineage_of
from shardwise._weights.unit import ShardedWeight

_CONVERSIONS = (Tensor.to, Tensor.type, Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16)
_HF_INITIALISED = "_is_hf_initialized"

Doubts = dict[str, tuple["weakref.ref[ShardedWeight]", str]]


def _owners(entry: Entry, modules: dict[str, nn.Module]) -> Iterator[tuple[nn.Module, list[str]]]:
    """The modules around a tensor, innermost first, each with the path from it to the tensor."""
    path = entry.name.split(".")
    for length in reversed(range(len(path))):
        if (module := modules.get(".".join(path[:length]))) is not None:
            yield module, path[length:]


def _by_name(found: Inventory) -> dict[str, nn.Module]:
    return {name: module for module, name in found.modules.items()}


def _skipped_by_transformers(entry: Entry, modules: dict[str, nn.Module]) -> bool:
    """Whether a model around this tensor left out its `_init_weights`, as it does on meta."""
    if any(getattr(each, _HF_INITIALISED, False) for each in (entry.tensor, entry.places[0][0])):
        return False
    owners = (module for module, _ in _owners(entry, modules))
    return any(is_from(getattr(type(each), "post_init", None), "transformers") for each in owners)


def _is_unwritten(entry: Entry) -> bool:
    """Whether it looks like `nn.Parameter(torch.Tensor(n, n))`, which is real even on meta."""
    tensor = entry.tensor
    if type(tensor) is not nn.Parameter or tensor.is_meta or _private.version(tensor):
        return False
    made = meta_constructors.read(type(entry.places[0][0]))  # type: ignore[arg-type]
    is_filled = made.loads.intersection(DEFAULT_INITIALISERS) or hasattr(tensor, _HF_INITIALISED)
    return made.has_legacy_tensor and not is_filled


def mark_meta(found: Inventory, *, initialises: bool, has_init: bool) -> None:
    """Say which tensors count as meta. Some real ones do, if an initialiser is yet to set them."""
    for entry in found.entries:
        entry.is_meta = entry.tensor.is_meta
    if initialises and any(entry.is_meta for entry in found.entries):
        modules = _by_name(found)
        for entry in filter(_is_unwritten, found.entries):
            entry.is_meta = has_init or _skipped_by_transformers(entry, modules)


def find(root: nn.Module, found: Inventory) -> dict[str, str]:
    """By name, why each weight is in doubt."""
    modules, doubts = _by_name(found), {}
    weights = [entry for entry in found.entries if entry.is_parameter]
    for entry in (each for each in weights if not each.is_meta and _is_unwritten(each)):
        doubts[entry.name] = "comes from torch.Tensor(...) or its like, and may never have been set"
    weights = [entry for entry in weights if entry.tensor.is_meta]
    for entry, (own, total) in meta_init.default_edits(root, weights).items():
        version = _private.version(entry.tensor)
        ran_only_own = _skipped_by_transformers(entry, modules) and not any(
            meta_constructors.read(type(module)).transformers_edits  # type: ignore[arg-type]
            for module, _ in _owners(entry, modules)
        )
        if version > (own if ran_only_own else total):
            doubts[entry.name] = "is edited by the constructor beyond its default initialiser"
        elif own and not version and _is_replaced(entry, modules):
            doubts[entry.name] = (
                "is replaced or copied by the constructor, perhaps with values of its own"
            )
    for module, entries in _under_hidden_edits(weights, modules).items():
        kind = type(module)
        edit = meta_constructors.read(kind).hidden_edit  # type: ignore[arg-type]
        for entry in entries:
            doubts.setdefault(entry.name, f"may be set through {edit} in {kind.__name__}.__init__")
    return doubts


def _is_replaced(entry: Entry, modules: dict[str, nn.Module]) -> bool:
    """For a weight that no initialiser has touched. A plain copy of a layer is one too."""
    module, name = entry.places[0]
    if not is_from(getattr(module, "reset_parameters", None), "torch"):
        return False
    siblings = module.parameters(recurse=False)
    if name == "weight" and any(each.is_meta and _private.version(each) for each in siblings):
        return True
    if isinstance(module, nn.Embedding) and not entry.tensor.requires_grad:
        return True  # As `from_pretrained` makes it.
    for owner, path in _owners(entry, modules):
        made = meta_constructors.read(type(owner))  # type: ignore[arg-type]
        is_named = len(path) == 1 or path[0] in made.loads
        if is_named and name in made.stores and "Parameter" in made.loads:
            return True
        if "Embedding" in made.loads and "from_pretrained" in made.loads:
            return isinstance(module, nn.Embedding)
        if "init" in made.loads:  # The layer may have been initialised before it was copied.
            return True
    return False


def _under_hidden_edits(
    weights: list[Entry], modules: dict[str, nn.Module]
) -> dict[nn.Module, list[Entry]]:
    """For each module whose constructor has such an edit, the weights that it may concern."""
    ranked: dict[nn.Module, dict[int, list[Entry]]] = {}
    for entry in weights:
        for module, path in _owners(entry, modules):
            made = meta_constructors.read(type(module))  # type: ignore[arg-type]
            if made.hidden_edit is None:
                continue
            # A constructor that loops over its modules may mean any. Else it names the layer.
            loops = made.loads & {"modules", "named_modules", "children", "apply"}
            score = (path[-1] in made.loads) * (1 + (path[0] in made.loads and not loops))
            score *= not made.loads & {"parameters", "named_parameters"}
            ranked.setdefault(module, {}).setdefault(score, []).append(entry)
    return {module: by_score[max(by_score)] for module, by_score in ranked.items()}


def refuse_until_set(found: Inventory) -> None:
    """Once the weights are placed. Each module checks, since any may be the one that is called."""
    doubts: Doubts = {}
    for entry in (each for each in found.entries if each.doubt is not None):
        module, name = entry.places[0]
        weight = parameter_table.weights_of(module)[name]
        doubts[weight.name] = (weakref.ref(weight), str(entry.doubt))
    for state in map(module_state.of, found.modules if doubts else ()):
        if any(weight.name in doubts for weight in state.weights):
            state.calls.check = functools.partial(_check, doubts, state.calls.check)


def _is_untouched(weight: ShardedWeight | None) -> bool:
    """Whether nothing but a change of dtype has entered its lineage."""
    if weight is None:
        return False
    converted = (hash((operator_of(each).id, weight.id)) for each in _CONVERSIONS)
    return lineage_of(weight.shard).value in (weight.id, *converted)


def _check(doubts: Doubts, earlier: Callable[[nn.Module], bool] | None, module: nn.Module) -> bool:
    state = module_state.of(module)
    # In a copy of the model, a weight is set if either it or its original has been.
    unset = [
        weight.name
        for weight in state.weights
        if weight.name in doubts and _is_untouched(weight)
        if _is_untouched(doubts[weight.name][0]())
    ]
    if not unset:
        return earlier is None or earlier(module)
    others = f" So may {len(unset) - 1} more, such as {unset[-1]}." if len(unset) > 1 else ""
    with same_model.together(state.runtime):  # A rank that loaded alone hears of it too.
        raise RuntimeError(
            f"{unset[0]} {doubts[unset[0]][1]}, so it may lack the values that the model needs."
            f"{others} Build the model under shardwise.deferred_init() instead of on the meta "
            "device, pass init= to shard, or load or initialise these weights before the forward."
        )
