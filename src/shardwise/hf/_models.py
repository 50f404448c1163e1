"""Sharding a model that is being prepared, as the settings say."""

import logging
import re
import sys
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardwise._api.lookup import catch_up
from shardwise._api.shard import shard_over
from shardwise._checkpoint.pretrained import exempt_fp32_modules
from shardwise._hooks import patches
from shardwise._modules import late_parameters, module_state
from shardwise._options import Precision
from shardwise._parallel.expert.parallelism import experts_in
from shardwise._setup import world
from shardwise._setup.mesh_roles import UserMesh
from shardwise._setup.same_model import together
from shardwise._spec.dims import EXPERT, REPLICATE, SHARD
from shardwise._spec.units import is_of_class, read_units
from shardwise._weights import master_weights
from shardwise._weights.unit import Unit
from shardwise.hf._settings import Settings

_logger = logging.getLogger("shardwise")
_IS_OURS = "_shardwise_hf"
"""On a model that has been here: whether the settings sharded it, and not the user."""


@dataclass
class Sharder:
    settings: Settings
    precision: Precision
    compile: dict[str, Any] | bool
    device: torch.device
    has_initialiser: bool
    """Whether the plugin has the user's own `param_init_fn`."""
    _mesh: DeviceMesh | None = None
    _classes_seen: set[str] = field(default_factory=set)

    def notice(self, model: nn.Module) -> None:
        """A class that the settings name has to be in one of the models, not in each."""
        self._classes_seen.update(self._classes_in(model))

    def shard(self, model: nn.Module, *, trains: bool) -> None:
        """Parts that are sharded already stay as they are."""
        for module in list(model.modules()):
            if module_state.find(module) is not None and module_state.root_of(module) is module:
                catch_up(module)
        units = module_state.units_under(model)
        is_seen = any(_IS_OURS in vars(each) for each in model.modules())
        if units and not is_seen:
            self._check_earlier(model, units)
        plain = (each for each in model.parameters() if not isinstance(each, DTensor))
        has_more = any(id(each) not in late_parameters.ignored for each in plain)
        if module_state.find(model) is None and (has_more or not units):
            self._shard(model, trains=trains)
        elif units and not is_seen:
            self._log(model, f"is taken as it is, {_layout(model)}")
            vars(model)[_IS_OURS] = False

    def _shard(self, model: nn.Module, *, trains: bool) -> None:
        settings = self.settings
        if self._mesh is None:
            is_plain = not settings.is_mesh_chosen
            self._mesh = world.read_mesh(
                None if is_plain else world.mesh(*settings.sizes, settings.context),
                self.device.type,
            )
        runtime = UserMesh(world.without_context(self._mesh)[0]).runtime()
        with together(runtime, "prepare()"):
            self._check(model, is_first=runtime.comm.rank == 0)
            units, ignored = self._units(model, trains=trains), self._ignored(model)
        options = dict(settings.options)
        if not trains and _module_from(model, "get_output_embeddings") is None:
            options.pop("fused_loss", None)  # Such as a reward model beside the one that trains.
        layers = list(experts_in(model))
        is_done = layers and all(map(module_state.units_under, layers))
        if is_done or (not trains and not layers):
            options.pop("expert_parallel", None)  # `_check_earlier` has warned of another size.
        shard_over(
            self._mesh,
            model,
            units=units,
            precision=self.precision,
            reshard_after_forward=settings.reshard,
            ignore=ignored,
            tensor_plan="auto" if settings.sizes[2] > 1 else None,
            recompute=settings.recompute,
            offload=settings.offload,
            compile=self.compile,
            **options,
        )
        exempt_fp32_modules(model)
        vars(model)[_IS_OURS] = True
        for module in ignored:
            module.to(self.device)
        if module_state.units_under(model):
            self._log(model, self._summary(model, len(ignored), options))

    def _check(self, model: nn.Module, *, is_first: bool) -> None:
        name = type(model).__name__
        if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
            raise ValueError(
                f"This {name} is wrapped in DistributedDataParallel. Prepare the plain model."
            )
        if getattr(model, "is_distributed_loading_by_transformers", False):
            raise ValueError(
                f"This {name} was distributed by transformers. Load it without "
                "distributed_config, and set the sizes in parallelism_config. Its ep_size is "
                "expert_parallel in fsdp_config."
            )
        if is_first and self.has_initialiser and any(p.is_meta for p in model.parameters()):
            raise ValueError(
                f"param_init_fn cannot initialise this {name}, which is on the meta device. Call "
                "shardwise.shard(model, init=...) before prepare."
            )

    def _classes_in(self, model: nn.Module) -> list[str]:
        names = self.settings.units if isinstance(self.settings.units, tuple) else ()
        return [name for name in names if any(is_of_class(m, name) for m in model.modules())]

    def _units(self, model: nn.Module, *, trains: bool) -> Any:
        names = self.settings.units
        if not isinstance(names, tuple) or not names:
            return names
        self.notice(model)
        if trains and (absent := sorted(set(names) - self._classes_seen)):
            try:
                read_units(absent, model)
            except ValueError as error:
                text = str(error).removeprefix("units").replace("use 'auto'", "remove the key")
                raise ValueError(f"transformer_layer_cls_to_wrap{text}") from None
        if not (own := self._classes_in(model)):
            return "auto"
        # As in Accelerate, the embeddings do not stay gathered along with the root.
        heads = read_units(own, model)(model) | _embeddings(model)
        return weakref.WeakSet(heads).__contains__  # Each of them keeps this function.

    def _ignored(self, model: nn.Module) -> list[nn.Module]:
        given = self.settings.ignored
        named = {
            name: each
            for name, each in model.named_modules()
            if (given.fullmatch(name) if isinstance(given, re.Pattern) else each in given)
        }
        if isinstance(given, re.Pattern) and not named:
            warnings.warn(
                f"ignored_modules: {given.pattern!r} is the full name of no module of this "
                f"{type(model).__name__}.",
                stacklevel=2,
            )
        for name, module in named.items():
            if any(each.requires_grad for each in module.parameters()):
                raise ValueError(
                    f"ignored_modules has {name}, which trains. Its gradients would not be "
                    "averaged over the ranks. Freeze it, or take it out of ignored_modules."
                )
        return list(named.values())

    def _check_earlier(self, model: nn.Module, units: list[Unit]) -> None:
        state, unit = module_state.with_weights_under(model)[0], units[0]
        settings, name, dims = self.settings, type(model).__name__, state.mesh.dims
        if (tensor := dims.model_parallel_size) != settings.sizes[2]:
            raise ValueError(
                f"This {name} is split over {tensor} tensor ranks, which take "
                f"the same batch, and tp_size in parallelism_config is {settings.sizes[2]}. Make "
                "the two agree."
            )
        if (context := state.parallelism.context_size) != settings.context:
            raise ValueError(
                f"This {name} splits its sequence over {context} context ranks, which take the "
                f"same batch, and cp_size in parallelism_config is {settings.context}. Make the "
                "two agree."
            )
        sharding, experts = dims[SHARD].size, _expert_size(units)
        blocks = list(filter(None, map(module_state.find, model.modules())))
        wanted = self.precision.param_dtype
        lacking = {
            "mesh": settings.is_mesh_chosen and sharding != settings.sizes[1] * context,
            "precision": wanted is not None and wanted != unit.precision.param_dtype,
            "units": settings.units != "auto",
            "reshard_after_forward": not settings.reshard and unit.reshard.after_forward,
            "offload": settings.offload and unit.mesh.offloader is None,
            "recompute": settings.recompute
            and not any(
                each.block.offloads_inputs
                if settings.recompute == "offload"
                else each.block.recomputes
                for each in blocks
            ),
            "compile": self.compile and not any(each.block.compiled for each in blocks),
            "ignore": settings.ignored,
            **settings.options,
            "expert_parallel": settings.options.get("expert_parallel", experts) != experts,
        }
        if names := [key for key, value in lacking.items() if value]:
            warnings.warn(
                f"This {name} is sharded already, so the job's settings for {', '.join(names)} do "
                "not reach it. Pass them to shardwise.from_pretrained or shardwise.shard.",
                stacklevel=2,
            )

    def _summary(self, model: nn.Module, ignored: int, options: dict[str, Any]) -> str:
        settings, dtype = self.settings, self.precision.param_dtype
        units = module_state.units_under(model)
        notes = {
            f"in {len(units)} unit{'s' * (len(units) > 1)}, {_layout(model)}": True,
            f"computing in {str(dtype).removeprefix('torch.')}": dtype,
            "kept gathered until backward": not settings.reshard,
            "offloaded": settings.offload,
            "recomputing its blocks": settings.recompute,
            "offloading their inputs": settings.recompute == "offload",
            **{
                f"with {name}={value}": True
                for name, value in options.items()
                if name != "expert_parallel"
            },
            "compiling its blocks": self.compile,
            f"with {ignored} modules ignored": ignored,
        }
        text = ", ".join(note for note, applies in notes.items() if applies)
        return f"is {text}" + (f". No effect: {', '.join(settings.idle)}" if settings.idle else "")

    def _log(self, model: nn.Module, text: str) -> None:
        if torch.distributed.get_rank():
            return
        line = f"shardwise: {type(model).__name__} {text}."
        if _logger.hasHandlers() and _logger.isEnabledFor(logging.INFO):
            _logger.info(line)
        elif _logger.level <= logging.INFO:  # Most scripts set up no logging.
            print(line, file=sys.stderr, flush=True)


