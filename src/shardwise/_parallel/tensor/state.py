"""What the hooks of one tensor-parallel model share."""

from dataclasses import dataclass, replace
from typing import Any

from shardwise._comm.communicator import Axis
from shardwise._comm.mesh import ParallelMesh

TENSOR = "tensor"


@dataclass(eq=False)
class TensorState:
    mesh: ParallelMesh
    is_planned: bool = False
    """Whether the styles' hooks are from a `tensor_plan`, so that they can be switched off."""
    is_off: bool = False
    """Inside `gathered`, where the model has full weights."""
    uneven_dims: tuple[int, ...] = ()
    """Those along which some activation has been split unevenly."""
    drops_layers: bool = False

    @property
    def axis(self) -> Axis:
        return self.mesh.axes[TENSOR]

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorState":
        """A copy of a model has shards, even if it is made inside `gathered`."""
        return replace(self, is_off=False)
