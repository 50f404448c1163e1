"""Checking that all ranks brought the same model, and sharing one rank's error with all."""

import contextlib
import hashlib
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator

from shardwise import _private
from shardwise._comm.votes import Vote
from shardwise._deferred.tensor import DeferredTensor
from shardwise._engine.runtime import Runtime
from shardwise._setup.options import ShardOptions
from shardwise._spec.dims import REPLICATE, SHARD
from shardwise._spec.inventory import Entry, Inventory
from shardwise._spec.plan import ShardingPlan
from shardwise._weights import aliases
from shardwise._weights.unit import ShardedWeight

PHASE = "shard()"
_SAMPLES = 256


@contextlib.contextmanager
def together(runtime: Runtime, phase: str = PHASE) -> Iterator[Vote]:
    """Run rank-local work, then an agreement. An error on one rank is raised on all.

    The block may fill in the vote, which afterwards holds the verdict.
    """
    vote = Vote({}, {})
    try:
        yield vote
    except Exception as error:
        if not runtime.comm.watchdog.broken and not runtime.passes.agreements.in_join:
            runtime.passes.agree_on(phase, error=error)
        raise
    verdict = runtime.passes.agree_on(phase, vote)
    vote.lowest.update(verdict.lowest)
    vote.union.update(verdict.union)


def same_weights(runtime: Runtime, phase: str, weights: Iterable[ShardedWeight]) -> None:
    with together(runtime, phase) as vote:
        digest = hash(tuple((weight.unit_id, weight.index) for weight in weights))
        vote.compare("digest", digest)
    if vote.differs("digest"):
        raise RuntimeError(f"The ranks called {phase} for different modules. Pass the same on all.")


def describe(
    found: Inventory, plan: ShardingPlan, options: ShardOptions, transport: str
) -> list[str]:
    """All that must be the same on every rank. The first line that differs is reported."""
    lines = []
    for entry in found.entries:
        tensor = entry.tensor
        kind = (
            "buffer"
            if not entry.is_parameter
            else "parameter"
            if tensor.requires_grad
            else "frozen parameter"
        )
        ties = f" with {len(entry.places)} names" if len(entry.places) > 1 else ""
        lines.append(f"{kind} {entry.name} of shape {list(tensor.shape)} and {tensor.dtype}{ties}")
    for extra in found.extras:
        lines.append(f"the deferred tensor {extra.name} of shape {list(extra.tensor.shape)}")
    lines.append("no further tensor")
    for entry, spec in plan.params.items():
        unit = found.modules[entry.heads[-1]] or "the root"
        notes = "".join(
            f", after {each} over {spec.dims[each.axis].size}" for each in spec.model_splits
        )
        notes += ", computed in its own dtype" * (
            spec.codec.param_dtype != options.precision.param_dtype
        )
        lines.append(
            f"{entry.name} sharded along dim {spec.split.dim} in the unit of {unit}{notes}"
        )
    dims = options.mesh.dims
    sizes = (
        f"a mesh of {dims[REPLICATE].size} x {dims[SHARD].size} x {dims.model_parallel_size} ranks"
    )
    near = options.reshard_to if 0 < options.reshard_to < dims[SHARD].size else "no number"
    others = [f"offload={options.mesh.offloader is not None}", f"{near} for reshard_after_forward"]
    return [sizes, repr(options.precision), *lines, transport, *others]


def propose(vote: Vote, lines: list[str], found: Inventory, rank: int) -> None:
    digest = int.from_bytes(hashlib.sha256("\n".join(lines).encode()).digest()[:16], "big")
    vote.compare("digest", digest)
    with_grad = (each.is_parameter and each.tensor.grad is not None for each in found.entries)
    vote.union["grads"] = sum(bit << index for index, bit in enumerate(with_grad))
    in_graph = (_private.may_be_in_a_graph(each.tensor) for each in found.entries)
    vote.union["in graph"] = sum(bit << index for index, bit in enumerate(in_graph))
    metas = sum(each.is_meta << index for index, each in enumerate(found.entries))
    deferred = (isinstance(each.tensor, DeferredTensor) for each in found.entries)
    vote.lowest["meta"] = (rank, metas, sum(bit << index for index, bit in enumerate(deferred)))


def conclude(runtime: Runtime, verdict: Vote, lines: list[str], found: Inventory) -> None:
    """Raise if the models differ. A tensor counts as meta or deferred if the first rank's is."""
    if verdict.differs("digest"):
        raise ValueError(_first_difference(runtime, lines))
    for index, entry in enumerate(found.entries):
        entry.is_meta = bool(verdict.lowest["meta"][1] >> index & 1)
        entry.is_deferred = bool(verdict.lowest["meta"][2] >> index & 1)
        has_values = not entry.is_meta and not entry.is_deferred
        entry.has_grad = bool(verdict.union["grads"] >> index & 1) and has_values
    used = [e for i, e in enumerate(found.entries) if verdict.union["in graph"] >> i & 1]
    if used := [each for each in used if not each.is_meta and not each.is_deferred]:
        _compare_values(runtime, used)


def _compare_values(runtime: Runtime, entries: list[Entry]) -> None:
    with together(runtime) as vote, _private.hidden():
        for entry in entries:
            vote.compare(entry.name, aliases.checksum(aliases.sample(entry.tensor, _SAMPLES)))
    for entry in entries:
        entry.differs_in_graph = vote.differs(entry.name)


def _first_difference(runtime: Runtime, lines: list[str]) -> str:
    comm = runtime.comm
    packed = {"lines": zlib.compress(json.dumps(lines).encode())} if comm.rank == 0 else {}
    first = json.loads(
        zlib.decompress(runtime.passes.agree_on(PHASE, Vote(packed, {})).lowest["lines"])
    )
    pairs = enumerate(itertools.zip_longest(first, lines, fillvalue="nothing"))
    own = [(i, comm.members[comm.rank], *pair) for i, pair in pairs if pair[0] != pair[1]]
    verdict = runtime.passes.agree_on(PHASE, Vote({"difference": own[0]} if own else {}, {}))
    _, rank, expected, actual = verdict.lowest["difference"]
    return (
        f"The models differ between ranks: rank {comm.members[0]} has {expected}, where rank "
        f"{rank} has {actual}. Build the same model, with the same options, on every rank."
    )