def _expert_size(units: list[Unit]) -> int:
    return max(each.mesh.dims[EXPERT].size for each in units)


def _layout(model: nn.Module) -> str:
    state = module_state.with_weights_under(model)[0]
    dims = state.mesh.dims
    axes = {
        "replicated": dims[REPLICATE].size,
        "split by tensor parallelism": dims.model_parallel_size,
        "with the sequence split": state.parallelism.context_size,
        "with the experts divided": _expert_size(module_state.units_under(model)),
    }
    more = "".join(f", {text} {size} ways" for text, size in axes.items() if size > 1)
    ranks = dims[SHARD].size
    return f"sharded over {ranks} rank{'s' * (ranks > 1)}{more}"


def _embeddings(model: Any) -> set[nn.Module]:
    names = ("get_input_embeddings", "get_output_embeddings")
    return {each for name in names if (each := _module_from(model, name)) is not None}


def _module_from(model: Any, getter: str) -> nn.Module | None:
    try:
        return getattr(model, getter)()
    except (AttributeError, NotImplementedError):
        return None


def keep_master_weights(model: nn.Module) -> None:
    """For units that have no `param_dtype`, and so get their mixed precision from autocast alone.

    What trains there gets fp32 shards now, as in Accelerate's FSDP. Other units wait until a
    weight first trains.
    """
    for unit in module_state.units_under(model):
        precision = unit.precision
        if precision.master_weights and precision.param_dtype is None:
            for weight in unit.trainable():
                master_weights.promote(weight)
            patches.for_mixed_precision()
