"""Giving `torch.save` and safetensors full tensors in place of shards, on one rank or on all."""

import inspect
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._comm.mesh import is_replicated
from shardwise._eager import alone, lineage_checks, views
from shardwise._eager.meshes import use_of
from shardwise._eager.operators import Kind, Operator
from shardwise._text import size
from shardwise._weights.shard_tensor import Lineage, ShardTensor, lineage_of, marked, tags_of

_SAVE = Operator("saving", Kind.OTHER, 3)
_SPARE = 0.05
"""The share of the host's memory that a save leaves free."""

_copies: "weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Lineage, object]]" = (
    weakref.WeakKeyDictionary()
)
"""The full copies that a save still holds, so that tied weights stay tied in its file."""


def full_on_host(tensor: Tensor) -> Tensor:
    """A plain copy. The device holds it only for a moment, and only if all ranks ask for it."""
    use, lineage = use_of(tensor), lineage_of(tensor)
    with _private.no_subclass_torch_function():
        views.refresh(_SAVE, [tensor])
        holdings = None if use is None else use.runtime.lone.holdings
        state = (lineage.value, tensor.dtype, tensor.shape, holdings and holdings.epoch)
        for storage, known in list(_copies.items()):
            if known[0] is lineage and known[1] == state:
                return (
                    torch.empty(0, dtype=tensor.dtype, device="cpu")
                    .set_(storage)
                    .view(tensor.shape)
                )
        _check_room(tensor.numel() * tensor.itemsize, lineage_checks.name_of([tensor]))
        sharded = [] if is_replicated(tensor) else [tensor]
        with lineage_checks.in_turn(sharded):
            is_alone = lineage_checks.agree_to_read(_SAVE, sharded)
            full = alone.read_to_host(tensor) if is_alone else views.gathered(tensor)
        with _private.hidden():
            if not is_alone:
                full = torch.empty(full.shape, dtype=full.dtype, device="cpu").copy_(full)
    _copies[full.untyped_storage()] = (lineage, state)
    return full


def _check_room(nbytes: int, name: str) -> None:
    """Running out would have the kernel kill a rank, without a word."""
    free, total = _host_memory()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # They may all be saving.
    if free - nbytes * ranks < _SPARE * total:
        raise MemoryError(
            f"Saving {name} would leave this host with too little memory: {size(free)} are free. "
            "torch.save and safetensors hold all tensors at once, on each rank that calls them. "
            "Use shardwise.save or shardwise.export on every rank, which write a piece at a time."
        )


def _host_memory() -> tuple[int, int]:
    """The bytes that are free, and all, within a container's limit if there is one."""
    import psutil

    memory = psutil.virtual_memory()
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        used = int(Path("/sys/fs/cgroup/memory.stat").read_text().split("anon ", 1)[1].split()[0])
    except (OSError, ValueError, IndexError):
        return memory.available, memory.total
    return min(memory.available, limit - used), min(memory.total, limit)


def with_full_tensors(state: Mapping[str, Any]) -> dict[str, Any]:
    return {k: full_on_host(v) if isinstance(v, ShardTensor) else v for k, v in state.items()}


def read_ahead(saved: Any) -> list[Tensor]:
    """The full copies that pickling `saved` will need. While they are held, it reads no others."""
    pending, seen, copies = [saved], set[int](), []
    while pending:
        each = pending.pop()
        if isinstance(each, ShardTensor) and not _stays_a_shard(each):
            copies.append(full_on_host(each))
        elif isinstance(each, (dict, list, tuple)) and id(each) not in seen:
            seen.add(id(each))
            pending += reversed(each.values() if isinstance(each, dict) else each)
    return copies


def reduce_ex(tensor: ShardTensor, protocol: Any) -> Any:
    """What a pickle holds of a sharded tensor."""
    if _stays_a_shard(tensor):
        return tensor.pickled_as_shard(protocol)
    full = full_on_host(tensor)
    if isinstance(tensor, nn.Parameter):
        full = nn.Parameter(full, tensor.requires_grad)
    vars(full).update({k: v for k, v in tags_of(tensor).items() if k != _private.IS_PARAMETER})
    return full.requires_grad_(tensor.requires_grad).__reduce_ex__(protocol)


def _stays_a_shard(tensor: ShardTensor) -> bool:
    """Under `shardwise.fsdp`, as under FSDP2, and in torch's distributed checkpoints."""
    use, weight = use_of(tensor), lineage_checks.weight_behind(tensor)
    if use is None or tensor.is_meta or (use.as_fsdp if weight is None else weight.unit.as_fsdp):
        return True
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint"):
            return True
        frame = frame.f_back
    return False


def shallow_copy(tensor: ShardTensor) -> Tensor:
    """`copy.copy` would go through `reduce_ex`."""
    new = marked(tensor.detach().requires_grad_(tensor.requires_grad))
    vars(new).update(vars(tensor))
    return new
