"""Giving values to a model from `deferred_init`, one tensor at a time.

Rank 0 replays each tensor and broadcasts it. So all ranks get its values, as for a real model, also
where the constructor took them from NumPy, from a file or from Python's `random`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from shardwise._deferred import generators, replay
from shardwise._deferred.tensor import DeferredTensor, become, view_of
from shardwise._engine.runtime import Runtime
from shardwise._setup import meta_attributes, same_model
from shardwise._setup.options import ShardOptions
from shardwise._spec.inventory import Entry, Inventory


def note_extras(found: Inventory) -> None:
    """List the deferred tensors that are not sharded or moved: attributes, and ignored ones."""
    known = {id(entry.tensor) for entry in found.entries}
    own = list(meta_attributes.registered(found.modules))
    if not any(isinstance(tensor, DeferredTensor) for _, tensor in own):
        return
    # A parameter in a list may belong to an outer module, which is sharded later.
    loose = meta_attributes.tensors_of(found.modules)
    for name, tensor in (*own, *(e for e in loose if not isinstance(e[1], nn.Parameter))):
        if isinstance(tensor, DeferredTensor) and id(tensor) not in known:
            known.add(id(tensor))
            found.extras.append(Entry(name, tensor, [], is_deferred=True))


def replayed(
    runtime: Runtime, found: Inventory, options: ShardOptions
) -> Iterator[tuple[Entry, Tensor]]:
    """The full value of each deferred tensor. The model is left as it was."""
    comm = runtime.comm
    entries = [entry for entry in (*found.entries, *found.extras) if entry.is_deferred]
    if entries and comm.device.type == "cpu":
        with same_model.together(runtime):
            generators.catch_up_all()
    for entry in entries:
        with same_model.together(runtime) as vote:
            if comm.rank == 0:
                full, vote.union["unset"] = _value_of(entry, comm.device)
            else:
                full = torch.empty(entry.tensor.shape, dtype=entry.tensor.dtype, device=comm.device)
        if vote.union["unset"]:
            entry.doubt = "was made as an empty tensor, and the constructor does not fill it"
        options.mesh.broadcast(full, f"the first rank's {entry.name}")
        yield entry, full
        del full
    if entries:
        generators.forget_all()


def _value_of(entry: Entry, device: torch.device) -> tuple[Tensor, int]:
    """And whether it is a parameter with elements that were never set."""
    view = view_of(entry.tensor)
    try:
        full = replay.value_of(view, device).to(device).resolve_conj().resolve_neg().contiguous()
    except Exception as error:
        raise RuntimeError(
            f"Replaying the constructor for {entry.name} failed: {error}. If the model can be "
            "built without deferred_init(), set that tensor after sharding instead."
        ) from error
    if full.untyped_storage().nbytes() > full.nbytes:
        full = full.clone()  # A slice would keep all of its base alive.
    if not full.is_floating_point() or not replay.starts_empty(view):
        return full, 0
    unset = full.isnan()
    return full.masked_fill_(unset, 0), int(entry.is_parameter and bool(unset.any()))


def make_plain(found: Inventory, values: dict[Entry, Tensor]) -> None:
    """Leave no deferred tensor in the model. A parameter becomes a meta one, until it is placed."""
    for entry in found.extras:
        become(entry.tensor, values.pop(entry).to(entry.tensor.device))
    for entry in found.entries:
        old = entry.tensor
        if isinstance(old, DeferredTensor):
            if not entry.is_parameter and entry in values:
                become(old, values[entry])
            else:
                become(old, torch.empty(old.shape, dtype=old.dtype, device="meta"))
