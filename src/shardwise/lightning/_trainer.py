"""The half of the strategy that Lightning's `Trainer` uses."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.optim import Optimizer

from shardwise._api.clip import clip_grad_norm_
from shardwise._api.contexts import join
from shardwise._modules import module_state
from shardwise.lightning import _checkpoints
from shardwise.lightning._sharder import Sharder, without_memory

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_END_OF_DATALOADER = "_store_dataloader_outputs"


def _clip_by_norm(optimizer: Optimizer, clip_val: float) -> None:
    clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], clip_val)


class ForTrainer(DDPStrategy):
    """DDP's launching and collectives, around a model that is sharded in place."""

    _sharder: Sharder
    _joined: contextlib.ExitStack | None = None
    """Open while the ranks evaluate different numbers of batches."""

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        if is_fitting and trainer.checkpoint_callbacks:
            _checkpoints.check_hyperparameters(self._module.hparams)
        self._sync_batch_norms()
        self.precision_plugin.convert_module(self._module)
        self._sharder.shard(self._module, self.precision_plugin, self.root_device)
        if is_fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        # Torch's own function gives the same result, with far more collectives.
        vars(self.precision_plugin)["clip_grad_by_norm"] = _clip_by_norm

    def _sync_batch_norms(self) -> None:
        """Before sharding, even for evaluation, since the layers cannot be replaced later."""
        if self._layer_sync is None:
            return
        if not module_state.units_under(self._module):
            self._layer_sync.apply(self._module)
        elif any(isinstance(each, _BATCH_NORMS) for each in self._module.modules()):
            raise ValueError(
                "sync_batchnorm=True cannot convert a model that is sharded already. Call "
                "torch.nn.SyncBatchNorm.convert_sync_batchnorm(model) before you shard it."
            )

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Around `configure_model` too. The whole model may not fit the device, so avoid that."""
        plugin = self.precision_plugin
        with without_memory(plugin) if empty_init else plugin.tensor_init_context():
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._module.automatic_optimization:
            return super().training_step(*args, **kwargs)
        # This step runs backwards and optimizers, so it must not count as one call of the model.
        with self.precision_plugin.train_step_context():
            return type(self._module).training_step(self._module, *args, **kwargs)

    def teardown(self) -> None:
        """Unlike DDP, leave the model where it is: shards belong to their mesh's device."""
        parts = (self.cluster_environment, self.precision_plugin, self.accelerator)
        for part in (*parts, self.checkpoint_io):
            if part is not None:
                part.teardown()

    # Evaluation

    def on_validation_start(self) -> None:
        trainer = self._module.trainer
        in_fit = trainer.state.fn == TrainerFn.FITTING
        self._join(trainer.fit_loop.epoch_loop.val_loop if in_fit else trainer.validate_loop)

    def on_test_start(self) -> None:
        self._join(self._module.trainer.test_loop)

    def on_predict_start(self) -> None:
        self._join(self._module.trainer.predict_loop)

    def _join(self, loop: Any) -> None:
        """If the ranks may have different numbers of batches, let the first to finish serve."""
        counts = list(loop.max_batches)
        may_differ = self.broadcast(counts) != counts or math.inf in counts
        if not self.reduce_boolean_decision(may_differ, all=False):
            return
        self._joined = joined = contextlib.ExitStack()
        joining = joined.enter_context(contextlib.ExitStack())
        joining.enter_context(join(self._module))

        def replace(name: str, method: Callable[[], Any]) -> None:
            setattr(loop, name, method)
            joined.callback(delattr, loop, name)

        def end_run() -> Any:
            self._joined = None
            joined.close()
            return loop.on_run_end()

        def end_dataloader() -> None:
            joining.close()
            getattr(type(loop), _END_OF_DATALOADER)(loop)
            joining.enter_context(join(self._module))

        # The ranks must leave before they reduce metrics, and Lightning has no hook for that.
        replace("on_run_end", end_run)
        if hasattr(loop, _END_OF_DATALOADER):
            replace(_END_OF_DATALOADER, end_dataloader)

    def on_exception(self, exception: BaseException) -> None:
        joined, self._joined = self._joined, None
        if joined is not None:
            joined.__exit__(type(exception), exception, exception.__traceback__)

    # Checkpoints

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise ValueError("ShardwiseStrategy takes no storage_options. Leave them out.")
        _checkpoints.save_trainer(
            filepath, checkpoint, self._module, self.optimizers, self.broadcast
        )

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if _checkpoints.is_lightnings_own(checkpoint_path):
            return super().load_checkpoint(checkpoint_path, weights_only=True)
        module = self._module
        optimizers = self.optimizers if module.trainer.state.fn == TrainerFn.FITTING else []
        return _checkpoints.load_trainer(
            checkpoint_path, module, optimizers, strict=module.strict_loading
        )
