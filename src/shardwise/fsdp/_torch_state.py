"""The private state of FSDP2 that its clients reach for. No other file knows those names."""

from typing import Any, NoReturn

from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable.contract import STATE_KEY

from shardwise._modules import module_state
from shardwise._modules.module_state import ModuleState

_TORCHS_KEY = fsdp.fully_shard.__wrapped__  # type: ignore[attr-defined]


class State:
    """What `fully_shard.state(module)` returns. Torch's pipelines end a step through it."""

    all_states = _fsdp_param_groups = _modules_to_run_forward = ()

    def __init__(self, state: ModuleState) -> None:
        self._own = state

    @property
    def _state_ctx(self) -> "State":
        return self

    def _root_post_backward_final_callback(self) -> None:
        runtime = self._own.runtime
        runtime.passes.flush("the end of a pipeline's step", takes_all=False)
        for unit in self._own.units:
            if unit.reshard.after_backward and unit.weights[0].unsharded_param is None:
                runtime.invalidate(unit)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"This program reads {name} of FSDP2's private state, which shardwise does not have. "
            "Use the methods of FSDPModule."
        )


def attach(module: nn.Module) -> None:
    vars(module).setdefault(STATE_KEY, {})[_TORCHS_KEY] = State(module_state.of(module))


def state_of(module: nn.Module) -> Any:
    return vars(module).get(STATE_KEY, {}).get(_TORCHS_KEY)


class Base(fsdp.FSDPModule):
    """Torch's class, without what its private methods do to its own state."""

    def _get_fsdp_state(self) -> Any:
        return state_of(self)  # type: ignore[arg-type]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        return super(fsdp.FSDPModule, self)._apply(*args, **kwargs)  # type: ignore[misc]

    def _set_unshard_async_op(self, async_op: bool) -> None:
        """No-op, kept for FSDP2's signature: all-gathers always start in this way."""
