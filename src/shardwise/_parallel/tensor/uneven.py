"""Activations that the tensor axis does not divide.

Torch's styles take a plain tensor for one of several equal parts. Where the parts differ, these
hooks hand the style a DTensor of the true size instead.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Shard

from shardwise._comm.mesh import from_local
from shardwise._parallel.tensor.state import TensorState

Layouts = dict[int | str, tuple[Placement | None, Placement | None]]
"""For a position or a keyword: how the style takes that tensor, and how it hands on a plain one."""


def _as_dtensor(part: Tensor, dim: int, length: int, state: TensorState) -> DTensor:
    shape = (*part.shape[:dim], length, *part.shape[dim + 1 :])
    return from_local(part, state.mesh.model_mesh, (Shard(dim),), shape)


class _Width:
    def __init__(self, state: TensorState) -> None:
        self.state = state

    def __call__(self, module: Any, args: Any) -> Any:
        part = args[0] if args else None
        if part is None or isinstance(part, DTensor) or part.size(-1) == module.in_features:
            return None
        return (_as_dtensor(part, part.dim() - 1, module.in_features, self.state), *args[1:])


def attach_to_rowwise(module: Any, state: TensorState) -> None:
    """Its weight says how wide its input is."""
    if module.in_features % state.axis.ranks:
        module.register_forward_pre_hook(_Width(state), prepend=True)


class _Lengths:
    """Nothing says how long a sequence is. Once one has been uneven, the ranks add up theirs."""

    def __init__(self, layouts: Layouts, state: TensorState) -> None:
        self.layouts, self.state = layouts, state

    def _sized(self, key: int | str, value: Any) -> Any:
        if key not in self.layouts or not isinstance(value, Tensor):
            return value
        (taken, handed), state = self.layouts[key], self.state
        if isinstance(taken, Shard) and not isinstance(value, DTensor):
            dim = taken.dim % value.dim()
            if dim in state.uneven_dims:
                length = torch.tensor(value.size(dim), device=value.device)
                dist.all_reduce(length, group=state.axis.group())
                value = _as_dtensor(value, dim, int(length), state)
            elif handed is None or getattr(handed, "dim", dim) % value.dim() == dim:
                return value
        if isinstance(handed, Shard):
            dim = handed.dim % value.dim()
            if dim not in state.uneven_dims and value.size(dim) % state.axis.ranks:
                state.uneven_dims = (*state.uneven_dims, dim)
        return value

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        sized = tuple(self._sized(index, each) for index, each in enumerate(args))
        return sized, {key: self._sized(key, each) for key, each in kwargs.items()}

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if type(output) is tuple:
            return tuple(self._sized(index, each) for index, each in enumerate(output))
        return self._sized(0, output)


def _pairs(taken: Any, handed: Any, *, is_local: bool) -> Layouts:
    taken, handed = (
        e if isinstance(e, dict) else dict(enumerate(e or ())) for e in (taken, handed)
    )
    pairs = {k: (taken.get(k), handed.get(k) if is_local else None) for k in (*taken, *handed)}
    return {k: v for k, v in pairs.items() if isinstance(v[0], Shard) or isinstance(v[1], Shard)}


def _layouts(style: Any) -> tuple[Layouts, Layouts]:
    """Of the inputs and the outputs, as far as the style has the attributes of torch's own."""
    if hasattr(style, "prepare_module_input"):
        return _layouts(style.prepare_module_input)[0], _layouts(style.prepare_module_output)[1]
    own, is_local = vars(style), getattr(style, "use_local_output", False)
    if "input_kwarg_layouts" in own:
        inputs = _pairs(own["input_layouts"], own["desired_input_layouts"], is_local=is_local)
        named = (own["input_kwarg_layouts"], own["desired_input_kwarg_layouts"])
        return inputs | _pairs(*named, is_local=is_local), {}
    if "desired_output_layouts" in own:
        return {}, _pairs(own["output_layouts"], own["desired_output_layouts"], is_local=is_local)
    inputs, outputs = (own.get(f"{e}_layouts", own.get("sequence_sharding")) for e in _SIDES)
    return _pairs(inputs, (), is_local=False), _pairs((), outputs, is_local=is_local)


_SIDES = ("input", "output")


def _not_widths(layouts: Layouts) -> Layouts:
    return {k: v for k, v in layouts.items() if Shard(-1) not in v}


def takes_parts(style: Any) -> bool:
    """Whether a model with this style may take another part of its batch on each rank."""
    return not isinstance(style, str) and any(
        v[0] for v in _not_widths(_layouts(style)[0]).values()
    )


def attach_for_style(module: nn.Module, style: Any, state: TensorState) -> None:
    inputs, outputs = _layouts(style)
    if isinstance(module, nn.Linear):
        inputs = _not_widths(inputs)
        if module.out_features % state.axis.ranks == 0:
            outputs = _not_widths(outputs)
    if inputs:
        hook = _Lengths(inputs, state).before
        module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    if outputs:
        module.register_forward_hook(_Lengths(outputs, state).after, prepend=True)
