"""Casting a model's floating-point arguments where they meet its weights, and no earlier.

A label or a timestep must keep its value, and features must reach bf16 before a product or a saved
activation. `torch.autocast` does the first, but keeps residual streams and norms in fp32. So
`CastMode` follows the tensors that are not in the compute dtype, which are of two kinds:

- *Exact*: an argument, or what is computed from arguments alone, such as `sin(t * frequencies)`.
  It is cast only for a product, a norm or a weight.
- *Widened*: what torch's promotion makes of an exact tensor and an activation, such as `x + f(x)`
  or `prediction - label`. It is also cast for the next layer, nonlinearity or activation. A loss
  that is computed from it stays in fp32.

The mode is on only in calls that have such arguments, so a language model never pays for it.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise import _private
from shardwise._engine.runtime import weight_in_use
from shardwise._weights.shard_tensor import ShardTensor

_PRODUCTS = frozenset({
    *("linear", "bilinear", "matmul", "rmatmul", "mm", "bmm", "mv", "dot", "inner", "einsum"),
    *("addmm", "addbmm", "baddbmm", "addmv", "addr", "tensordot", "linalg_multi_dot", "prelu"),
    *(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)),
    *("scaled_dot_product_attention", "multi_head_attention_forward", "embedding_bag"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell"),
    *("rnn_tanh_cell", "rnn_relu_cell"),
})  # fmt: skip
_NORMS = frozenset({"layer_norm", "group_norm", "rms_norm", "batch_norm", "instance_norm"})
_NONLINEARITIES = _NORMS | {
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "glu"),
    *("tanh", "sigmoid", "hardtanh", "hardswish", "softmax", "dropout", "dropout2d"),
    *(f"{kind}_pool{dims}d" for kind in ("max", "avg") for dims in (1, 2, 3)),
}
"""Those that save a tensor of the input's size, and that losses are not made of."""
_LOSSES = frozenset({"binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"})
_IN_PLACE = frozenset({"setitem", "iadd", "isub", "imul", "idiv", "itruediv"})
_AUTOGRAD = frozenset({"backward", "grad"})
_SHAPED_AS = frozenset({"view_as", "reshape_as", "expand_as"})
_PUTS = frozenset({"setitem", "index_put", "index_add", "index_copy", "masked_scatter", "scatter"})


@dataclass(slots=True)
class _Mark:
    tensor: "weakref.ref[Tensor]"
    dtype: torch.dtype
    """That of the computation."""
    is_exact: bool
    copy: "weakref.ref[Tensor] | None" = None
    """In that dtype. All products share it, so autograd saves only one."""
    version: int = 0
    """The tensor's, when the copy was made."""


_marks: dict[int, _Mark] = {}
"""By the tensor's id. Marks last as long as their tensors, so that recomputation finds them."""
_modes: "weakref.WeakSet[CastMode]" = weakref.WeakSet()
"""Those of running calls, and of graphs that may yet run backward."""


def mark(tensor: Tensor, dtype: torch.dtype, *, is_exact: bool) -> None:
    key, forget = id(tensor), _marks.pop
    _marks[key] = _Mark(weakref.ref(tensor, lambda _: forget(key, None)), dtype, is_exact)


def has_marks() -> bool:
    return bool(_marks)


def is_marked(value: object) -> bool:
    return id(value) in _marks


def is_exact(value: object) -> bool:
    return (found := _marks.get(id(value))) is not None and found.is_exact


def is_widened(value: object) -> bool:
    return (found := _marks.get(id(value))) is not None and not found.is_exact


