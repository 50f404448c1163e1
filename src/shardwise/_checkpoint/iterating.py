"""`iter_weights`."""

import copy
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from shardwise import _options, _private, _quantized
from shardwise._api.lookup import runtimes_of, sharded_units
from shardwise._checkpoint import hf_saving, parts
from shardwise._checkpoint.export import read_dtype
from shardwise._checkpoint.group import unwrapped
from shardwise._eager import user_holds
from shardwise._engine.runtime import runtime_of
from shardwise._files import boxes, deferred
from shardwise._files.boxes import Box
from shardwise._files.stored import Stored
from shardwise._modules import module_state
from shardwise._modules.weak_methods import WeakMethod
from shardwise._quantized import modules as quantized_modules
from shardwise._setup.same_model import same_weights
from shardwise._transforms.compiling import is_entry
from shardwise._weights.unit import weight_of

_PHASE = "iter_weights()"


def iter_weights(
    model: nn.Module, dtype: torch.dtype | str | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Yield each name and full tensor, as the model's files have them. Every rank iterates.

        for name, tensor in shardwise.iter_weights(model, torch.bfloat16):
            engine.load_weights([(name, tensor)])

    The tensors are plain copies on the rank's device, with PEFT's active adapters merged in.
    Quantized weights are dequantized. One weight, or one adapted layer, is all-gathered at a time.
    The model is unchanged.

    Args:
        dtype: For floating-point parameters. The default is the dtype of the shards, and for a
            quantized weight the one that it was quantized from.
    """
    units, wanted = sharded_units(model, "iter_weights"), read_dtype(dtype)
    if any(runtime.computing for runtime in runtimes_of(units)):
        raise RuntimeError(f"{_PHASE} cannot be called inside the model's forward. Call it after.")
    for unit in units:
        user_holds.reshard(unit)
    base: Any = unwrapped(model, _PHASE)
    if hf_saving.is_peft(base):
        if base.active_peft_config.is_prompt_learning:
            raise ValueError(
                "A learnt prompt cannot be merged into weights. Save it with shardwise.export."
            )
        base = base.get_base_model()
    for path, module in base.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if name not in _quantized.schemes_of(module):
                _refuse_unknown_scheme(f"{path}.{name}".lstrip("."), parameter)
        if _is_adapted(module):
            _merging_class(module)  # It may refuse, which must come before the first tensor.
    device = units[0].mesh.comm.device if units else torch.device("cpu")
    reader = _Reader(device)
    tensors = _sources(base, reader, wanted)
    order = {id(each): index for index, each in enumerate(tensors.values())}
    if hf_saving.is_transformers(base):
        tensors = hf_saving.as_published(base, tensors, None, set())

    def position(name: str) -> int:
        """The pieces of one weight come together, so that it is all-gathered once."""
        return min(order.get(id(each), 0) for each in deferred.origins_of(tensors[name]))

    return reader.each({name: tensors[name] for name in sorted(tensors, key=position)})


def _refuse_unknown_scheme(name: str, parameter: Tensor) -> None:
    local = _private.local_or_self(parameter)
    is_narrow = parameter.dtype.itemsize == 1 and parameter.dtype != torch.bool
    if _options.is_packed(parameter) or _private.is_wrapper_subclass(local) or is_narrow:
        raise ValueError(
            f"{name} is quantized, and {_PHASE} cannot dequantize it. Export the adapter with "
            "shardwise.export, and give that to the inference engine."
        )


def _full(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain copy of all its values."""
    if (weight := weight_of(tensor)) is not None:
        same_weights(runtime_of(weight), _PHASE, [weight])
        return user_holds.full_weight(weight).to(device)
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).to(device, copy=True)


