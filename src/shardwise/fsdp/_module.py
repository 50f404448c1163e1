"""The methods that `fully_shard` adds to a module."""

import functools
from collections.abc import Callable
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.distributed import fsdp as torch_fsdp

from shardwise._comm.pool import Pool
from shardwise._comm.transport import Transport
from shardwise._eager import user_holds
from shardwise._engine.runtime import Runtime, runtime_of
from shardwise._modules import late_parameters, module_state
from shardwise._options import read_flag
from shardwise._setup import connecting
from shardwise._setup.same_model import same_weights
from shardwise._spec.dims import SHARD
from shardwise._weights.policies import Transports
from shardwise._weights.unit import Unit
from shardwise.fsdp import _comms, _torch_state


class UnshardHandle(torch_fsdp.UnshardHandle):
    """What `unshard(async_op=True)` returns."""

    def __init__(self, units: list[Unit]) -> None:
        self._units = units

    def wait(self) -> None:
        """Make the module's parameters the full ones. A forward does not need this."""
        for unit in self._units:
            user_holds.finish_unshard(unit)


def _runtime(module: object) -> Runtime:
    return module_state.of(cast(nn.Module, module)).runtime


def _units(module: object, recurse: bool = False) -> list[Unit]:
    state = module_state.of(cast(nn.Module, module))
    return state.units if recurse else state.owned


def _transports(module: object) -> list[Transports]:
    return [unit.transports for unit in _units(module)]


def _set(
    module: object, policy: Literal["reshard", "grad_policy"], recurse: bool = False, **values: Any
) -> None:
    for unit in _units(module, recurse):
        vars(getattr(unit, policy)).update(values)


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


@functools.cache
def sharded_class(kind: type) -> type:
    if issubclass(kind, FSDPModule):
        return kind
    return type(f"FSDP{kind.__name__}", (FSDPModule, kind), {"_shardwise_original": kind})


