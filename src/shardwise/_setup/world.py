"""Starting the process group, reading a mesh, and finding the engine for its ranks."""

import atexit
import functools
import gc
import math
import os
import weakref
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardwise import _options, _private
from shardwise._comm import attempts, devices, gloo
from shardwise._comm.communicator import Communicator
from shardwise._eager import meshes
from shardwise._engine.runtime import Runtime

_world: Any = None
_to_stop: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()
_meshes: dict[Hashable, DeviceMesh] = {}
_runtimes: dict[tuple[Any, ...], Runtime] = {}
_on_own_devices: list[frozenset[int]] = []
"""The sets of ranks, each with this rank in it, that are known to have distinct devices."""


def _start() -> None:
    global _world
    has_chosen_devices = not dist.is_initialized() and _init_process_group()
    if _world is not dist.group.WORLD:
        _world = dist.group.WORLD
        _forget_earlier_world()
        _on_own_devices[:] = [frozenset(range(dist.get_world_size()))] * has_chosen_devices


def _forget_earlier_world() -> None:
    """After `destroy_process_group`, our groups keep their threads and sockets until freed."""
    had_engines = bool(_runtimes)
    _meshes.clear()
    _runtimes.clear()
    meshes.clear()
    if had_engines:
        gc.collect()  # An engine's parts refer to each other, and full collections are rare.


def shared_mesh(key: Hashable, make: Callable[[], DeviceMesh]) -> DeviceMesh:
    """`make()`, once for each key: torch keeps a mesh's groups until they are destroyed."""
    _start()
    for stale in [each for each, known in _meshes.items() if _is_destroyed(known)]:
        del _meshes[stale]
    if key not in _meshes:
        _meshes[key] = make()
    return _meshes[key]


def _is_destroyed(mesh: DeviceMesh) -> bool:
    try:
        for group in mesh.get_all_groups():
            dist.get_backend(group)
    except (RuntimeError, ValueError):
        return True
    return False


