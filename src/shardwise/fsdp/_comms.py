"""Transports whose collectives or memory the user supplies."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _private
from shardwise._comm.communicator import Communicator
from shardwise._comm.pool import Pool
from shardwise._comm.transport import CollectiveTransport, Transport


class Custom(CollectiveTransport):
    """Calls an object with torch's `AllGather` or `ReduceScatter` interface."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, comm: Any) -> None:
        if not callable(comm) or not hasattr(comm, "allocate"):
            raise ValueError(f"{comm!r} is not a collective: it needs `allocate` and `__call__`.")
        self._comm = comm
        super().__init__(
            group, Pool(device, lambda n: comm.allocate((n,), dtype=torch.uint8, device=device))
        )

    def all_gather(self, blocks: Sequence[Tensor]) -> list[Any]:
        return [
            self._comm(
                output_tensor=block.view(-1),
                input_tensor=block[self.rank],
                group=self.group,
                async_op=True,
            )
            for block in blocks
        ]

    def _reduce_scatter(self, total: Tensor, parts: Tensor) -> Any:
        return self._comm(
            output_tensor=total,
            input_tensor=parts,
            group=self.group,
            op=dist.ReduceOp.SUM,
            async_op=True,
        )


class CustomSum(CollectiveTransport):
    """Calls an object with torch's `AllReduce` interface, or `dist.all_reduce` for `None`."""

    def __init__(self, replaced: Transport, comm: Any) -> None:
        super().__init__(replaced.group, replaced.pool)
        self._comm = comm or dist.all_reduce

    @functools.cached_property
    def route(self) -> tuple[Any, ...]:
        return type(self), id(self.group), id(self.pool), id(self._comm)

    def all_reduce(self, tensor: Tensor) -> list[Any]:
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return [self._comm(tensor=tensor, group=self.group, op=dist.ReduceOp.SUM, async_op=True)]


def backend_pool(comm: Communicator, group: dist.ProcessGroup) -> Pool:
    """Memory from the backend's own allocator, if it has one."""
    backend = _private.backend_of(group, comm.device)
    if not backend.supports_tensor_alloc(comm.device):
        return comm.pool
    return comm.named_pool(
        f"backend {group.group_name}",
        lambda n: backend.allocate_tensor(n, dtype=torch.uint8, device=comm.device),
    )


def symmetric_pool(comm: Communicator, group: dist.ProcessGroup) -> Pool:
    if comm.backend != "nccl":
        raise RuntimeError(
            f"Symmetric memory needs the NCCL backend, and this model uses {comm.backend}. "
            "Leave out set_symm_mem_for_comm()."
        )
    return comm.named_pool(
        f"symmetric {group.group_name}", lambda n: _private.symmetric_empty(n, comm.device, group)
    )
