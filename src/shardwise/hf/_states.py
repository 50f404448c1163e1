"""Saving a run in shardwise's format, and loading that or Accelerate's and Trainer's own."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate.checkpointing import load_accelerator_state
from torch import nn

from shardwise._checkpoint import hf_saving
from shardwise._checkpoint.group import group_of, unwrapped
from shardwise._checkpoint.load import load, load_part
from shardwise._checkpoint.save import save
from shardwise._files import dcp, manifest, safetensors, sources, storage
from shardwise._files.checks import MismatchError
from shardwise._files.sources import ADAPTER
from shardwise._files.storage import Location, read_path
from shardwise._files.store_folder import open_folder
from shardwise._files.urls import Url
from shardwise.hf import _local_copies


def is_ours(folder: Location) -> bool:
    """Whether `folder` has a shardwise checkpoint, even a damaged one, which `load` reports."""
    names = storage.names_in(folder)
    return dcp.METADATA in names or any(map(manifest.OWN_FILE.fullmatch, names))


def numbered(folder: Location, prefix: str) -> list[Location]:
    """The entries of `folder` that are named `prefix` and a number, in ascending order."""
    found = [each for each in folder.glob(f"{prefix}*") if each.name[len(prefix) :].isdecimal()]
    return sorted(found, key=lambda each: int(each.name[len(prefix) :]))


def inner(optimizer: Any) -> Any:
    """Unwrap Accelerate's optimizer wrappers."""
    while type(optimizer).__module__.startswith("accelerate."):
        optimizer = optimizer.optimizer
    return optimizer


# What the stock classes save, under DDP and under both kinds of FSDP's state dicts


def _first(folder: Location, names: list[str]) -> Location | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


def stock_model(folder: Location, index: int = 0) -> Location | None:
    ending = f"_{index}" if index else ""
    names = [f"pytorch_model_fsdp_{index}", f"pytorch_model_fsdp{ending}.bin"]
    return _first(folder, [*names, f"model{ending}.safetensors", f"pytorch_model{ending}.bin"])


def load_stock_optimizer(
    folder: Location, model: nn.Module, optimizer: Any, index: int = 0
) -> bool:
    ending = f"_{index}" if index else ""
    found = _first(folder, [f"optimizer_{index}", f"optimizer{ending}.bin", "optimizer.pt"])
    if found is not None:
        load_part(found, model, inner(optimizer))
    return found is not None


# Trainer


