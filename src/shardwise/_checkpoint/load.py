"""`shardwise.load`: plan and check everything first, and only then change the run."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from shardwise._checkpoint import (
    across_stages,
    exports_beside,
    hf_loading,
    optimizer_lists,
    optimizers,
    randomness,
)
from shardwise._checkpoint.group import CheckpointGroup, group_of, unwrapped
from shardwise._checkpoint.restore import Plan, has_shards
from shardwise._checkpoint.snapshot import devices_of, read_extra
from shardwise._checkpoint.streaming import SharedFolder
from shardwise._comm.votes import Vote
from shardwise._files import checks, dcp, rereading, sources, stored
from shardwise._files.checks import MismatchError
from shardwise._files.folder import Folder
from shardwise._files.sources import Source
from shardwise._files.storage import Location, read_path
from shardwise._files.trees import StateOf
from shardwise._files.urls import Url
from shardwise._hooks.optimizers import half_stepped
from shardwise._modules import module_state

_PHASE = "load()"
_OPTIMIZER_KEYS = ("optimizer", "optim", "optimizer_state_dict", "optimizer_state", "opt")


def load(
    path: str | os.PathLike[str] | Url,
    model: nn.Module | Sequence[nn.Module],
    optimizer: Any = None,
    *,
    extra: dict[str, Any] | None = None,
    strict: bool = True,
) -> dict[str, Any]:
    """Restore a run in place, on any number of ranks. Every rank calls this.

        extra = {"scheduler": scheduler, "step": 0}
        shardwise.load("runs/last", model, optimizer, extra=extra)    # sets extra["step"]

    Opens what `save` and `export` wrote, torch's distributed checkpoints, safetensors files and
    folders, and `torch.save`d state dicts. The model need not be sharded. Checksums, names and
    shapes are checked before anything changes. With an optimizer or `extra`, the random number
    generators are restored too.

    In a folder with both a checkpoint and an export, an optimizer or `extra` selects the
    checkpoint. Without them the two must have the same weights, or the path must name one file.

    Args:
        optimizer: One optimizer, or a list of them.
        extra: By name, objects to restore in place, and plain values to replace in this dict.
        strict: `False` allows missing and unexpected names. Shapes must match either way.
            It also allows an optimizer of another class with the same settings, and entries of
            `extra` that differed between ranks on another number of ranks.

    Returns:
        The entries of `extra`, and any other plain values that were saved in it.

    Raises:
        FileNotFoundError: Nothing was ever saved there. A damaged checkpoint is another `OSError`.
    """
    model = unwrapped(model, _PHASE)
    group = group_of(model, _PHASE, writes=False)
    with group.together():
        own = read_path(path, _PHASE)
        wanted = read_extra(extra, optimizer)
    elsewhere = across_stages.names_elsewhere(group, model)
    resumes = optimizer is not None or extra is not None
    is_chosen = resumes or own.name == dcp.METADATA
    parse = sources.open_any if is_chosen else exports_beside.open_both

    def attempt() -> dict[str, Any]:
        with _restoring(group, own, parse, model, wanted, strict=strict) as (source, plan):
            plan.resumes = resumes
            plan.names = optimizer_lists.with_outsiders(plan.names, optimizer)
            planner = _Planner(plan, source, group, strict=strict)
            values = planner.add_states(model, optimizer, wanted, elsewhere)
            if resumes:
                planner.add_generators(model)
            exports_beside.check_same(group, model, source)
        return values

    decide = functools.partial(_tries_again, group)
    values = rereading.until_whole(own, attempt, watches=group.is_first, decide=decide)
    half_stepped.difference_update(module_state.units_under(model))
    if isinstance(extra, MutableMapping):
        extra.update({key: values[key] for key in extra if key in values})
    return {**wanted, **values}


def _tries_again(group: CheckpointGroup, curable: bool, changed: bool) -> bool:
    if group.ranks > 1 and group.control.watchdog.broken:
        return False
    verdict = group.agree(Vote({"curable": curable}, {"changed": changed}))
    return bool(verdict.lowest["curable"] and verdict.union["changed"])


def load_part(path: Location, model: nn.Module, target: Any) -> None:
    """Restore an optimizer of the model, or another object, from its own file or folder."""
    group = group_of(model, _PHASE, writes=False)
    with _restoring(group, path, sources.open_any, model, {}, strict=True) as (source, plan):
        state = source.contents
        is_wrapped = list(state) == ["optimizer"] and isinstance(target, Optimizer)
        saved = sources.resolved(state["optimizer"] if is_wrapped else state, source.label)
        plan.value(target, saved, "optimizer" if isinstance(target, Optimizer) else path.name)


@contextlib.contextmanager
def _restoring(
    group: CheckpointGroup,
    path: Location,
    parse: Callable[[Folder, str | None], Source],
    model: nn.Module,
    extra: Mapping[str, Any],
    *,
    strict: bool,
) -> Iterator[tuple[Source, Plan]]:
    """Open `path`, let the caller fill in a plan, and then carry the plan out on all ranks."""

    def own_folder(file: str | None) -> Location:
        return path.parent if file or path.name == dcp.METADATA else path

    shared = SharedFolder(group, lambda: sources.split_path(path), own_folder, parse)
    with contextlib.closing(shared):
        source = shared.found
        with shared.reading():
            names = optimizers.parameter_names(model, extra)
            plan = Plan(model, names, source.label, strict=strict)
            yield source, plan
        with shared.reading():
            if source.manifest is not None and group.is_first:
                source.manifest.verify_for_torch()
            stored.run(plan.early, shared.folder.threads)
        with shared.reading():
            stored.run(plan.late, shared.folder.threads)
    with group.together():
        for step in plan.steps:
            step()


class _Planner:
    """Looks up this rank's version of each state in the source, and adds it to the plan."""

    def __init__(self, plan: Plan, source: Source, group: CheckpointGroup, *, strict: bool) -> None:
        self._plan, self._source, self._strict = plan, source, strict
        self._rank, self._ranks = group.rank, group.ranks
        if group.is_alone and dist.is_initialized():
            self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._saved_ranks = source.manifest.ranks if source.manifest else 1
        self._model_rank = self._rank if self._ranks == self._saved_ranks else 0

    def add_states(
        self, model: nn.Module, optimizer: Any, extra: Mapping[str, Any], elsewhere: set[str]
    ) -> dict[str, Any]:
        """`elsewhere` has the names that belong to other stages of a pipeline."""
        plan, source = self._plan, self._source
        weights, partial = source.weights(self._model_rank), False
        if source.manifest is None:
            weights, partial = hf_loading.under_own_names(
                model, weights, source, strict=self._strict
            )
        if elsewhere:
            weights = {name: each for name, each in weights.items() if name not in elsewhere}
        plan.module(model, weights, "the model", partial=partial)
        self._add_optimizers(optimizer, elsewhere)
        for key in extra:
            if source.manifest is not None and f"rng.extra.{key}" in source.manifest.states:
                plan.shufflers[key] = self._state(f"rng.extra.{key}")
        values = {
            key: plan.value(target, saved, key)
            for key, target in extra.items()
            for saved in self._find(f"extra.{key}", (key, f"{key}_state_dict"))
        }
        for key in source.manifest.states if source.manifest else ():
            name = key.removeprefix("extra.")
            if name != key and name not in extra:
                saved = self._state(key)
                if not isinstance(saved, StateOf) and not has_shards(saved):
                    values[name] = plan.value(None, saved, name)
        return values

    def _add_optimizers(self, given: Any, elsewhere: set[str]) -> None:
        plan, manifest = self._plan, self._source.manifest
        if manifest is None and optimizer_lists.is_list(given) and len(given) > 1:
            raise MismatchError(
                f"{self._source.label} is not from shardwise.save, so it has no list of "
                "optimizers. Pass each in `extra`, under the name that it has there."
            )
        prefix = f"{optimizer_lists.SEVERAL}."
        has_several = manifest and any(key.startswith(prefix) for key in manifest.states)
        for kind, alike in optimizer_lists.by_class(given).items():
            key = prefix + kind if has_several else optimizer_lists.ONE
            for optimizer in alike:
                others = elsewhere | optimizer_lists.names_of_others(optimizer, alike, plan.names)
                sizes = [len(each["params"]) for each in getattr(optimizer, "param_groups", ())]
                for saved in self._find(key, _OPTIMIZER_KEYS):
                    own = across_stages.own_optimizer(saved, others, sizes)
                    plan.value(optimizer, own, "optimizer")

    def _state(self, key: str) -> Any:
        assert self._source.manifest is not None
        rank = self._model_rank if optimizer_lists.is_key(key) else self._rank % self._saved_ranks
        return self._source.manifest.state(key, rank)

    def _find(self, key: str, foreign_keys: tuple[str, ...]) -> list[Any]:
        """Return a list with the saved state, which is empty if there is none."""
        source, name = self._source, key.removeprefix("extra.")
        if source.manifest is None:
            top = source.top()
            inner = top.get("extra")
            top = {**top, **inner} if isinstance(inner, dict) else top
            known = [str(each) for each in top]
            found = [
                sources.resolved(top[each], source.label) for each in foreign_keys if each in top
            ]
        else:
            known = [k.removeprefix("extra.") for k in source.manifest.states if k[:4] != "rng."]
            found = [self._state(key)] if key in source.manifest.states else []
            moved = self._ranks != self._saved_ranks and name != key
            if found and moved and self._strict and source.manifest.differs(key):
                raise MismatchError(
                    f"In {source.label}, {name} differed among the {self._saved_ranks} ranks that "
                    f"saved it, and there are {self._ranks} now. A loader would repeat or skip "
                    f"samples. Resume on {self._saved_ranks} ranks, leave {name} out, or pass "
                    f"strict=False to give rank r what rank r % {self._saved_ranks} had."
                )
        if not found and self._strict:
            raise MismatchError(
                f"{source.label} has no {name}, only {checks.some(known)}. Leave it out, or pass "
                "strict=False to restore what is there."
            )
        return found[:1]

    def add_generators(self, model: nn.Module) -> None:
        manifest = self._source.manifest
        for name, generator in randomness.of_process(devices_of(model)).items():
            key = f"rng.{name}"
            if manifest is None or key not in manifest.states:
                continue
            state = self._state(key)
            step = functools.partial(generator.set, state)
            # Ranks that drew the same numbers go on doing so. Otherwise a new rank needs its own.
            if self._rank >= manifest.ranks and (manifest.differs(key) or manifest.ranks == 1):
                step = functools.partial(generator.seed, randomness.seed_for(self._rank, state))
            self._plan.steps.append(step)
