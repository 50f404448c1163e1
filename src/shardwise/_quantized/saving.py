"""4-bit weights as bitsandbytes saves them, as exports and older checkpoints have them."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _patching, _private
from shardwise._files import checks
from shardwise._files.boxes import Box
from shardwise._files.checks import MismatchError
from shardwise._files.deferred import Derived
from shardwise._files.stored import InMemoryTensor, Stored
from shardwise._quantized import files, modules, packing
from shardwise._quantized.schemes import NESTED_BLOCK, FourBit


class _Part(Derived):
    """One field of a weight's bytes, as a column or a vector of any dtype."""

    def __init__(self, packed: Stored, start: int, like: Tensor) -> None:
        super().__init__(like, [packed])
        self._start = start

    def _read(self, box: Box, out: Tensor) -> None:
        (first, count), size = box[0], self.dtype.itemsize
        values = self.origins[0].get(((self._start + first * size, count * size),))
        out.copy_(values.view(self.dtype).view(out.shape))


def _linear_as_saved(
    name: str, packed: Stored, scheme: FourBit, storage: torch.dtype
) -> dict[str, Stored]:
    """The tensors that bitsandbytes saves for a linear layer's weight."""
    found: dict[str, Stored] = {}
    for field, start in scheme.spans():
        like = torch.empty(field.numel, dtype=field.dtype, device="meta")
        if field.name == "codes":
            found[name] = _Part(packed, start, like.view(storage).view(-1, 1))
        else:
            found[f"{name}.{field.name}"] = _Part(packed, start, like)
    state: dict[str, Any] = {"quant_type": scheme.quant_type, "blocksize": scheme.blocksize}
    state |= {"dtype": checks.dtype_name(scheme.dtype), "shape": scheme.shape}
    if scheme.is_nested:
        state |= {"nested_blocksize": NESTED_BLOCK, "nested_dtype": "float32"}
        state["nested_offset"] = found.pop(f"{name}.nested_offset").get().item()
    text = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8, device="cpu")
    return found | {f"{name}{files.STATE}{scheme.quant_type}": InMemoryTensor(text)}


def _weights(model: nn.Module) -> Iterator[tuple[str, Any, str, Any]]:
    """Of each quantized weight, its module's prefix, that module, its name and its scheme."""
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}.".replace(f"{_private.COMPILED}.", "") if path else ""
        for name, scheme in modules.schemes_of(module).items():
            yield prefix, module, name, scheme


def as_saved(model: nn.Module, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """With bitsandbytes' own tensors in place of each weight's bytes."""
    tensors = dict(tensors)
    for prefix, module, name, scheme in _weights(model):
        own = prefix + name
        if not packing.is_a(module, "bitsandbytes.", "Linear4bit"):
            raise ValueError(
                f"{own} is quantized as {scheme.label}, which cannot be exported. "
                "Export a PEFT adapter, or use shardwise.save."
            )
        del tensors[prefix + modules.marker(name, scheme)]
        tensors |= _linear_as_saved(own, tensors[own], scheme, module.quant_storage)
    return tensors


def from_saved(model: nn.Module, tensors: dict[str, Any], label: str) -> dict[str, Any]:
    """Undo `as_saved`. Another scheme's bytes are refused, even where names need not match."""
    tensors = dict(tensors)
    states = {key.partition(files.STATE)[0]: key for key in tensors if files.STATE in key}
    for prefix, _, name, scheme in _weights(model):
        own, marker = prefix + name, prefix + modules.marker(name, scheme)
        theirs = re.sub(r"parametrizations\.(\w+)\.original$", r"\1", own)
        if theirs in states:
            packed = tensors[own] = files.take(tensors, states[theirs])
            if (packed.scheme.label, packed.scheme.shape) == (scheme.label, scheme.shape):
                tensors[marker] = InMemoryTensor(torch.zeros(1, dtype=torch.uint8, device="cpu"))
        if own in tensors and marker not in tensors:
            raise MismatchError(
                f"{label} does not have {own} as the model does, in {scheme.label} with the shape "
                f"{list(scheme.shape)}. Build and quantize the model as it was when saved."
            )
    return tensors


def state_as_saved(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """`as_saved` for a state dict of full tensors."""
    stored: dict[str, Stored] = {
        name: InMemoryTensor(each) for name, each in state.items() if isinstance(each, Tensor)
    }
    others = {name: each for name, each in state.items() if name not in stored}
    saved = as_saved(model, stored).items()
    return others | {k: state[k] if v is stored.get(k) else v.get() for k, v in saved}


def without_quantizer(model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """With a quantizer, transformers' `save_pretrained` drops the state dict that it is given."""
    is_hidden = "hf_quantizer" in vars(model) and modules.has_quantized(model)
    return _patching.attributes(model, hf_quantizer=None) if is_hidden else contextlib.nullcontext()
