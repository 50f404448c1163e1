"""Giving each rank an accelerator of its own, which NCCL and its like require.

Ranks keep their current devices if those are distinct. A rank that is still on device 0, which
another rank has too, never chose one, and moves to `LOCAL_RANK`.

The ranks compare devices in the rendezvous store, with one key for each device. So each makes the
same few requests however many there are, and no rank outside the mesh has to take part.
"""

import contextlib
import os
import socket

import torch
import torch.distributed as dist

from shardwise._comm import barrier
from shardwise._comm.roll_call import name
from shardwise._comm.watchdog import Watchdog

_MASKS = ("VISIBLE_DEVICES", "VISIBLE_MODULES", "AFFINITY_MASK")
"""Suffixes of the variables that hide devices from a process, such as CUDA_VISIBLE_DEVICES."""


def take(
    store: dist.Store,
    members: list[int],
    rank: int,
    timeout: float,
    *,
    may_move: bool,
    is_whole_job: bool,
) -> None:
    """Set this rank's device, or raise on all `members`, who call this with a fresh `store`.

    `may_move` is false once this process has put shards on its current device.
    """
    watchdog = Watchdog(dist.PrefixStore("waiting", store), members, rank, timeout)
    identities, index = _identities(), torch.accelerator.current_device_index()
    local_rank = _local_rank()
    on_device, on_host = f"on-{identities[index]}", f"on-host-{socket.gethostname()}"

    def wait_for_all(step: str) -> None:
        barrier.wait(store, step, len(members), watchdog.patience.total_seconds())

    error = None
    with watchdog.waiting("the others to choose their devices"):
        store.add(on_device, 1)
        store.add(on_host, 1)
        wait_for_all("counted")
        is_shared = store.add(on_device, 0) > 1
        # With its neighbours outside the mesh, a rank has nothing to compare its device with.
        is_alone = store.add(on_host, 0) == 1 and not is_whole_job
        is_surplus = local_rank is not None and local_rank >= len(identities)
        if may_move and index == 0 and (is_shared or is_alone) and not is_surplus:
            index = local_rank or 0

        users = f"users-{identities[index]}"
        store.append(users, f"{rank} ")  # type: ignore[attr-defined]
        if len(store.get(users).split()) > 1:
            store.set("clash", users)
        wait_for_all("chosen")
        if store.check(["clash"]):
            clash = store.get("clash").decode()
            ranks = sorted(map(int, store.get(clash).split()))
            # Of the ranks on that device, the last is the likeliest to be one too many.
            if rank == ranks[-1]:
                store.set("error", _describe(ranks, index, len(identities), local_rank))
            wait_for_all("described")
            error = store.get("error").decode()
    if error is not None:
        # This process may host the store, and exit on the error. The others must read first.
        with contextlib.suppress(RuntimeError):
            wait_for_all("told")
        raise RuntimeError(error)
    torch.accelerator.set_device_index(index)


def _local_rank() -> int | None:
    text = os.environ.get("LOCAL_RANK", "")
    return int(text) if text.isdecimal() else None


def _identities() -> list[str]:
    """Return an id for each visible device, the same in all processes that use that device."""
    indices = range(torch.accelerator.device_count())
    properties = getattr(torch.get_device_module(), "get_device_properties", lambda index: None)
    uuids = [str(getattr(properties(index), "uuid", None) or "") for index in indices]
    # Some drivers report only zeros, or one UUID for all partitions of a card.
    if all(each.strip("0-") for each in uuids) and len(set(uuids)) == len(uuids):
        return uuids
    masks = sorted(item for item in os.environ.items() if item[0].endswith(_MASKS))
    return [f"{socket.gethostname()}-{masks}-{index}" for index in indices]


def _describe(ranks: list[int], index: int, count: int, local_rank: int | None) -> str:
    if local_rank is not None and local_rank >= count:
        cure = (
            f"Local rank {local_rank} has no device of its own: it sees {count}. Start torchrun "
            f"with --nproc-per-node {count}, or make more devices visible."
        )
    else:
        cure = (
            "Call torch.accelerator.set_device_index() with another device on each rank before "
            "sharding, or leave all on device 0 and set LOCAL_RANK, as torchrun does."
        )
    return (
        f"{name(ranks).capitalize()} are on the same device (number {index} of rank {ranks[-1]}, "
        f"on {socket.gethostname()}), but their backend needs one for each rank. {cure} To share "
        'a device, start the process group with init_process_group("gloo").'
    )
