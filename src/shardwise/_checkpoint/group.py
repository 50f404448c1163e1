"""The ranks that save or load together."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._api.lookup import catch_up, runtimes_of
from shardwise._api.shard import device_type_of
from shardwise._api.stages import Pipeline, as_module, pipeline_of
from shardwise._checkpoint import background, interrupted, on_xla, parts
from shardwise._comm import errors
from shardwise._comm.control import ControlGroup
from shardwise._comm.votes import Vote
from shardwise._eager import user_holds
from shardwise._engine.runtime import Runtime
from shardwise._modules import module_state, parameter_table
from shardwise._setup import world
from shardwise._weights.drift import DriftError
from shardwise._weights.shard_tensor import digest

T = TypeVar("T")


class CheckpointGroup:
    """They talk beside the engine, so that a save can go on while the model trains."""

    def __init__(
        self, runtime: Runtime | None, phase: str, pipeline: Pipeline | None = None
    ) -> None:
        """All ranks make one together. Without a `runtime`, this process is alone."""
        self.phase = phase
        self.runtime = runtime
        self.is_alone = runtime is None
        self.members = [0] if runtime is None else runtime.comm.members
        self.rank = 0 if runtime is None else runtime.comm.rank
        self.ranks = len(self.members)
        self.leaders = [0] if pipeline is None else pipeline.leaders
        """The first of the ranks that share each part of a pipeline's model."""
        self.part = 0 if pipeline is None else pipeline.axis.rank
        unseen = background.finish()
        verdict = Vote({"unseen": unseen is not None}, {})
        if runtime is not None:
            verdict = runtime.passes.agree_on(phase, verdict)
            self.control: ControlGroup = runtime.comm.aside
            self.control.watchdog.timeout = runtime.comm.watchdog.timeout
        if verdict.lowest["unseen"]:
            assert unseen is not None
            raise unseen
        self.agree()  # Connecting sets a variable, which another thread must not do.

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def leader(self) -> int:
        return self.leaders[self.part]

    def from_leaders(self, value: T) -> list[T]:
        """The value of each part's first rank."""
        what = f"the other stages in {self.phase}"
        return (
            [self.control.share(value, what, e) for e in self.leaders]
            if self.ranks > 1
            else [value]
        )

    def agree(self, vote: Vote | None = None) -> Vote:
        vote = vote or Vote({}, {})
        return self.control.agree(vote, f"the others in {self.phase}") if self.ranks > 1 else vote

    def share(self, value: T) -> T:
        """The first rank's."""
        what = f"the first rank in {self.phase}"
        return self.control.share(value, what) if self.ranks > 1 else value

    @contextlib.contextmanager
    def together(self) -> Iterator[Vote]:
        """Run rank-local work, then a round. An error on one rank is raised on all."""
        vote = Vote({}, {})
        try:
            yield vote
        except Exception as error:
            if self.ranks > 1 and not self.control.watchdog.broken:
                self.agree(Vote(errors.failure(error, self.members[self.rank]), {}))
            raise
        verdict = self.agree(vote)
        errors.raise_failure(verdict, self.phase)
        vote.lowest.update(verdict.lowest)
        vote.union.update(verdict.union)

    def patiently(self, work: Callable[[], T]) -> T:
        """For work that may outlast the timeout. A rank that dies is still noticed."""
        if self.ranks == 1:
            return work()
        pool = ThreadPoolExecutor(1, "shardwise")
        future = pool.submit(work)
        pool.shutdown(wait=False)
        pause = min(self.control.watchdog.timeout / 8, 1.0)
        while self.agree(Vote({}, {"busy": bool(wait([future], pause).not_done)})).union["busy"]:
            pass
        with self.together():
            return future.result()


def unwrapped(model: Any, caller: str) -> nn.Module:
    if isinstance(model, (list, tuple)):
        model = as_module([unwrapped(each, caller) for each in model])
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"{caller} takes a path and then an nn.Module, and got a {type(model).__name__}."
        )
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module, caller)
    inner = vars(model).get("shardwise_wrapped", _private.children_of(model).get(_private.COMPILED))
    return model if inner is None else unwrapped(inner, caller)


def group_of(
    model: nn.Module, phase: str, *, writes: bool, allows_gathered: bool = False
) -> CheckpointGroup:
    """The model's ranks. A model without shards is read by each rank alone, and written by all."""
    units = module_state.units_under(model)
    with interrupted.guarding(units, phase) if writes else contextlib.nullcontext():
        group = _group_of(model, phase, writes=writes, allows_gathered=allows_gathered)
    check_same_weights(group, {"the model": model})
    return group


def check_same_weights(group: CheckpointGroup, modules: Mapping[str, nn.Module]) -> None:
    """Files go by names. If a name were another weight's on each rank, its rows would be a mix."""
    found: dict[str, list[tuple[str, int]]] = {}
    for what, model in modules.items():
        for path, module in model.named_modules(remove_duplicate=False):
            for name, weight in parameter_table.weights_of(module).items():
                ranks = weight.mesh.comm.members  # Each stage of a pipeline has other ones.
                own = found.setdefault(f"{what} {ranks[0]},{ranks[-1]},{len(ranks)}", [])
                own.append((parts.plain_name(f"{path}.{name}"), weight.id))
    vote = Vote({}, {})
    for key, own in found.items():
        vote.compare(key, digest(sorted(own)))
    verdict = group.agree(vote)
    if differing := [key.rpartition(" ")[0] for _, key in verdict.lowest if verdict.differs(key)]:
        raise RuntimeError(
            f"In {group.phase}, {min(differing)} has different sharded weights on the ranks, or "
            "has them under different names. Pass the same model on all ranks, and move or delete "
            "the same layers."
        )


def _group_of(
    model: nn.Module, phase: str, *, writes: bool, allows_gathered: bool
) -> CheckpointGroup:
    catch_up(model)
    on_xla.settle(model, phase)
    if writes and (state := module_state.find(model)) is not None and state.calls.check is not None:
        state.calls.check(model)  # What a forward would refuse must not reach a file either.
    units = module_state.units_under(model)
    runtimes = runtimes_of(units)
    if any(runtime.computing for runtime in runtimes):
        raise RuntimeError(f"{phase} cannot be called inside the model's forward. Call it after.")
    for unit in units:
        user_holds.reshard(unit)
        for weight in unit.weights if writes else ():
            weight.check_drift()
    if not allows_gathered and any(w.unsharded_param is not None for u in units for w in u.weights):
        raise RuntimeError(
            f"{phase} cannot be called inside shardwise.gathered(), where the model has copies of "
            "its weights. Call it after leaving."
        )
    runtime = max(runtimes, key=lambda each: each.comm.ranks, default=None)
    if runtime is not None and any(
        not set(each.comm.members) <= set(runtime.comm.members) for each in runtimes
    ):
        runtime = None
    needs_all = writes or runtimes or any(isinstance(p, DTensor) for p in model.parameters())
    if runtime is None and needs_all and dist.is_initialized():
        runtime = world.runtime_for(world.read_mesh(None, device_type_of([model])))
    if runtime is not None and not writes:
        with contextlib.suppress(DriftError):  # Loading is the cure.
            runtime.passes.agree_on(phase)
    pipeline = pipeline_of(units, searches=True)
    if pipeline is None:
        return CheckpointGroup(runtime, phase)
    for each in runtimes:
        each.passes.agree_on(phase)
    return CheckpointGroup(pipeline.runtime, phase, pipeline)
