"""`ShardwiseStrategy`, which is a strategy both of the `Trainer` and of Fabric."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from lightning.fabric.plugins import TorchCheckpointIO

from shardwise._files import storage
from shardwise.lightning import _last
from shardwise.lightning._fabric import ForFabric, SyncControl
from shardwise.lightning._sharder import Sharder
from shardwise.lightning._trainer import ForTrainer


def _of_owner(name: str) -> Callable[..., Any]:
    """A method that both halves have, with different arguments or meanings."""

    def method(self: "ShardwiseStrategy", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._half, name)(self, *args, **kwargs)

    return method


class ShardwiseStrategy(ForTrainer, ForFabric):  # type: ignore[misc]
    """Shards the model of a `Trainer`, or the models that Fabric sets up.

        trainer = lightning.Trainer(strategy=ShardwiseStrategy(recompute=True))
        fabric = lightning.Fabric(strategy=ShardwiseStrategy(), precision="bf16-mixed")

    Args:
        timeout: Of the process group, as for `DDPStrategy`.
        process_group_backend: As for `DDPStrategy`.
        shard_options: Those of `shardwise.shard`. `precision` defaults to what Lightning's flag
            says. `mesh` may be a function, which is called once the ranks have started.
    """

    strategy_name = "shardwise"

    def __init__(
        self,
        *,
        timeout: timedelta | None = dist.default_pg_timeout,
        process_group_backend: str | None = None,
        **shard_options: Any,
    ) -> None:
        for half in (ForTrainer, ForFabric):
            half.__init__(self, timeout=timeout, process_group_backend=process_group_backend)
        self._backward_sync_control = SyncControl()  # type: ignore[assignment]
        self._sharder = Sharder(shard_options)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        description = "Fully sharded training with shardwise"
        strategy_registry.register(cls.strategy_name, cls, description=description, override=True)

    @property
    def _half(self) -> Any:
        """Fabric gives its strategy a `precision`, and the Trainer a `precision_plugin`."""
        return ForTrainer if self._precision is None else ForFabric

    _configure_launcher = _of_owner("_configure_launcher")
    backward = _of_owner("backward")
    optimizer_step = _of_owner("optimizer_step")
    tensor_init_context = _of_owner("tensor_init_context")
    save_checkpoint = _of_owner("save_checkpoint")
    load_checkpoint = _of_owner("load_checkpoint")
    teardown = _of_owner("teardown")

    def remove_checkpoint(self, filepath: Any) -> None:
        """In a store, Lightning's own would trust a cached listing, and remove in any order."""
        if not storage.is_url(filepath):
            super().remove_checkpoint(filepath)
        elif self.is_global_zero:
            storage.remove_checkpoint(storage.read_path(filepath, "remove_checkpoint()"))

    def setup_environment(self) -> None:
        if type(self.checkpoint_io) is not TorchCheckpointIO:
            raise ValueError(
                "ShardwiseStrategy writes its own checkpoints, and would not use the plugin "
                f"{type(self.checkpoint_io).__name__}. Leave it out."
            )
        if dist.is_initialized() and dist.get_world_size() != self.world_size:
            raise RuntimeError(
                f"Lightning expects {self.world_size} ranks, and a process group of "
                f"{dist.get_world_size()} exists already. If shardwise.mesh() started it, pass "
                "mesh=lambda: shardwise.mesh(...). Shard or load a model in configure_model()."
            )
        self._half.setup_environment(self)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return self._sharder.sampler_options(self.global_rank, self.world_size)


_last.install(ShardwiseStrategy)
