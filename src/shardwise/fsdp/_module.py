"""The methods that `fully_shard` adds to a module."""

from collections.abc import Callable
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from shardwise._comm.pool import Pool
from shardwise._comm.transport import Transport
from shardwise._engine.runtime import Runtime
from shardwise._modules import module_state
from shardwise._options import read_flag
from shardwise._setup import connecting
from shardwise._setup.same_model import same_weights
from shardwise._weights.unit import Settings, Unit
from shardwise.fsdp import _comms


class UnshardHandle:
    """What `unshard(async_op=True)` returns."""

    def __init__(self, units: list[Unit]) -> None:
        self._units = units

    def wait(self) -> None:
        """Make the module's parameters the full ones. A forward does not need this."""
        for unit in self._units:
            unit.runtime.unsharded.finish(unit)


def _runtime(module: object) -> Runtime:
    return module_state.of(cast(nn.Module, module)).runtime


def _units(module: object, recurse: bool = False) -> list[Unit]:
    state = module_state.of(cast(nn.Module, module))
    return state.units if recurse else state.owned


def _settings(module: object, recurse: bool = False) -> list[Settings]:
    return [unit.settings for unit in _units(module, recurse)]


def _set(module: object, recurse: bool = False, **values: Any) -> None:
    for settings in _settings(module, recurse):
        vars(settings).update(values)


def _with_pool(transport: Transport, pool: Pool, setter: str) -> Transport:
    if isinstance(transport, _comms.Custom):
        raise RuntimeError(
            f"{setter}() cannot be combined with a custom collective, which allocates for itself."
        )
    return type(transport)(transport.group, pool)


def check_sharded(modules: list[Any], caller: str) -> None:
    for module in modules:
        if not isinstance(module, FSDPModule):
            raise ValueError(
                f"{caller}() takes modules from fully_shard, and got a {type(module).__name__}."
            )