class _Packed(NamedTuple):
    """A quantized weight, which stands for its values."""

    tensor: Tensor
    scheme: Any
    is_transposed: bool = False
    """Transformers quantizes the transpose of a `Conv1D`'s weight."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.scheme.shape)[:: -1 if self.is_transposed else 1]

    @property
    def dtype(self) -> torch.dtype:
        return self.scheme.dtype

    def full(self, device: torch.device) -> Tensor:
        return self.scheme.dequantize(_full(self.tensor, device))


def _state_of(model: nn.Module) -> dict[str, Any]:
    """The state dict, with the names that it had before it was quantized."""
    state: dict[str, Any] = parts.state_of(model)
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        is_transposed = getattr(vars(module).get("source_cls"), "__name__", "") == "Conv1D"
        for name, scheme in _quantized.schemes_of(module).items():
            state.pop(prefix + quantized_modules.marker(name, scheme), None)
            if prefix + name in state:
                own = re.sub(r"parametrizations\.(\w+)\.original$", r"\1", prefix + name)
                state[own] = _Packed(state.pop(prefix + name), scheme, is_transposed)
    return state


class _Reader:
    """Owns the full tensors of the one weight, or adapted layer, that was read last."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._load: object = None
        self._tensors: dict[str, Tensor] = {}

    def get(self, load: Callable[[], dict[str, Tensor]], key: str) -> Tensor:
        if load is not self._load:
            self._load, self._tensors = None, {}
            self._load, self._tensors = load, load()
        return self._tensors[key]

    def each(self, tensors: dict[str, Stored]) -> Iterator[tuple[str, Tensor]]:
        try:
            for name, stored in tensors.items():
                yield name, self._read(stored)
        finally:
            self._load, self._tensors = None, {}
            deferred.forget()

    @torch.no_grad()
    def _read(self, stored: Stored) -> Tensor:
        if isinstance(stored, _Source):
            return stored.cast(stored.full()).contiguous()
        out = torch.empty(stored.shape, dtype=stored.dtype, device=self.device)
        if out.numel():
            stored.read(stored.box, out)
        return out


class _Source(Stored):
    """A tensor under the model's own name, which transformers may rename, split or join."""

    def __init__(
        self,
        name: str,
        like: Tensor | _Packed,
        dtype: torch.dtype | None,
        load: Callable[[], Tensor],
    ) -> None:
        self.label, self._load = name, load
        self._is_transposed = isinstance(like, _Packed) and like.is_transposed
        self.shape, self.dtype = tuple(like.shape), _options.computed_in(like.dtype, dtype)

    def full(self) -> Tensor:
        return self._load().T if self._is_transposed else self._load()

    def cast(self, values: Tensor) -> Tensor:
        result = values.to(self.dtype)
        may_overflow = self.dtype == torch.float16 and values.dtype != self.dtype
        if may_overflow and bool((result.isinf() & values.isfinite()).any()):
            raise ValueError(f"{self.label} has a value too large for float16. Use bfloat16.")
        return result

    def read(self, box: Box, out: Tensor) -> None:
        out.copy_(self.cast(boxes.view(self.full(), self.box, box)))


def _sources(model: nn.Module, reader: _Reader, dtype: torch.dtype | None) -> dict[str, Stored]:
    entries = _entries(model, reader.device)
    kept = set[str]()
    if hf_saving.is_transformers(model) or hf_saving.is_diffusers(model):
        kept = hf_saving.kept_in_fp32(model, dtype, entries)
    buffers = {id(each) for each in model.buffers()}
    known: dict[object, Stored] = {}
    sources = {}
    for name, (value, load, key) in entries.items():
        tensor = value.tensor if isinstance(value, _Packed) else value
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} is a {type(tensor).__name__}, and {_PHASE} yields tensors.")
        parts.check_values(tensor, name, _PHASE)
        own_dtype = None if name in kept or id(tensor) in buffers else dtype
        source = _Source(name, value, own_dtype, functools.partial(reader.get, load, key))
        # Tied weights are one source, unless an adapter makes them differ.
        sources[name] = known.setdefault(name if key else id(tensor), source)
    return sources


def _entries(model: nn.Module, device: torch.device) -> dict[str, tuple[Any, Any, str]]:
    """For each name that the model has without PEFT: its tensor, what loads it, and its key."""

    def load(value: Any) -> dict[str, Tensor]:
        return {"": value.full(device) if isinstance(value, _Packed) else _full(value, device)}

    if _is_adapted(model):
        merged = functools.partial(_merged, model, device)
        return {k: (v, merged, k) for k, v in _state_of(model.get_base_layer()).items()}  # type: ignore[operator]
    if (chosen := _chosen_copy(model)) is not None:
        return _entries(chosen, device)
    entries = {k: (v, functools.partial(load, v), "") for k, v in _state_of(model).items()}
    for prefix, layer in _peft_layers(model, ""):
        entries = {k: v for k, v in entries.items() if not k.startswith(prefix)}
        entries |= {prefix + k: v for k, v in _entries(layer, device).items()}
    return {parts.plain_name(name): each for name, each in entries.items()}