def _init_process_group() -> bool:
    """Returns whether it is for an accelerator, on which each rank then has its own device."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kind = "cpu" if accelerator is None else accelerator.type
    backend = dist.Backend.default_device_backend_map.get(kind, "gloo")
    options: dict[str, Any] = {}
    if (seconds := _options.timeout_seconds()) is not None:
        options["timeout"] = timedelta(seconds=seconds)
    seconds = seconds or dist.default_pg_timeout.total_seconds()
    store: dist.Store = dist.HashStore()
    rank, ranks = 0, 1
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        store, rank, ranks = next(dist.rendezvous("env://", **options))
        # The launcher's store may have the keys of an earlier attempt, or of an earlier group.
        tickets = dist.PrefixStore("shardwise-attempts", store)
        store = dist.PrefixStore(attempts.token(tickets, rank, ranks, seconds), store)
        gloo.rendezvous(dist.PrefixStore("shardwise-start", store), ranks, seconds)
    options |= {"store": store, "rank": rank, "world_size": ranks}
    if backend == "gloo":
        with gloo.connecting():  # Not lazily: it carries DTensor's collectives.
            dist.init_process_group("gloo", **options)
        stop_at_exit()
        return False
    choices = dist.PrefixStore("shardwise-devices", store)
    devices.take(choices, list(range(ranks)), rank, seconds, may_move=True, is_whole_job=True)
    # Since then NCCL connects a group as it is made, and on LOCAL_RANK's device unless told.
    if torch.__version__ >= "2.15":
        options["device_id"] = torch.device(kind, torch.accelerator.current_device_index())
    with gloo.connecting(lazy=True):
        dist.init_process_group(f"cpu:gloo,{kind}:{backend}", **options)
    return True


def stop_at_exit() -> None:
    """Else gloo's threads can abort the exit.

    Not for NCCL, where it can wait for ever if this rank alone has failed.
    """
    if dist.group.WORLD is not None:
        _to_stop.add(dist.group.WORLD)
    atexit.unregister(_stop)
    atexit.register(_stop)


def _stop() -> None:
    if dist.is_initialized() and dist.group.WORLD in _to_stop:
        dist.destroy_process_group()


def _take_device(group: Any, kind: str, members: list[int]) -> None:
    """Give each of `members` a device of its own. They all call this, and no other rank need."""
    is_checked = any(ranks.issuperset(members) for ranks in _on_own_devices)
    # Gloo's ranks may share a device, and torch's fake process group has no other processes.
    if kind == "cpu" or backends_of(group)[kind] in ("gloo", "fake") or is_checked:
        return
    members, timeout = sorted(members), _timeout(group, torch.device(kind))
    name = attempts.fresh_name("devices", _private.default_store(), members, timeout)
    store = dist.PrefixStore(name, _private.default_store())
    may_move, is_whole_job = not _on_own_devices, len(members) == dist.get_world_size()
    rank = dist.get_rank()
    devices.take(store, members, rank, timeout, may_move=may_move, is_whole_job=is_whole_job)
    _on_own_devices.append(frozenset(members))


def _timeout(group: Any, device: torch.device) -> float:
    return _options.timeout_seconds() or _private.timeout_of(group, device).total_seconds()


def backends_of(group: Any) -> dict[str, str]:
    """For each type of device that the group serves, the name of its backend."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def _device_type(group: Any, hint: str | None) -> str:
    """The accelerator that the group has a backend for. Gloo serves one only if asked to."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    backend = None if accelerator is None else backends_of(group).get(accelerator.type)
    if accelerator is None or backend is None:
        return "cpu"
    is_asked = hint == accelerator.type or f"{accelerator.type}:" in dist.get_backend(group)
    return accelerator.type if backend != "gloo" or is_asked else "cpu"


def mesh(replicate: int = 1, shard: int | None = None, tensor: int = 1) -> DeviceMesh:
    """A `DeviceMesh` over all ranks, with the axes "replicate", "shard" and "tensor".

        model = shardwise.shard(model, mesh=shardwise.mesh(replicate=4, shard=8))

    Weights are split along "tensor", sharded along "shard", and copied along "replicate". Ranks
    along "tensor" are neighbours, and take the same batch. `shard=None` takes the ranks that are
    left. Every rank calls this. The same sizes give the same mesh, with the same process groups.
    """
    _start()
    ranks, sizes = dist.get_world_size(), {"replicate": replicate, "shard": shard, "tensor": tensor}
    given = [size for name, size in sizes.items() if size is not None or name != "shard"]
    valid = all(type(size) is int and size > 0 for size in given)
    if valid and shard is None:
        shard = ranks // (replicate * tensor)
    if not valid or math.prod((replicate, shard or 0, tensor)) != ranks:
        asked = ", ".join(f"{name}={size!r}" for name, size in sizes.items())
        raise ValueError(
            f"mesh({asked}) does not fit the {ranks} ranks of this job. The sizes must be positive "
            f"whole numbers whose product is {ranks}, so each is {_options.divisors(ranks)}; "
            "shard=None takes the ranks that are left."
        )
    shape, kind = (replicate, shard or 0, tensor), _device_type(_world, None)
    _take_device(_world, kind, list(range(ranks)))
    make = functools.partial(init_device_mesh, kind, shape, mesh_dim_names=tuple(sizes))
    with gloo.connecting(lazy=kind != "cpu"):
        return shared_mesh((kind, shape), make)


def read_mesh(given: Any, hint: str | None) -> DeviceMesh:
    """A mesh that this rank is in. `hint` is the type of the device that the model is on."""
    _start()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if given is None or isinstance(given, dist.ProcessGroup):
        group = _world if given is None else given
        key = (group, _device_type(group, hint))
        return shared_mesh(key, lambda: DeviceMesh.from_group(*key, mesh_dim_names=("shard",)))
    if given == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(
            f"mesh: rank {rank} is not in this process group. Give each rank a group that it is in."
        )
    if not isinstance(given, DeviceMesh):
        raise ValueError(
            f"mesh={given!r} is not a mesh. Pass a DeviceMesh, a ProcessGroup or None."
        )
    members = given.mesh.flatten().tolist()
    if rank not in members or max(members) >= ranks:
        raise ValueError(
            f"The mesh does not fit the ranks: it has {members}, and this is rank {rank} of "
            f"{ranks}. Give each rank a mesh that it is in, or None for all ranks."
        )
    with _private.hidden():
        ascends = all(bool((given.mesh.diff(dim=axis) > 0).all()) for axis in range(given.ndim))
    # Torch's groups sort their ranks, so its own gathers would put shards in the wrong order.
    if not ascends and given.ndim > 1:
        raise ValueError(
            f"The ranks of the mesh {given.mesh.tolist()!s:.80} do not ascend along each axis. "
            "Sort them, as init_device_mesh does."
        )
    if not ascends and dist.get_process_group_ranks(given.get_group()) != members:
        names = given.mesh_dim_names
        return DeviceMesh.from_group(given.get_group(), given.device_type, mesh_dim_names=names)
    return given


def runtime_for(mesh: DeviceMesh, members: list[int] | None = None) -> Runtime:
    """All models on the same ranks share one engine, and so one order of communication."""
    return runtime_on(mesh.get_group(0), mesh.device_type, members or mesh.mesh.tolist())


def runtime_on(group: dist.ProcessGroup, kind: str, members: list[int]) -> Runtime:
    """`group` has some of the members, and gives the backend and the timeout."""
    backend = backends_of(group).get(kind)
    if backend is None:
        raise ValueError(
            f"The mesh is for {kind}, but its process group has no backend for that device "
            f"({dist.get_backend_config(group)}). Start the group with one."
        )
    _take_device(group, kind, members)
    device = torch.device(kind)
    if kind != "cpu":
        device = torch.device(kind, torch.accelerator.current_device_index())
    timeout = _timeout(group, device)
    key = (*members, kind)
    if key not in _runtimes or _runtimes[key].comm.watchdog.broken:
        _runtimes[key] = Runtime(Communicator(members, backend, device, timeout))
        atexit.unregister(_serve_until_all_end)
        atexit.register(_serve_until_all_end)
    _runtimes[key].comm.set_timeout(timeout)
    return _runtimes[key]


def _serve_until_all_end() -> None:
    """Another rank may still be saving the model, for which it needs this rank's shards."""
    for runtime in list(_runtimes.values()):
        runtime.lone.at_exit()