def is_castable(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype.itemsize > 1


def is_per_sample(tensor: Tensor) -> bool:
    """Whether it has at most one number for each row, as labels and timesteps do."""
    return all(size == 1 for size in tensor.shape[1:])


def narrowed(tensor: Tensor) -> Tensor:
    """A marked tensor, in the compute dtype."""
    found = _marks[id(tensor)]
    copy = None if found.copy is None else found.copy()
    version = _private.version(tensor)
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    if (
        copy is not None
        and not (copy.is_inference() or _private.version(copy))
        and (found.version, copy.requires_grad) == (version, needs_grad)
    ):
        return copy
    copy = tensor.to(dtype=found.dtype, copy=False)
    found.copy, found.version = weakref.ref(copy), version
    return copy


def _dtype_of(tensor: Tensor) -> torch.dtype:
    """In backward a shard reports its own dtype, and is gathered in the compute dtype."""
    weight = weight_in_use(tensor) if type(tensor) is ShardTensor else None
    return tensor.dtype if weight is None else weight.dtype


def _operands(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    found: list[Any] = []
    for each in (*args, *kwargs.values()) if kwargs else args:
        if type(each) in (list, tuple):
            found += each
        else:
            found.append(each)
    return found


def _call_with(convert: Callable[[Any], Any], func: Any, args: Any, kwargs: Any) -> Any:
    """An operator that edits a converted operand, as a custom one may, edits the original too."""
    copies: list[tuple[Tensor, Tensor, int]] = []

    def one(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)([one(each) for each in value])
        new = convert(value)
        if new is not value and not torch.compiler.is_compiling():
            copies.append((value, new, _private.version(new)))
        return new

    result = func(*[one(each) for each in args], **{key: one(v) for key, v in kwargs.items()})
    for original, copy, version in copies:
        if _private.version(copy) != version:
            original.copy_(copy)
    return result


@_private.constant_when_compiled
def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return name[2:-2] if name.startswith("__") else name


def _written(name: str, args: Any, kwargs: Any) -> Any:
    """The operand that the operation edits, which a copy cannot stand for."""
    if args and (name.endswith("_") or name in _IN_PLACE or kwargs.get("inplace")):
        return args[0]
    return kwargs.get("out")


def _is_among(tensor: Tensor, given: Any) -> bool:
    return any(tensor is each for each in (given if type(given) in (list, tuple) else [given]))


def _is_loss(name: str) -> bool:
    return name.endswith("_loss") or name in _LOSSES


def _refuses_dtypes(error: RuntimeError, func: Any, args: Any, kwargs: Any) -> bool:
    """Whether the error may be torch's complaint about two dtypes. Those about shards are ours."""
    name = _name_of(func)
    on_shards = isinstance(_written(name, args, kwargs), ShardTensor) or any(
        type(each) is ShardTensor and not weight_in_use(each) for each in _operands(args, kwargs)
    )
    return "type" in str(error).lower() and name not in _AUTOGRAD and not on_shards


def _promoted(func: Any, args: Any, kwargs: Any, floats: list[Tensor]) -> Any:
    """Torch's losses want one dtype, in backward if not before."""
    wide = torch.float32
    for each in floats:
        wide = torch.promote_types(wide, each.dtype)
    return _call_with(lambda x: x.to(wide) if is_castable(x) else x, func, args, kwargs)


class CastMode(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        _modes.add(self)

    def keep_for(self, outputs: Iterable[Tensor]) -> None:
        """Their backward may recompute, or run a custom Function that saved an exact tensor."""
        for each in outputs:
            if (node := _private.node_of(_private.below_transforms(each))) is not None:
                node.metadata["shardwise_casts"] = self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return self._traced(func, args, kwargs)
        operands = _operands(args, kwargs)
        try:
            if _marks.keys().isdisjoint(map(id, operands)):
                return func(*args, **kwargs)
            return _on_marked(func, args, kwargs, operands)
        except RuntimeError as error:
            # No list has every operation that refuses two dtypes.
            floats = [each for each in operands if is_castable(each)]
            if not _refuses_dtypes(error, func, args, kwargs) or not self._is_mixed(floats):
                raise
        return self._in_one_dtype(func, args, kwargs, floats)

    def _is_mixed(self, floats: list[Tensor]) -> bool:
        own = [_dtype_of(each) == self.dtype for each in floats]
        return any(own) and not all(own)

    def _in_one_dtype(self, func: Any, args: Any, kwargs: Any, floats: list[Tensor]) -> Any:
        name = _name_of(func)
        if _is_loss(name):
            return _promoted(func, args, kwargs, floats)
        written = _written(name, args, kwargs)
        dtype = written.dtype if is_castable(written) else self.dtype
        return _call_with(lambda x: x.to(dtype) if is_castable(x) else x, func, args, kwargs)

    def _traced(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The compiler cannot follow marks or retry. It fuses the elementwise work anyway."""
        name = _name_of(func)
        if name in _PRODUCTS or name in _NORMS or name.rstrip("_") in _PUTS or _is_loss(name):
            floats = [each for each in _operands(args, kwargs) if is_castable(each)]
            has_wide_weights = name in _NORMS and floats[0].dtype == self.dtype
            if self._is_mixed(floats) and not has_wide_weights:
                return self._in_one_dtype(func, args, kwargs, floats)
        return func(*args, **kwargs)


def _on_marked(func: Any, args: Any, kwargs: Any, operands: list[Any]) -> Any:
    name = _name_of(func)
    floats = [each for each in operands if is_castable(each)]
    dtype = next(_marks[id(each)].dtype for each in operands if id(each) in _marks)
    if name in _AUTOGRAD:
        return func(*args, **kwargs)
    if name in _SHAPED_AS or name == "broadcast_tensors":
        return _reshaped(func(*args, **kwargs), operands)
    if _is_loss(name):
        return _promoted(func, args, kwargs, floats)
    if name == "to" and len(operands) == 2 and operands[1] is dtype and is_marked(args[0]):
        return narrowed(args[0])
    written = _written(name, args, kwargs)
    due = _due(name, [each for each in floats if not _is_among(each, written)], dtype)

    def convert(value: Any) -> Any:
        if id(value) not in due:
            return value
        if name != "softmax":
            return narrowed(value)
        # The least fp32 number, which masks add, would become -inf, and a masked row NaN.
        copy = value.to(dtype)
        copy.detach().clamp_min_(torch.finfo(dtype).min)
        return copy

    result = _call_with(convert, func, args, kwargs) if due else func(*args, **kwargs)
    if is_widened(result) and name in ("float", "to") and _names_a_dtype(name, operands):
        return result.view_as(result)  # The model asks for fp32, so it is no longer followed.
    _mark_results(name, result, written, floats, due, dtype)
    return result


def _reshaped(result: Any, operands: list[Any]) -> Any:
    """Each result has the values of one operand, as in `labels.view_as(prediction)`."""
    results = result if isinstance(result, (list, tuple)) else [result]
    for new, old in zip(results, operands, strict=False):
        if new is not old and (found := _marks.get(id(old))) is not None:
            mark(new, found.dtype, is_exact=found.is_exact)
    return result


def _names_a_dtype(name: str, operands: list[Any]) -> bool:
    return name == "float" or any(isinstance(each, torch.dtype) for each in operands)


def _due(name: str, floats: list[Tensor], dtype: torch.dtype) -> set[int]:
    """The ids of the operands that are cast for this operation."""
    narrow = [each for each in floats if _dtype_of(each) == dtype]
    marked = [each for each in (floats[:1] if name in _NORMS else floats) if is_marked(each)]
    if narrow and (name in _PRODUCTS or name in _NORMS):
        return set(map(id, marked))
    due = {id(e) for e in marked if is_widened(e) and (narrow or name in _NONLINEARITIES)}
    if any(isinstance(each, nn.Parameter) for each in narrow):
        due.update(id(each) for each in marked if not is_per_sample(each))
    return due


def _mark_results(
    name: str, result: Any, written: Any, floats: list[Tensor], due: set[int], dtype: torch.dtype
) -> None:
    own = [each for each in floats if not is_marked(each) and _dtype_of(each) != dtype]
    is_exact_result = not due and len(own) + sum(map(is_exact, floats)) == len(floats)
    if name in _NORMS and any(isinstance(each, nn.Parameter) for each in own):
        is_exact_result = False
    elif any(each.requires_grad for each in own):
        return  # An activation that the model itself keeps in fp32.
    results = result if isinstance(result, (list, tuple)) else [result]
    new = [each for each in results if not _is_among(each, floats)]
    if is_marked(written) or is_exact_result:  # An fp32 buffer never counts as an activation.
        new.append(written)
    for each in new:
        if is_castable(each) and each.dtype != dtype and not isinstance(each, nn.Parameter):
            mark(each, dtype, is_exact=is_exact_result)


def is_on() -> bool:
    return any(type(each) is CastMode for each in _private.function_modes())


def switched_off() -> contextlib.AbstractContextManager[Any]:
    if type(_private.top_function_mode()) is CastMode:
        return _private.without_top_function_mode()
    return contextlib.nullcontext()


def in_backward() -> contextlib.AbstractContextManager[Any]:
    """The mode of a forward that this backward may belong to."""
    mode = next(iter(_modes), None) if _modes else None
    return contextlib.nullcontext() if mode is None or is_on() else mode


def around_backward(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with in_backward():
            return run_backward(*args, **kwargs)

    return run
