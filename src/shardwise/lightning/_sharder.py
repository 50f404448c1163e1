"""Sharding a model with a strategy's options, and telling the samplers how the data is split."""

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins import Precision as PrecisionPlugin
from torch import nn

from shardwise import _options
from shardwise._api.deferred import deferred_init
from shardwise._api.shard import shard
from shardwise._modules import module_state
from shardwise._spec.dims import EXPERT

_MIXED = {"bf16-mixed": "bf16", "16-mixed": "fp16"}
_TRUE = ("32-true", "64-true", "bf16-true", "16-true")

_sharded_with: "weakref.WeakKeyDictionary[nn.Module, dict[str, Any]]" = weakref.WeakKeyDictionary()
"""The options with which a strategy sharded each model, which a later strategy may meet again."""


@contextlib.contextmanager
def without_memory(plugin: PrecisionPlugin) -> Iterator[None]:
    """For `init_module(empty_init=True)`. Unlike the meta device, this keeps the initial values."""
    with plugin.module_init_context(), deferred_init():
        yield


class Sharder:
    """Owns `shard`'s options, and the number of different batches that the ranks take."""

    def __init__(self, options: dict[str, Any]) -> None:
        known = list(inspect.signature(shard).parameters)[1:]
        if unknown := [name for name in options if name not in known]:
            raise TypeError(
                f"ShardwiseStrategy has no option {unknown[0]!r}. It takes timeout, "
                f"process_group_backend, and the options of shardwise.shard: {', '.join(known)}."
            )
        _options.read_precision(options.get("precision"))
        self._options = options
        self._data_size: int | None = None
        """Fixed by the first model or sampler."""

    def shard(self, model: nn.Module, plugin: PrecisionPlugin, device: torch.device) -> None:
        """Shard the model, unless it has sharded parts already."""
        options = {**self._options, "precision": self._precision(plugin.precision)}
        comparable = {name: each for name, each in options.items() if not inspect.isfunction(each)}
        if not module_state.units_under(model):
            if callable(options.get("mesh")):
                options["mesh"] = options["mesh"]()
            shard(model, **options)
            _sharded_with[model] = comparable
        elif _sharded_with[model] != comparable if model in _sharded_with else self._options:
            raise ValueError(
                f"This {type(model).__name__} is sharded already, so the strategy's options and "
                "precision would have no effect. Build a new model, or use the settings that it "
                "was sharded with. If you shard it yourself, give ShardwiseStrategy no options."
            )
        units = [u for u in module_state.units_under(model) if EXPERT not in u.mesh.axes]
        for mesh, context in {u.mesh: u.parallelism.context_size for u in units}.items():
            self._check_mesh(mesh, context, device)
        model.to(device)  # For what is not sharded, and for `LightningModule.device`.

    def _precision(self, flag: str) -> _options.Precision:
        if flag not in (*_MIXED, *_TRUE):
            raise ValueError(
                f"ShardwiseStrategy does not support precision={flag!r}. Use one of "
                f"{', '.join((*_MIXED, *_TRUE))}."
            )
        of_flag = _options.read_precision(_MIXED.get(flag))
        if "precision" not in self._options:
            return of_flag
        own = _options.read_precision(self._options["precision"])
        if own.param_dtype is torch.float16 and flag != "16-mixed":
            raise ValueError(
                "Computing in fp16 needs a gradient scaler, and Lightning has none with "
                f"precision={flag!r}. Pass precision='16-mixed' to the Trainer or to Fabric."
            )
        if flag in _MIXED and own.param_dtype not in (None, of_flag.param_dtype):
            raise ValueError(
                f"ShardwiseStrategy computes in {own.param_dtype}, and Lightning has "
                f"precision={flag!r}. Make them agree, or leave out the strategy's precision."
            )
        return own

    def _check_mesh(self, mesh: Any, context: int, device: torch.device) -> None:
        dims, ranks = mesh.dims, dist.get_world_size()
        if mesh.comm.device.type != device.type:
            raise ValueError(
                f"The model is sharded on {mesh.comm.device.type}, and Lightning's accelerator is "
                f"{device.type}. Choose the accelerator that the process group is for."
            )
        members = mesh.model_mesh.mesh.tolist() if mesh.model_mesh is not None else [0]
        if mesh.comm.ranks != ranks or max(members) - min(members) >= len(members):
            raise ValueError(
                "ShardwiseStrategy needs a mesh of all ranks, in which the ranks that share a "
                "batch are neighbours. Make it with shardwise.mesh(...)."
            )
        data_size = dims.data_size // context
        if self._data_size not in (None, data_size):
            raise ValueError(
                f"The model's mesh takes {data_size} different batches, but an earlier "
                f"dataloader or model was set up for {self._data_size}. Set up the model before "
                "the dataloaders, and give all models the same mesh."
            )
        self._data_size = data_size

    def sampler_options(self, rank: int, ranks: int) -> dict[str, Any]:
        """Ranks that compute one batch together get the same samples."""
        if self._data_size is None:
            self._data_size = ranks
        return {"num_replicas": self._data_size, "rank": rank // (ranks // self._data_size)}
