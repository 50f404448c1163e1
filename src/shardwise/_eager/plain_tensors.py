"""Replacements for two attributes of `torch.Tensor`, for calls that torch shows to no subclass.

- `plain.data = shard` would leave a tensor without memory. It gets the full values.
- `.data` and `.numpy()` of an unsharded weight, or of a view of one, let it be edited without
  moving its version counter. Such aliases are noted, so that their edits are kept.

For any other tensor, both do what they always do.
"""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._eager import assignment
from shardwise._weights import aliases
from shardwise._weights.replaced import ReplacedParameter, current
from shardwise._weights.shard_tensor import ShardTensor

_plain: Any = Tensor
_DATA, _NUMPY = _plain.data, _plain.numpy


class DataAttribute:
    @_private.opaque
    def __get__(self, tensor: Tensor | None, kind: type | None = None) -> Any:
        if tensor is None:
            return _DATA  # `__torch_function__` handlers compare with torch's own.
        alias = _DATA.__get__(tensor)
        if aliases.watchers:
            aliases.note_data(alias)
        return alias

    @_private.opaque
    def __set__(self, tensor: Tensor, value: Any) -> None:
        value = current(value)
        if isinstance(value, ShardTensor) and not isinstance(tensor, (DTensor, ReplacedParameter)):
            value = assignment.plain_copy(value)
        _DATA.__set__(tensor, value)


class NumpyAttribute:
    @_private.opaque
    def __get__(self, tensor: Tensor | None, kind: type | None = None) -> Any:
        if tensor is not None and aliases.watchers:
            aliases.note_numpy(tensor)
        return _NUMPY.__get__(tensor, kind)
