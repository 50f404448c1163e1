"""The half of the strategy that Fabric uses."""

import contextlib
from typing import Any

from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._api.clip import clip_grad_norm_
from shardwise._api.contexts import no_sync
from shardwise._checkpoint.load import load
from shardwise._deferred.tensor import DeferredTensor
from shardwise._hooks.optimizers import rebind
from shardwise.lightning import _checkpoints
from shardwise.lightning._sharder import Sharder, without_memory


class SyncControl:
    """Behind `fabric.no_backward_sync`."""

    def no_backward_sync(
        self, module: nn.Module, enabled: bool
    ) -> contextlib.AbstractContextManager[None]:
        return no_sync(module) if enabled else contextlib.nullcontext()


class ForFabric(DDPStrategy):
    """DDP's launching and collectives, around models that are sharded in place."""

    _sharder: Sharder

    def module_init_context(
        self, empty_init: bool | None = None
    ) -> contextlib.AbstractContextManager[None]:
        return without_memory(self.precision) if empty_init else super().module_init_context()

    def module_to_device(self, module: nn.Module) -> None:
        """A model without values gets them on the device when it is sharded."""
        tensors = (*module.parameters(), *module.buffers())
        if not any(isinstance(each, DeferredTensor) or each.is_meta for each in tensors):
            module.to(self.root_device)

    def setup_module(self, module: nn.Module) -> Any:
        self._sharder.shard(module, self.precision, self.root_device)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        rebind(optimizer)
        return optimizer

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        self.precision.unscale_gradients(optimizer)
        norm = clip_grad_norm_(self.precision.main_params(optimizer), max_norm, norm_type)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                "The total norm of the gradients is non-finite, so they cannot be clipped. With a "
                "gradient scaler, pass error_if_nonfinite=False."
            )
        return norm

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        if storage_options is not None:
            raise ValueError("ShardwiseStrategy takes no storage_options. Leave them out.")
        _checkpoints.save_fabric(path, state, filter or {})

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if isinstance(state, nn.Module):
            load(path, state, strict=strict)
            return {}
        if _checkpoints.is_lightnings_own(path):
            return super().load_checkpoint(path, state, strict, weights_only=True)
        return _checkpoints.load_fabric(
            path, state if isinstance(state, dict) else {}, strict=strict
        )
