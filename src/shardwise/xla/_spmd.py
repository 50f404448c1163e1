"""Everything that we ask of torch_xla, private APIs included."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise._spec.dims import SHARD, ParallelDims
from shardwise._spec.param_spec import ParamSpec

try:
    import torch_xla
except ModuleNotFoundError as error:
    if error.name != "torch_xla":
        raise
    raise ImportError(
        "shardwise.xla needs torch_xla, in the version of your torch: pip install torch-xla. On "
        "GPUs and CPUs, use shardwise.shard."
    ) from None
from torch_xla import runtime
from torch_xla.core import xla_model
from torch_xla.distributed import spmd

DEVICE = torch.device("xla")
_DATA_AXES = ("dcn", "data", "replicate")


@dataclass(frozen=True)
class Layout:
    mesh: Any
    data_axes: tuple[str, ...]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layout":
        return self

    def __reduce__(self) -> Any:
        raise RuntimeError(
            "A sharded model cannot be pickled: it would come back without its sharding. Use "
            "shardwise.save, or torch.save its state_dict()."
        )

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims.of_sizes(**{SHARD: self.mesh.shape()["fsdp"]})

    def dim_of(self, weight: Tensor) -> int | None:
        """The longest dim that the axis divides, since XLA would pad any other."""
        devices = self.dims[SHARD].size
        even = [dim for dim, size in enumerate(weight.shape) if size % devices == 0]
        return max(even, key=weight.size, default=None)

    def of_weight(self, spec: ParamSpec) -> Any:
        axes = ("fsdp" if dim == spec.split.dim else None for dim in range(len(spec.shape)))
        return self.mesh.get_op_sharding(tuple(axes))

    def of_batch(self, dims: int) -> Any:
        axes = self.data_axes if len(self.data_axes) > 1 else self.data_axes[0]
        return self.mesh.get_op_sharding((axes, *[None] * (dims - 1)))


def read_mesh(mesh: Any, extra_data_axis: str | None) -> Layout:
    if not runtime.is_spmd():
        raise RuntimeError(
            "XLA is not in SPMD mode. Call torch_xla.runtime.use_spmd() at the start of the "
            "program, before any tensor is on the device."
        )
    if mesh is None:
        mesh = spmd.get_global_mesh() or spmd.get_1d_mesh("fsdp")
    names = getattr(mesh, "axis_names", None) or ()
    if not isinstance(mesh, spmd.Mesh) or "fsdp" not in names:
        found = f"has the axes {names}" if isinstance(mesh, spmd.Mesh) else "is not torch_xla's"
        raise ValueError(
            f'The mesh {found}, and needs an axis named "fsdp". Pass one such as '
            'torch_xla.distributed.spmd.Mesh(range(n), (n, 1), ("fsdp", "tensor")).'
        )
    if extra_data_axis is not None and (extra_data_axis not in names or extra_data_axis == "fsdp"):
        raise ValueError(
            f"extra_data_axis={extra_data_axis!r} is not another axis of the mesh, which has "
            f"{names}. Name one of those, or leave it out."
        )
    extra = tuple(name for name in names if name in (*_DATA_AXES, extra_data_axis))
    return Layout(mesh, (*extra, "fsdp"))


def is_split(tensor: Tensor) -> bool:
    """Whatever has been computed with counts as replicated, so that mark says nothing."""
    spec = torch_xla._XLAC._get_xla_sharding_spec(tensor) if tensor.device.type == "xla" else ""
    return "devices" in spec or "manual" in spec


def sharding_of(tensor: Tensor) -> Any:
    return torch_xla._XLAC._get_xla_op_sharding(tensor)


def mark(tensor: Tensor, sharding: Any) -> None:
    """Unless it is split already."""
    if tensor.numel() and not is_split(tensor):
        torch_xla._XLAC._xla_mark_sharding(tensor, sharding)


def barrier(values: list[Any]) -> None:
    """Among the tensors that are on the device."""
    if tensors := [e for e in values if isinstance(e, Tensor) and e.device.type == "xla"]:
        xla_model.optimization_barrier_(tensors)


def as_now() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """For later: makes a context with the random numbers and the autocast of this moment."""
    seed = xla_model.get_rng_state()
    autocast = torch.get_autocast_dtype("xla"), torch.is_autocast_enabled("xla")

    @contextlib.contextmanager
    def again() -> Iterator[None]:
        with xla_model.fork_rng(), torch.autocast("xla", *autocast):
            xla_model.set_rng_state(seed)
            yield

    return again