@contextlib.contextmanager
def without_base(model: nn.Module, folder: Location) -> Iterator[None]:
    """Omit an adapter model's frozen weights from its state dict: the script loads them again.

    It keeps those that PEFT has put in the adapter's file there, such as resized embeddings.
    """
    model = unwrapped(model, "save()")
    if not hf_saving.has_adapters(model):
        yield
        return
    adapters, kept = set(model.peft_config), set[str]()  # type: ignore[arg-type]
    for path in (each for depth in ("", "*/") for each in folder.glob(depth + ADAPTER)):
        with contextlib.closing(open_folder(path.parent)) as files:
            kept.update(safetensors.read(files, path.name))
    base = [
        name
        for name, each in model.named_parameters(remove_duplicate=False)
        if not each.requires_grad and adapters.isdisjoint(name.split("."))
        if kept.isdisjoint((name, f"base_model.model.{name}"))
    ]

    def drop(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for name in base:
            state.pop(prefix + name, None)

    with model.register_state_dict_post_hook(drop):
        yield


# Accelerator


def _parts(accelerator: Any) -> tuple[nn.Module, Any, dict[str, Any]]:
    """Return the model, optimizer and `extra` for `save` and `load`. The keys end up in files."""
    groups = {
        "model": accelerator._models,
        "optimizer": [inner(each) for each in accelerator._optimizers],
        "scheduler": accelerator._schedulers,
        "loader": [e for e in accelerator._dataloaders if getattr(e, "use_stateful_dataloader", 0)],
        "scaler": [accelerator.scaler] if accelerator.scaler else [],
        "custom": accelerator._custom_objects,
    }
    extra = {f"{kind}_{i}": each for kind, group in groups.items() for i, each in enumerate(group)}
    extra["step"] = accelerator.step
    return extra.pop("model_0", nn.Module()), extra.pop("optimizer_0", None), extra


def _checkpoints(accelerator: Any) -> Location:
    return read_path(accelerator.project_dir, "project_dir") / "checkpoints"


def _complete(accelerator: Any) -> list[Location]:
    """The finished checkpoints: they have the last file that we write, or that Accelerate does."""
    found = numbered(_checkpoints(accelerator), "checkpoint_")
    return [each for each in found if _first(each, [dcp.METADATA, "random_states_0.pkl"])]


def save_state(accelerator: Any, given: Any) -> Path | str:
    """Save everything in one checkpoint, and remove older ones only once it is complete."""
    project = accelerator.project_configuration
    is_numbered = project.automatic_checkpoint_naming
    if is_numbered:
        folder = _checkpoints(accelerator) / f"checkpoint_{project.iteration}"
        if folder in _complete(accelerator):
            raise ValueError(
                f"{folder} exists already. Set project_configuration.iteration to go on after it."
            )
    elif given is None:
        raise ValueError("save_state needs a folder, or automatic_checkpoint_naming.")
    else:
        folder = read_path(given, "save_state()")
    # Accelerate passes a `Path` on as it is, and makes a string of a numbered folder.
    keeps_type = isinstance(folder, Url) or (isinstance(given, Path) and not is_numbered)
    _run_save_hooks(accelerator, folder if keeps_type else str(folder))
    model, optimizer, extra = _parts(accelerator)
    save(folder, model, optimizer, extra=extra)
    project.iteration += 1
    if is_numbered and project.total_limit is not None:
        if accelerator.is_main_process:
            older = [each for each in _complete(accelerator) if each != folder]
            for each in older[: max(len(older) + 1 - project.total_limit, 0)]:
                storage.remove_checkpoint(each)
        accelerator.wait_for_everyone()
    return folder.address if isinstance(folder, Url) else folder


def _run_save_hooks(accelerator: Any, folder: Location | str) -> None:
    """The hooks get lists of their own. What they pop, often on one rank only, is still saved."""
    if not (hooks := list(accelerator._save_model_state_pre_hook.values())):
        return
    with (
        group_of(_parts(accelerator)[0], "save_state()", writes=True).together(),
        _local_copies.for_writing(folder, "save_state()", replaces=True) as local,
    ):
        Path(local).mkdir(parents=True, exist_ok=True)
        models = list(accelerator._models)
        weights = [each.state_dict() for each in models]
        for hook in hooks:
            hook(models, weights, local)


def load_state(accelerator: Any, given: Any, *, strict: bool) -> None:
    if given is not None:
        folder = read_path(given, "load_state()")
    elif not accelerator.project_configuration.automatic_checkpoint_naming:
        raise ValueError("load_state needs a folder, or automatic_checkpoint_naming.")
    elif found := _complete(accelerator):
        folder = found[-1]
    else:
        raise FileNotFoundError(f"{_checkpoints(accelerator).parent} has no complete checkpoint.")
    group = group_of(_parts(accelerator)[0], "load_state()", writes=False)
    with group.together() as vote:
        if not folder.is_dir():
            raise ValueError(f"There is no folder {folder} to load the state from. Check the path.")
        if strict and group.is_first:
            _check_custom_objects(accelerator, folder)
        left = list(accelerator._models)
        if hooks := list(accelerator._load_model_state_pre_hook.values()):
            with _local_copies.for_reading(folder, _is_not_ours) as local:
                for hook in hooks:
                    hook(left, local)
        vote.compare("left", sum(1 << i for i, m in enumerate(accelerator._models) if m in left))
    if is_ours(folder):  # It has every model, exactly, whereas a hook's own file may be rounded.
        model, optimizer, extra = _parts(accelerator)
        accelerator.step = load(folder, model, optimizer, extra=extra, strict=strict)["step"]
    elif any(folder.glob("pytorch_model_fsdp*")):  # Under FSDP, hooks cannot pop a model either.
        _load_stock_state(accelerator, folder, accelerator._models, strict=strict)
    elif vote.differs("left"):
        raise RuntimeError(
            f"The load hooks popped different models on different ranks, and {folder} has only "
            "those that its save hooks left. Pop and load them on every rank."
        )
    else:
        _load_stock_state(accelerator, folder, left, strict=strict)


def _is_not_ours(name: str) -> bool:
    return name != dcp.METADATA and not manifest.OWN_FILE.fullmatch(name)


def _check_custom_objects(accelerator: Any, folder: Location) -> None:
    """Objects are matched by their order, so with one too few, the rest may get another's state."""
    with contextlib.closing(open_folder(folder)) as files:
        own = sources.open_any(files, None).manifest if is_ours(folder) else None
        names = files.listing() if own is None else own.states
    pattern = re.compile(r"extra\.custom_\d+|custom_checkpoint_\d+\.pkl")
    saved = sum(pattern.fullmatch(name) is not None for name in names)
    if saved != (registered := len(accelerator._custom_objects)):
        raise _CountError(
            f"{folder} has the states of {saved} custom objects, and {registered} are registered. "
            "Call register_for_checkpointing as the run that saved it did, or pass strict=False."
        )


class _CountError(MismatchError, RuntimeError):
    """Accelerate raises a `RuntimeError` here, and `load` a `MismatchError`."""


def _load_stock_state(
    accelerator: Any, folder: Location, saved: list[nn.Module], *, strict: bool
) -> None:
    """`saved` are the models that have a file there, which is numbered by its place among them."""
    models = accelerator._models or [nn.Module()]
    for index, model in enumerate(saved):
        if (found := stock_model(folder, index)) is None:
            raise FileNotFoundError(f"{folder} has no weights for model {index}. Check the path.")
        load(found, model, strict=strict)
    for index, optimizer in enumerate(accelerator._optimizers):
        own = {id(each) for group in optimizer.param_groups for each in group["params"]}
        model = max(models, key=lambda each: len(own.intersection(map(id, each.parameters()))))
        if not load_stock_optimizer(folder, model, optimizer, index):
            raise FileNotFoundError(f"{folder} has no state for optimizer {index}.")
    for index, each in enumerate(accelerator._custom_objects):
        load_part(folder / f"custom_checkpoint_{index}.pkl", models[0], each)
    others = (accelerator._schedulers, accelerator._dataloaders, accelerator.process_index)
    small = ("scheduler", "sampler", "dl_state", "scaler", f"random_states_{others[2]}.")
    with _local_copies.for_reading(folder, lambda name: name.startswith(small)) as local:
        found = load_accelerator_state(local, [], [], *others, accelerator.scaler)
    accelerator.step = found.get("step", accelerator.step)
