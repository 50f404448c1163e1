"""The tensor that a constructor gets under `deferred_init`, with recorded steps and no memory."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._deferred import replay
from shardwise._deferred.graph import Step, Storage, View

_STORAGE = "shardwise_deferred"
_DATA: Any = vars(Tensor.__base__)["data"]


class DeferredTensor(Tensor):
    """A meta tensor that reports a real device, since initialisers skip meta tensors.

    Its `Storage` is an attribute of its meta storage, so torch itself tracks which tensors alias.
    `recording.py` gives it its `__torch_dispatch__`.
    """

    __torch_function__ = _private.NO_TORCH_FUNCTION

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, DeferredTensor):
            _DATA.__set__(self, value)
        elif value.is_meta or _private.is_wrapper_subclass(value):
            refuse("Assigning a meta tensor or a DTensor to .data", "Assign a new nn.Parameter")
        else:
            become(self, value)  # The two share their memory from here on.

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """As torch does it: a parameter is cloned, and other tensors keep sharing their storage."""
        if isinstance(self, nn.Parameter):
            return nn.Parameter(self.detach().clone(), self.requires_grad)
        view = view_of(self)
        if id(view.storage) not in memo:
            with _private.hidden():
                data = torch.empty(0, dtype=torch.uint8, device="meta").set_(self.untyped_storage())
                flat = wrap(data, view.storage.device)
            memo[id(view.storage)] = flat.clone()
        with _private.hidden():
            new = wrap(view.over(memo[id(view.storage)].untyped_storage()), view.storage.device)
        vars(new).update(copy.deepcopy(vars(self), memo))
        return new.requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredTensor(size={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return repr(self) if self.dim() else format(self.item(), spec)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse("Pickling a tensor", "Pass the model to shardwise.shard, then use shardwise.save")

    def numpy(self, *, force: bool = False) -> Any:
        """Return a read-only array, since an edit to it could not be recorded."""
        with _private.hidden():
            array = replay.read(view_of(self)).numpy(force=force)
        array.flags.writeable = False
        return array


def _reading(name: str) -> Callable[..., Any]:
    def method(tensor: DeferredTensor) -> Any:
        with _private.hidden():
            return getattr(replay.read(view_of(tensor)), name)()

    return method


def _refusing(name: str) -> Callable[..., Any]:
    return lambda *_, **__: refuse(f"Tensor.{name}", "Use torch's operators instead")


# These reach a tensor's memory without an operator, or while torch has switched dispatch off.
for _name in ("tolist", "__float__", "__int__", "__index__", "__complex__"):
    setattr(DeferredTensor, _name, _reading(_name))
for _name in ("apply_", "map_", "map2_", "__dlpack__"):
    setattr(DeferredTensor, _name, _refusing(_name))


def refuse(what: str, cure: str) -> NoReturn:
    raise RuntimeError(
        f"{what} is not supported for a tensor from shardwise.deferred_init(), which has no "
        f"memory until its model is sharded. {cure}."
    )


def storage_of(tensor: Tensor) -> Storage | None:
    return getattr(tensor.untyped_storage(), _STORAGE, None)


def view_of(tensor: Tensor) -> View:
    """Return the `View` of a deferred tensor, or of a meta tensor that shares its storage."""
    storage = storage_of(tensor)
    assert storage is not None
    return View.of(tensor, storage)


def wrap(meta: Tensor, device: torch.device) -> DeferredTensor:
    """Make a meta tensor deferred. A view of a deferred tensor keeps its base's device."""
    memory = meta.untyped_storage()
    if storage_of(meta) is None:
        setattr(memory, _STORAGE, Storage(memory.nbytes(), device))
    return _private.posing_as_real(DeferredTensor, meta)


def constant(value: Tensor) -> DeferredTensor:
    """Return a deferred tensor that holds a copy of a real tensor's current values."""
    with _private.hidden():
        kept = value.detach().clone()
        meta = torch.empty_strided(kept.shape, kept.stride(), dtype=kept.dtype, device="meta")
        tensor = wrap(meta, kept.device)
    view = view_of(tensor)
    view.storage.writes.append(Step(torch.clone, ((kept,), {}), [], [view]))
    return tensor


def become(tensor: Tensor, value: Tensor) -> None:
    """Turn a deferred tensor into a plain one in place, so that every reference to it holds."""
    plain = value.detach()
    if isinstance(tensor, nn.Parameter):
        plain = nn.Parameter(plain, tensor.requires_grad)
        del vars(tensor)[_private.IS_PARAMETER]
    elif tensor.is_leaf:
        plain.requires_grad_(tensor.requires_grad)
    _private.swap_contents(tensor, plain)
