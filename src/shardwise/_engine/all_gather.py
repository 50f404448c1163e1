"""Turning shards into full weights."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from shardwise import _private
from shardwise._comm.pool import Pool
from shardwise._comm.transport import Transport
from shardwise._engine.all_gather_buffers import AllGatherBuffers, Slice
from shardwise._engine.extended import Extended
from shardwise._spec import layout
from shardwise._weights.unit import ShardedWeight, Unit, name_of


class AllGather:
    """One gather under way, of one unit or of several small ones.

    `exact` gives the shards' own dtype, in memory outside the pool. With a `source`, the weights
    come from the neighbours' slices. `keep` is given this rank's slice of the result.
    """

    def __init__(
        self,
        weights: list[ShardedWeight],
        *,
        exact: bool = False,
        source: Slice | None = None,
        keep: Callable[[Slice], None] | None = None,
    ) -> None:
        unit, name = weights[0].unit, name_of(weights)
        self._settings = settings = unit.settings
        self._comm = comm = unit.mesh.comm
        pool = Pool(comm.device) if exact else settings.gatherer.pool
        self._what, self._label = f"the gather of {name}", f"shardwise: gather {name}"
        ordinary = [weight for weight in weights if not weight.extension]
        self._versions = [_private.version(weight.shard) for weight in ordinary]
        self._keep, self._homes, self._uploaded = keep, None, None
        self._works: list[Any] = []
        self._has_arrived = False
        self._extended = {
            index: (Extended(weight, pool, unit.mesh.shard.rank), _private.version(weight.shard))
            for index, weight in enumerate(weights)
            if weight.extension
        }
        with _private.profiled(self._label):
            blocks = [block for each, _ in self._extended.values() for block in each.blocks]
            self._start(settings.gatherer, blocks)
            if ordinary:
                self._homes = AllGatherBuffers(ordinary, pool, exact=exact)
                self._send(self._homes, source)

    def _send(self, homes: AllGatherBuffers, source: Slice | None) -> None:
        neighbours, host = self._settings.neighbours, self._settings.host
        if source is not None and neighbours is not None:
            self._versions = source.versions
            return self._start(neighbours, homes.from_slices(source, neighbours.rank))
        homes.stage()
        if host is not None:
            host.pin([weight.local for weight in homes.weights])
        with contextlib.nullcontext() if host is None else host.uploading() as self._uploaded:
            self._start(self._settings.gatherer, homes.from_shards(non_blocking=host is not None))

    def _start(self, transport: Transport, blocks: list[Tensor]) -> None:
        if blocks and layout.has_peers(transport.ranks):
            with self._comm.watchdog.waiting(self._what):
                self._works += transport.gather(blocks)

    def portions(self, units: list[Unit]) -> "list[Portion]":
        if len(units) == 1:
            return [Portion(self, None)]
        ends = itertools.accumulate((len(unit.weights) for unit in units), initial=0)
        return [Portion(self, range(*pair)) for pair in itertools.pairwise(ends)]

    def wait(self) -> None:
        works, self._works = self._works, []
        with _private.profiled(f"{self._label}, waiting"):
            self._comm.wait(works, self._what)
        if self._uploaded is not None:
            self._uploaded.wait()

    def abandon(self) -> None:
        """This rank has no use for the weights, though its neighbours may need its slice."""
        if self._keep is None:
            self.wait()
        else:
            self._arrive()

    def _arrive(self) -> None:
        self.wait()
        self._has_arrived = True
        homes, neighbours = self._homes, self._settings.neighbours
        if homes is not None:
            homes.unpack()
            if self._keep is not None and neighbours is not None:
                self._keep(Slice(homes.slice(neighbours.rank), homes.dtypes, self._versions))

    def finish(self, indices: range | None = None) -> list[Tensor]:
        """The full weights, in the order in which they were asked for, or some of them."""
        if not self._has_arrived:
            self._arrive()
        indices = indices or range(len(self._versions))
        fulls = [] if self._homes is None else self._homes.fulls(indices, self._versions)
        for index, (extended, version) in self._extended.items():
            fulls.insert(index, extended.full(version))
        return fulls


class Portion(NamedTuple):
    """One unit's part in a gather."""

    gather: AllGather
    indices: range | None

    def finish(self) -> list[Tensor]:
        return self.gather.finish(self.indices)