class FSDPModule(_torch_state.Base):
    """A base of every module that `fully_shard` is called on, and a subclass of torch's.

    A setter without `recurse` affects the module's own unit, not those inside it.
    """

    _shardwise_original: type

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A new instance, such as a slice of a `Sequential`, is of the module's original class."""
        return cls._shardwise_original(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """How `copy` rebuilds a module without weights, past `__new__`."""
        return object.__new__, (type(self),), dict(vars(self))

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Make the module's own parameters plain and full, until `reshard` or its next forward."""
        runtime, units = _runtime(self), _units(self)
        if runtime.computing or runtime.in_backward:
            for unit in units:
                runtime.unshard_early(unit)
        else:
            late_parameters.follow_all_gather_hooks(cast(nn.Module, self))
            same_weights(
                runtime, "unshard()", (weight for unit in units for weight in unit.weights)
            )
            for unit in units:
                user_holds.start_unshard(unit)
        handle = UnshardHandle(units)
        if async_op:
            return handle
        handle.wait()
        return None

    def reshard(self) -> None:
        """Free the module's own unsharded weights, and put the shards back."""
        for unit in _units(self):
            user_holds.reshard(unit)
            runtime_of(unit).invalidate(unit)

    def reset_iter_state(self) -> None:
        """Reshard all units and drop unreduced gradients. Training goes on without this too."""
        runtime = _runtime(self)
        runtime.passes.interrupt()
        for unit in _units(self, recurse=True):
            user_holds.reshard(unit)
            runtime.invalidate(unit)
            runtime.passes.gradients.forget(unit)

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Every backward finishes its reductions. See `set_reduce_each_microbatch`."""
        _set(self, "grad_policy", recurse=True, is_last_backward=is_last_backward)

    def set_reduce_each_microbatch(self, enable: bool, *, recurse: bool = True) -> None:
        """For a pipeline's stage, which otherwise keeps full-size gradients until the step ends.

        This is not in FSDP2. With `True`, a schedule cannot switch off gradient sync, or keep the
        weights unsharded after backward.
        """
        _set(self, "grad_policy", recurse, each_microbatch=read_flag("enable", enable))

    def set_manual_backward_finalization(self, enabled: bool) -> None:
        """No-op, kept for FSDP2's signature: `finalize_backward` works in either mode."""

    def finalize_backward(self, *, async_op: bool = False) -> UnshardHandle | None:
        """Reduce the gradients that were accumulated without sync, if sync is on again."""
        policies = (unit.grad_policy for unit in _units(self, recurse=True))
        if all(each.reduce_scatter and each.all_reduce for each in policies):
            _runtime(self).passes.flush("finalize_backward()")
        return UnshardHandle([]) if async_op else None  # Nothing is left to wait for.

    def set_keep_unsharded_storage(self, keep: bool, *, recurse: bool = True) -> None:
        if keep:
            raise ValueError(
                "set_keep_unsharded_storage(True) is not supported: unsharded weights share pooled "
                "buffers, so their addresses change. Leave it out, along with CUDA graphs."
            )

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """`False` accumulates gradients without communication, as `shardwise.no_sync` does."""
        for policy in (unit.grad_policy for unit in _units(self, recurse)):
            policy.reduce_scatter = requires_gradient_sync or policy.overrules_schedule
            policy.all_reduce = True

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """`False` reduces within each replica only, until a backward with `True`, clip or step."""
        _set(self, "grad_policy", recurse, all_reduce=requires_all_reduce)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        value = read_flag("reshard_after_forward", reshard_after_forward)
        _set(self, "reshard", recurse, after_forward=value, is_root_default=False)
        for unit in _units(self, recurse):
            unit.transports.reshard = None

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """`False` keeps unsharded weights for the next forward, unless an optimizer steps first."""
        for unit in _units(self, recurse):
            overrules = unit.grad_policy.overrules_schedule
            unit.reshard.after_backward = reshard_after_backward or overrules

    def set_modules_to_forward_prefetch(self, modules: list[Any]) -> None:
        """Prefetch this many units. Which ones come next is learnt from the last pass."""
        check_sharded(modules, "set_modules_to_forward_prefetch")
        _set(self, "reshard", forward_prefetch=max(len(modules), 1))

    def set_modules_to_backward_prefetch(self, modules: list[Any]) -> None:
        """As `set_modules_to_forward_prefetch`. A list of only this module stops its prefetch."""
        check_sharded(modules, "set_modules_to_backward_prefetch")
        _set(
            self,
            "reshard",
            backward_prefetch=sum(each is not self for each in modules) if modules else 1,
        )

    def set_custom_all_gather(self, comm: Any) -> None:
        """`comm` allocates the buffers, and all-gathers them in place, as bytes."""
        device = _runtime(self).comm.device
        for transports in _transports(self):
            transports.all_gather = _comms.Custom(transports.all_gather.group, device, comm)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        """`comm` allocates the buffers, and sums them."""
        for transports in _transports(self):
            transports.reduce_scatter = _comms.Custom(
                transports.reduce_scatter.group, _runtime(self).comm.device, comm
            )

    def set_custom_all_reduce(self, comm: Any) -> None:
        """`comm` sums gradients among the replicas, in place. `None` restores the default."""
        for transports in _transports(self):
            if transports.all_reduce is None:
                raise ValueError("set_custom_all_reduce needs a mesh with several replicas.")
            transports.all_reduce = _comms.CustomSum(transports.all_reduce, comm)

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
        host = next(
            filter(None, (unit.mesh.offloader for unit in _units(self, recurse=True))), None
        )
        module = torch.get_device_module(_runtime(self).comm.device)
        return module.current_stream() if host is None else host.upload_stream

    def set_all_reduce_hook(self, hook: Callable[[Tensor], None], *, stream: Any = None) -> None:
        """`hook` may edit the flat result of each reduction, on `stream` if one is given."""

        def on_stream(result: Tensor) -> None:
            own = torch.accelerator.current_stream()
            stream.wait_stream(own)
            with stream:
                hook(result)
            own.wait_stream(stream)

        _set(self, "grad_policy", hook=hook if stream is None else on_stream)

    def set_post_optim_event(self, event: Any) -> None:
        """Later all-gathers wait for `event`: they all start from the current stream."""
        event.wait()

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide the sum of the ranks' gradients by `factor`, not by the number of ranks."""
        if not factor > 0:
            raise ValueError(f"The divide factor must be positive, and is {factor!r}.")
        _set(self, "grad_policy", divisor=float(factor))

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        """The older name of `set_gradient_divide_factor`."""
        self.set_gradient_divide_factor(factor)

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """No-op, kept for FSDP2's signature: every reduction is a sum, scaled afterwards."""

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """`True` gives zeros, not `None`, to the weights of a used unit that no rank used."""
        _set(self, "grad_policy", recurse, zero_unused=reduce_scatter_unused_params)

    def set_reduce_scatter_max_input_buffers(
        self, max_input_buffers: int, *, recurse: bool = True
    ) -> None:
        """How many reduce-scatters may be under way at once."""
        if type(max_input_buffers) is not int or max_input_buffers < 1:
            raise ValueError(
                f"max_input_buffers must be a whole number from 1 up, and is {max_input_buffers!r}."
            )
        _set(self, "grad_policy", recurse, max_in_flight=max_input_buffers)

    def set_separate_reduce_scatter_group(
        self, enable: bool = True, *, recurse: bool = True
    ) -> None:
        """Reduce-scatter on a process group of its own. Every rank calls this."""
        for unit in _units(self, recurse):
            transports, purpose = unit.transports, "reduce-scatter" if enable else "data"
            transports.reduce_scatter = connecting.on_own_group(
                unit.mesh.axes[SHARD], purpose, transports.reduce_scatter
            )

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """No-op, kept for FSDP2's signature: backward all-gathers only what autograd needs."""

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        """Take buffers from the backend's own allocator, if it has one."""
        comm, name = _runtime(self).comm, "set_allocate_memory_from_process_group_for_comm"
        for transports in _transports(self):
            pool = _comms.backend_pool(comm, transports.all_gather.group) if enable else comm.pool
            transports.all_gather = _with_pool(transports.all_gather, pool, name)
            transports.reduce_scatter = _with_pool(transports.reduce_scatter, pool, name)

    def set_symm_mem_for_comm(self, backend: Literal["NCCL"] = "NCCL") -> None:
        """All-gather into symmetric memory. Ranks allocate it together, and must run alike."""
        if backend != "NCCL":
            raise ValueError(f"Symmetric memory has no backend {backend!r}. Use 'NCCL'.")
        comm = _runtime(self).comm
        for transports in _transports(self):
            pool = _comms.symmetric_pool(comm, transports.all_gather.group)
            transports.all_gather = _with_pool(transports.all_gather, pool, "set_symm_mem_for_comm")