class FSDPModule:
    """A base of every module that `fully_shard` is called on.

    A setter without `recurse` affects the module's own unit, not those inside it.
    """

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Make the module's own parameters plain and full, until `reshard` or its next forward."""
        runtime, units = _runtime(self), _units(self)
        if runtime.computing or runtime.in_backward:
            for unit in units:
                runtime.fetch_early(unit)
        else:
            same_weights(
                runtime, "unshard()", (weight for unit in units for weight in unit.weights)
            )
            for unit in units:
                runtime.unsharded.start(unit)
        handle = UnshardHandle(units)
        if async_op:
            return handle
        handle.wait()
        return None

    def reshard(self) -> None:
        """Free the module's own gathered weights, and put the shards back."""
        for unit in _units(self):
            unit.runtime.unsharded.end(unit)
            unit.runtime.invalidate(unit)

    def reset_iter_state(self) -> None:
        """Reshard all units and drop unreduced gradients. Training goes on without this too."""
        runtime = _runtime(self)
        runtime.passes.interrupt()
        for unit in _units(self, recurse=True):
            runtime.unsharded.end(unit)
            runtime.invalidate(unit)
            runtime.passes.gradients.forget(unit)

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Either value holds already: every backward leaves complete gradients and no state."""

    def set_manual_backward_finalization(self, enabled: bool) -> None:
        """No-op, kept for FSDP2's signature: `finalize_backward` works in either mode."""

    def finalize_backward(self, *, async_op: bool = False) -> UnshardHandle | None:
        """Reduce the gradients that were accumulated without sync, if sync is on again."""
        if all(each.sync and each.sync_replicas for each in _settings(self, recurse=True)):
            _runtime(self).passes.flush("finalize_backward()")
        return UnshardHandle([]) if async_op else None  # Nothing is left to wait for.

    def set_keep_unsharded_storage(self, keep: bool, *, recurse: bool = True) -> None:
        if keep:
            raise ValueError(
                "set_keep_unsharded_storage(True) is not supported: gathered weights share pooled "
                "buffers, so their addresses change. Leave it out, along with CUDA graphs."
            )

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """`False` accumulates gradients without communication, as `shardwise.no_sync` does."""
        _set(self, recurse, sync=requires_gradient_sync, sync_replicas=True)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """`False` reduces within each replica only, until a backward with `True`, clip or step."""
        _set(self, recurse, sync_replicas=requires_all_reduce)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        value = read_flag("reshard_after_forward", reshard_after_forward)
        _set(self, recurse, reshard_after_forward=value, kept_as_root=False, neighbours=None)

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """`False` keeps gathered weights for the next forward, unless an optimizer steps first."""
        _set(self, recurse, reshard_after_backward=reshard_after_backward)

    def set_modules_to_forward_prefetch(self, modules: list["FSDPModule"]) -> None:
        """Gather this many units ahead. Which ones come next is learnt from the last pass."""
        check_sharded(modules, "set_modules_to_forward_prefetch")
        _set(self, forward_prefetch=max(len(modules), 1))

    def set_modules_to_backward_prefetch(self, modules: list["FSDPModule"]) -> None:
        """As `set_modules_to_forward_prefetch`. A list of only this module stops its prefetch."""
        check_sharded(modules, "set_modules_to_backward_prefetch")
        _set(self, backward_prefetch=sum(each is not self for each in modules) if modules else 1)

    def set_custom_all_gather(self, comm: Any) -> None:
        """`comm` allocates the buffers, and gathers them in place, as bytes."""
        device = _runtime(self).comm.device
        for settings in _settings(self):
            settings.gatherer = _comms.Custom(settings.gatherer.group, device, comm)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        """`comm` allocates the buffers, and sums them."""
        for settings in _settings(self):
            settings.reducer = _comms.Custom(
                settings.reducer.group, _runtime(self).comm.device, comm
            )

    def set_custom_all_reduce(self, comm: Any) -> None:
        """`comm` sums gradients among the replicas, in place. `None` restores the default."""
        for settings in _settings(self):
            if settings.replicas is None:
                raise ValueError("set_custom_all_reduce needs a mesh with several replicas.")
            settings.replicas = _comms.CustomSum(settings.replicas, comm)

    def set_reduce_scatter_input_fn(self, fn: Any, /, *, recurse: bool = True) -> None:
        if fn is not None:
            raise ValueError(
                "set_reduce_scatter_input_fn is not supported: shardwise lays out its "
                "reduce-scatter buffers differently from FSDP2. Leave it out."
            )

    def set_unshard_in_current_stream(
        self, unshard_in_current_stream: bool, *, recurse: bool = True
    ) -> None:
        """No-op, kept for FSDP2's signature: all buffers belong to the current stream already."""

    def get_all_gather_copy_in_stream(self) -> torch.Stream:
        """The stream that uploads offloaded shards. Without offload, the current one."""
        host = next((each.host for each in _settings(self, recurse=True) if each.host), None)
        module = torch.get_device_module(_runtime(self).comm.device)
        return module.current_stream() if host is None else host.upload_stream

    def set_all_reduce_hook(self, hook: Callable[[Tensor], None], *, stream: Any = None) -> None:
        """`hook` may edit the flat result of each reduce, on `stream` if one is given."""

        def on_stream(result: Tensor) -> None:
            own = torch.accelerator.current_stream()
            stream.wait_stream(own)
            with stream:
                hook(result)
            own.wait_stream(stream)

        _set(self, after_reduce=hook if stream is None else on_stream)

    def set_post_optim_event(self, event: Any) -> None:
        """Later gathers wait for `event`: they all start from the current stream."""
        event.wait()

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide the sum of the ranks' gradients by `factor`, not by the number of ranks."""
        if not factor > 0:
            raise ValueError(f"The divide factor must be positive, and is {factor!r}.")
        _set(self, divisor=float(factor))

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        """The older name of `set_gradient_divide_factor`."""
        self.set_gradient_divide_factor(factor)

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Either value holds already: every reduce is a sum, scaled afterwards."""

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """`True` gives zeros, not `None`, to the weights of a used unit that no rank used."""
        _set(self, recurse, zero_unused=reduce_scatter_unused_params)

    def set_reduce_scatter_max_input_buffers(
        self, max_input_buffers: int, *, recurse: bool = True
    ) -> None:
        """How many reduces may be under way at once."""
        if type(max_input_buffers) is not int or max_input_buffers < 1:
            raise ValueError(
                f"max_input_buffers must be a whole number from 1 up, and is {max_input_buffers!r}."
            )
        _set(self, recurse, reduces_in_flight=max_input_buffers)

    def set_separate_reduce_scatter_group(
        self, enable: bool = True, *, recurse: bool = True
    ) -> None:
        """Reduce on a process group of its own, beside the gathers. Every rank calls this."""
        for unit in _units(self, recurse):
            settings, purpose = unit.settings, "reduces" if enable else "data"
            settings.reducer = connecting.reducer_on(unit.mesh.shard, purpose, settings.reducer)

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """Either value holds already: backward gathers a unit only if autograd needs a weight."""

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        """Take buffers from the backend's own allocator, if it has one."""
        comm, name = _runtime(self).comm, "set_allocate_memory_from_process_group_for_comm"
        for settings in _settings(self):
            pool = _comms.backend_pool(comm, settings.gatherer.group) if enable else comm.pool
            settings.gatherer = _with_pool(settings.gatherer, pool, name)
            settings.reducer = _with_pool(settings.reducer, pool, name)

    def set_symm_mem_for_comm(self, backend: Literal["NCCL"] = "NCCL") -> None:
        """Gather into symmetric memory. Ranks allocate it together, so all must run alike."""
        if backend != "NCCL":
            raise ValueError(f"Symmetric memory has no backend {backend!r}. Use 'NCCL'.")
        comm = _runtime(self).comm
        for settings in _settings(self):
            pool = _comms.symmetric_pool(comm, settings.gatherer.group)
            settings.gatherer = _with_pool(settings.gatherer, pool, "set_symm_mem_for_comm")
