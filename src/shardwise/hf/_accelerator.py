"""`Accelerator`. The stock class believes that the job is plain data parallel, and never wraps."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import accelerate
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, DynamoBackend, TorchDynamoPlugin, recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise import _options
from shardwise._api.clip import clip_grad_norm_
from shardwise._api.lookup import is_called_alone, runtimes_of
from shardwise._api.state import full_state_dict
from shardwise._checkpoint.group import unwrapped
from shardwise._checkpoint.paths import refuse_mangled, refuse_url
from shardwise._eager.saving import with_full_tensors
from shardwise._engine.runtime import Runtime
from shardwise._files import unread
from shardwise._hooks import out_of_memory
from shardwise._hooks.optimizers import rebind
from shardwise._modules import module_state
from shardwise._options import Precision
from shardwise._patching import attributes, variables
from shardwise._setup import world
from shardwise.hf import _local_copies, _model_files, _models, _saving, _sources, _states
from shardwise.hf._keys import ParsedKey
from shardwise.hf._settings import Settings, settle

_Stock: Any = accelerate.Accelerator
_OTHER_ENGINES = {
    "ACCELERATE_USE_DEEPSPEED": ("deepspeed_plugin", "deepspeed_plugins"),
    "ACCELERATE_USE_MEGATRON_LM": ("megatron_lm_plugin",),
}

said_to_trainer: contextvars.ContextVar[Sequence[ParsedKey]] = contextvars.ContextVar(
    "said", default=()
)


def use_cpu_ranks() -> None:
    """Without this variable, Accelerate lets each rank of a job on CPUs train by itself."""
    has_device = torch.accelerator.current_accelerator(check_available=True) is not None
    if not has_device and _ranks() > 1:
        os.environ["ACCELERATE_USE_CPU"] = "true"


def _ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


class Accelerator(_Stock):
    """Accelerate's `Accelerator`, whose `prepare` shards each model with shardwise.

        accelerator = shardwise.hf.Accelerator()    # accelerate launch --config_file fsdp.yaml
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    It takes the same arguments, and reads FSDP's settings from the launcher and the plugin.
    """

    made = 0
    scaler: Any
    _parallelism: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(_Stock).bind(*args, **kwargs).arguments
        _refuse_other_engines(given)
        refuse_mangled(given.get("project_dir"), "project_dir")
        refuse_mangled(getattr(given.get("project_config"), "project_dir", None), "project_dir")
        plugin, parallelism = given.pop("fsdp_plugin", None), given.pop("parallelism_config", None)
        if plugin is not None and not isinstance(plugin, accelerate.FullyShardedDataParallelPlugin):
            raise TypeError("fsdp_plugin must be a FullyShardedDataParallelPlugin.")
        said = [*_sources.of_launcher(), *said_to_trainer.get()]
        said += [] if plugin is None else _sources.of_plugin(plugin)
        said += [] if parallelism is None else _sources.of_parallelism(parallelism)
        settings = settle(said, _ranks())
        dynamo = given.pop("dynamo_plugin", None)
        dynamo = dynamo or TorchDynamoPlugin(backend=given.pop("dynamo_backend", None))

        use_cpu_ranks()
        _forget_lone_state()
        with variables(ACCELERATE_USE_FSDP="false", ACCELERATE_USE_PARALLELISM_CONFIG="false"):
            super().__init__(**given, dynamo_plugin=TorchDynamoPlugin(backend="no"))
        self._check_state()
        if self.device.type == "cpu" and not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        if self.device.type == "cpu":
            world.stop_at_exit()
        if self.mixed_precision == "fp16" and self.scaler is None:  # As on other devices.
            options = self.scaler_handler.to_kwargs() if self.scaler_handler else {}
            self.native_amp, self.scaler = True, torch.amp.GradScaler(self.device.type, **options)
        if parallelism is not None or settings.is_mesh_chosen:
            self._parallelism = _as_reported(settings)
        self._sharder = _models.Sharder(
            settings,
            _precision(self.mixed_precision, getattr(plugin, "mixed_precision_policy", None)),
            _compile_options(dynamo),
            self.device,
            _is_the_users(getattr(plugin, "param_init_fn", None)),
        )
        self._mesh = None
        if self._parallelism is not None and _ranks() > 1:
            config, kind = self._parallelism, self.device.type
            self._mesh = config.device_mesh = world.shared_mesh(
                ("accelerate", kind, *settings.sizes[:2], settings.copies),
                lambda: config.get_device_mesh(kind),
            )
        Accelerator.made += 1

    __init__.__signature__ = inspect.signature(_Stock.__init__)  # type: ignore[attr-defined]

    def _check_state(self) -> None:
        if self.distributed_type == DistributedType.FSDP:
            raise RuntimeError(
                "A stock Accelerator or Trainer has set this process up for torch's FSDP. Import "
                "those from shardwise.hf too, or launch with `-m shardwise.hf SCRIPT`."
            )
        if self.distributed_type == DistributedType.XLA or self.num_processes != _ranks():
            raise RuntimeError(
                f"Accelerate sees {self.num_processes} processes ({self.distributed_type.value}) "
                f"in a job of {_ranks()} ranks, which shardwise.hf cannot keep in step. Start it "
                "with `accelerate launch` or torchrun, on GPUs or CPUs."
            )
        if self.mixed_precision == "fp8" and self.fp8_backend != "AO":
            raise ValueError(
                f"mixed_precision: fp8 works with torchao, and not with {self.fp8_backend.value}. "
                "Set backend: AO in fp8_config, or pass AORecipeKwargs."
            )
        if self.ddp_handler is not None and self.ddp_handler.comm_hook.value != "no":
            raise ValueError("comm_hook is for DDP, and cannot be honoured. Remove it.")
        if self.project_configuration.save_on_each_node:
            raise ValueError(f"save_on_each_node cannot be honoured. {SHARED_FOLDER}")

    @property
    def parallelism_config(self) -> Any:
        return self._parallelism

    @property
    def torch_device_mesh(self) -> Any:
        return self._mesh

    # Preparing

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        for each in args:
            if isinstance(each, nn.Module):
                self._sharder.notice(each)
        return super().prepare(*args, device_placement=device_placement)

    def _prepare_ao(self, *args: Any) -> Any:
        """For float8 all-gathers torchao makes new parameters, which optimizers have to follow."""
        models = [each for each in args if isinstance(each, nn.Module) and each not in self._models]
        for model in models:
            if module_state.units_under(model):
                raise ValueError(
                    f"This {type(model).__name__} is sharded already, so mixed_precision: fp8 "
                    "cannot convert its layers. Prepare the plain model."
                )
        before = [dict(model.named_parameters(remove_duplicate=False)) for model in models]
        for parameter in (each for named in before for each in named.values()):
            unread.materialize(parameter)
        super()._prepare_ao(*models)
        new = {
            id(named[name]): each
            for model, named in zip(models, before, strict=True)
            for name, each in model.named_parameters(remove_duplicate=False)
            if each is not named[name]
        }
        for optimizer in (*self._optimizers, *args):
            for group in optimizer.param_groups if isinstance(optimizer, Optimizer) else ():
                for index, old in enumerate(group["params"]):
                    group["params"][index] = new.get(id(old), old)
                    if id(old) in new and old in optimizer.state:
                        optimizer.state[new[id(old)]] = optimizer.state.pop(old)
        return args

    def _prepare_tp(self, *args: Any) -> Any:
        return args

    def prepare_model(
        self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
    ) -> nn.Module:
        self._sharder.shard(model, trains=not evaluation_mode)
        _saving.attach(model)
        if self.mixed_precision != "no" and not evaluation_mode:
            _models.keep_master_weights(model)
        for optimizer in self._optimizers:
            rebind(_states.inner(optimizer))
        if model in self._models:
            return model
        if getattr(model, "_is_accelerate_prepared", False):
            self._models.append(model)
            return model
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        rebind(_states.inner(optimizer))
        return super().prepare_optimizer(optimizer, device_placement=False)

    def prepare_data_loader(
        self, data_loader: Any, device_placement: Any = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        """The ranks along the context and tensor axes get one batch."""
        args = (device_placement, slice_fn_for_dispatch)
        copies, config = self._sharder.settings.copies, self.dataloader_config
        if copies == 1 or getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader, *args)
        # Accelerate's dispatcher would give one batch to all ranks, or a slice of it to each.
        can_dispatch = copies == self.num_processes and not config.split_batches
        if config.dispatch_batches and not can_dispatch:
            raise ValueError(
                f"dispatch_batches cannot give one batch to each group of {copies} context or "
                "tensor ranks in this job. Set it to false."
            )
        seed: Any = getattr(data_loader, "worker_init_fn", None)
        if isinstance(seed, functools.partial) and seed.keywords.get("rank") == self.process_index:
            # Trainer's workers would draw other random numbers on each rank of a group.
            data_loader.worker_init_fn = functools.partial(seed, rank=self.process_index // copies)
        with attributes(
            config, dispatch_batches=config.dispatch_batches if can_dispatch else False
        ):
            return super().prepare_data_loader(data_loader, *args)

    # Training

    @contextlib.contextmanager
    def maybe_context_parallel(
        self, buffers: Any = None, buffer_seq_dims: Any = None, no_restore_buffers: Any = None
    ) -> Iterator[None]:
        """The buffers stay whole. The model splits the sequence itself, here and anywhere else."""
        yield

    @contextlib.contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        """Each microbatch is still reduced among the ranks that shard. Only replicas wait."""
        units = module_state.units_under(model) if isinstance(model, nn.Module) else []
        with contextlib.ExitStack() as stack:
            for unit in (each for each in units if each.transports.all_reduce):
                stack.enter_context(attributes(unit.grad_policy, all_reduce=False))
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """All ranks raise if one runs out of memory, even before backward reaches the model."""
        runtime = self._runtime()
        before = None if runtime is None else runtime.passes.backward_count
        try:
            super().backward(loss, **kwargs)
        except RuntimeError as error:
            if runtime is not None and runtime.passes.backward_count == before:
                out_of_memory.tell_others(error, "backward", runtime)
            raise

    def _runtime(self) -> Runtime | None:
        """The runtime of the prepared models, found without walking those that are sharded."""
        for model in self._models:
            state = module_state.find(model)
            for runtime in (
                [state.runtime] if state else runtimes_of(module_state.units_under(model))
            ):
                return runtime
        return None

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        self.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    @contextlib.contextmanager
    def join_uneven_inputs(self, joinables: Any, even_batches: Any = None) -> Iterator[None]:
        if not (self.even_batches if even_batches is None else even_batches):
            raise ValueError(
                "join_uneven_inputs cannot be honoured, since all ranks take part in each step. "
                "Keep even_batches, or put forward and backward inside shardwise.join(model)."
            )
        with contextlib.ExitStack() as stack:
            for loader in self._dataloaders:
                if hasattr(sampler := loader.batch_sampler, "even_batches"):
                    stack.enter_context(attributes(sampler, even_batches=True))
            yield

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """The ranks along the context and tensor axes have one batch, which counts once."""
        copies, gather = self._sharder.settings.copies, self.gather
        if copies == 1:
            return super().gather_for_metrics(input_data, use_gather_object)
        if use_gather_object or not _has_only_tensors(input_data):
            own = [] if self.process_index % copies else input_data
            return super().gather_for_metrics(own, use_gather_object=True)

        def once(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (self.num_processes, -1))[::copies].flatten(0, 1)

        with attributes(self, gather=lambda data: recursively_apply(once, gather(data))):
            return super().gather_for_metrics(input_data, use_gather_object)

    # Saving

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Full tensors. If all ranks call this, only the main process gets them, the rest `{}`."""
        model = unwrapped(model, "get_state_dict()") if unwrap else model
        if is_called_alone(model, "get_state_dict()"):
            return with_full_tensors(model.state_dict())
        return full_state_dict(model) if module_state.units_under(model) else model.state_dict()

    def save_model(
        self,
        model: nn.Module,
        save_directory: Any,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """For `.bin` files, or if it calls this alone, the main process holds the full model."""
        refuse_mangled(save_directory, "save_model()")
        if os.path.isfile(save_directory):
            raise NotADirectoryError(
                f"save_model() takes a folder, and {save_directory} is a file."
            )
        is_alone = is_called_alone(model, "save_model()", save_directory)
        if safe_serialization and not is_alone:
            return _model_files.save_model(model, save_directory, max_shard_size)
        with (
            contextlib.nullcontext()
            if is_alone
            else _local_copies.together(model, save_directory, "save_model()"),
            _local_copies.for_writing(save_directory, "save_model()") as folder,
        ):
            super().save_model(model, folder, max_shard_size, safe_serialization)
        if not is_alone:
            self.wait_for_everyone()

    def save_state(
        self, output_dir: Any = None, safe_serialization: bool = True, **save_model_func_kwargs: Any
    ) -> Path | str:
        """One checkpoint, which resumes on any number of ranks.

        A rank that calls this alone writes Accelerate's own files, as under DDP.
        """
        refuse_mangled(output_dir, "save_state()")
        sharded = next((each for each in self._models if module_state.units_under(each)), None)
        if sharded is not None and is_called_alone(sharded, "save_state()", output_dir):
            is_numbered = self.project_configuration.automatic_checkpoint_naming
            cure = "Call it on all ranks."
            refuse_url(self.project_dir if is_numbered else output_dir, "A lone save_state()", cure)
            return super().save_state(output_dir, safe_serialization, **save_model_func_kwargs)
        idle = [*save_model_func_kwargs] + ([] if safe_serialization else ["safe_serialization"])
        if idle:  # Under DDP the keywords have no effect either: they are DeepSpeed's.
            warnings.warn(
                f"save_state() writes a whole shardwise checkpoint, so {', '.join(idle)} has no "
                "effect. For a file of weights, use save_model().",
                stacklevel=2,
            )
        return _states.save_state(self, output_dir)

    def load_state(
        self,
        input_dir: Any = None,
        load_kwargs: dict[str, Any] | None = None,
        *,
        strict: bool = True,
        map_location: str | None = None,
        assign: bool = False,
    ) -> None:
        """It also opens what the stock class has saved. Each tensor goes where its shard is."""
        if map_location not in (None, "cpu", "on_device"):
            raise TypeError(f"map_location is {map_location!r}. Use None, 'cpu' or 'on_device'.")
        # `weights_only` and `mmap` change no value that is loaded.
        refused = [*sorted({*(load_kwargs or ())} - {"weights_only", "mmap"}), *["assign"] * assign]
        if refused:
            raise ValueError(
                f"load_state() cannot honour {refused[0]}, since it reads tensors into the shards "
                "that exist, and unpickles no objects. Leave it out."
            )
        _states.load_state(self, input_dir, strict=strict)


SHARED_FOLDER = "A checkpoint goes to one folder that all hosts share: switch it off."


def _as_reported(settings: Settings) -> Any:
    """The sizes for loaders, Trainer and TRL, in which context ranks count as tensor ranks.

    Both kinds take the whole batch and get the whole loss. With a `cp_size`, those libraries would
    cut the batch, drop its mask, scale the loss for partial sums, and refuse packing.
    """
    with variables(PARALLELISM_CONFIG_CP_SIZE="1", PARALLELISM_CONFIG_SP_SIZE="1"):
        return accelerate.ParallelismConfig(
            dp_replicate_size=settings.sizes[0],
            dp_shard_size=settings.sizes[1],
            tp_size=settings.copies,
        )


def _refuse_other_engines(given: dict[str, Any]) -> None:
    for variable, names in _OTHER_ENGINES.items():
        is_set = os.environ.get(variable, "").lower() == "true"
        if is_set or any(given.get(name) is not None for name in names):
            raise ValueError(
                f"This job is set up for another engine ({variable if is_set else names[0]}). "
                "Launch it with distributed_type: FSDP, and without that engine's config."
            )
    if given.get("torch_tp_plugin") is not None:
        raise ValueError("torch_tp_plugin is not supported. Set tp_size in parallelism_config.")


def _forget_lone_state() -> None:
    """`PartialState()` on CPU ranks takes each for a job of its own."""
    if PartialState._shared_state.get("num_processes", _ranks()) != _ranks():
        AcceleratorState._reset_state(reset_partial_state=True)


def _is_the_users(function: Any) -> bool:
    return function is not None and not getattr(function, "__module__", "").startswith("accelerate")


def _has_only_tensors(value: Any) -> bool:
    try:
        recursively_apply(lambda each: each, value, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _precision(name: str, policy: Any) -> Precision:
    name = "bf16" if name == "fp8" else name  # For all but the float8 products.
    named = _options.read_precision(None if name == "no" else name)
    if policy is None:
        return named
    own = _options.read_precision(policy)
    if own.param_dtype not in (None, torch.float32, named.param_dtype) and name != "no":
        raise ValueError(
            f"mixed_precision_policy has param_dtype={own.param_dtype}, which contradicts "
            f"mixed_precision: {name}. Change or remove one of them."
        )
    casts = getattr(policy, "cast_root_forward_inputs", False) or own.cast_forward_inputs
    return dataclasses.replace(own, cast_forward_inputs=casts)


def _compile_options(plugin: Any) -> dict[str, Any] | bool:
    if plugin.backend == DynamoBackend.NO or plugin.disable:
        return False
    options = {name: getattr(plugin, name) for name in ("fullgraph", "dynamic", "options")}
    mode = None if plugin.mode == "default" else plugin.mode
    return {**options, "backend": plugin.backend.value.lower(), "mode": mode}