# PEFT


def _is_adapted(module: nn.Module) -> bool:
    kind = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", ())
    return isinstance(module, kind)


def _chosen_copy(module: Any) -> nn.Module | None:
    """What runs in place of a module of `modules_to_save` or `trainable_token_indices`."""
    children = _private.children_of(module)
    if "token_adapter" in children:
        return children["token_adapter"]
    if "modules_to_save" not in children:
        return None
    active = [each for each in module.active_adapters if each in module.modules_to_save]
    is_on = active and not module.disable_adapters
    return module.modules_to_save[active[0]] if is_on else module.original_module


def _peft_layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in _private.children_of(module).items():
        if child is not None and (_is_adapted(child) or _chosen_copy(child) is not None):
            yield f"{prefix}{name}.", child
        elif child is not None:
            yield from _peft_layers(child, f"{prefix}{name}.")


def _merged(layer: nn.Module, device: torch.device) -> dict[str, Tensor]:
    """PEFT merges into a plain copy of the layer. Unmerging the real one would round it."""
    plain: Any = _plain_copy(layer, device)
    while _is_adapted(plain):
        names = [each for each in plain.active_adapters if each not in plain.merged_adapters]
        if plain.disable_adapters and plain.merged:
            plain.unmerge()  # As its next forward will.
        elif names and not plain.disable_adapters:
            plain.merge(adapter_names=names)
        plain = plain.base_layer
    return plain.state_dict()


def _merging_class(layer: nn.Module) -> type:
    """PEFT's layers for quantized weights would quantize the sum, and lose most of the update."""
    kind = type(layer)
    if not kind.__module__.endswith((".bnb", ".torchao")):
        return kind
    if not kind.__module__.startswith("peft.tuners.lora."):
        raise ValueError(
            f"{_PHASE} merges only LoRA and DoRA into quantized weights, and this model has a "
            f"{kind.__module__}.{kind.__name__}. Export the adapter with shardwise.export."
        )
    return sys.modules["peft.tuners.lora"].Linear


def _plain_class(module: nn.Module) -> type:
    if _is_adapted(module):
        return _merging_class(module)
    if _quantized_lists(module):
        return parametrize.type_before_parametrizations(module)
    if _quantized.schemes_of(module):  # Its class has been extended to read the bytes.
        return nn.Linear if isinstance(module, nn.Linear) else type(module).__mro__[1]
    return type(module)


def _quantized_lists(module: Any) -> dict[str, Any]:
    """Its parametrizations, if all of them only dequantize, as those of stacked experts do."""
    lists = dict(module.parametrizations) if parametrize.is_parametrized(module) else {}
    return lists if all(map(_quantized.schemes_of, lists.values())) else {}


def _plain_copy(module: nn.Module, device: torch.device) -> nn.Module:
    """A copy that is neither sharded nor quantized."""
    new: Any = object.__new__(_plain_class(module))
    state, schemes = module_state.find(module), dict(_quantized.schemes_of(module))
    for name, value in vars(module).items():
        is_ours = type(value) is WeakMethod or is_entry(value) or (state and value is state)
        if not is_ours:
            vars(new)[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    own: dict[str, Any] = dict(_private.parameters_of(module).items())
    for name, each in (lists := _quantized_lists(module)).items():
        own[name], schemes[name] = each.original, _quantized.schemes_of(each)["original"]
    for name, each in own.items():
        if each is not None:
            full = (
                _Packed(each, schemes[name]).full(device)
                if name in schemes
                else _full(each, device)
            )
            own[name] = nn.Parameter(full, requires_grad=False)
    _private.set_parameters_of(new, own)
    for name, child in _private.children_of(module).items():
        if lists and name == "parametrizations":
            delattr(new, name)
        else:
            setattr(new, name, None if child is None else _plain_copy(child, device))
    return new
