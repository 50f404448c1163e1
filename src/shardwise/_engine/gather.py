"""Turning one unit's shards into full weights."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _private
from shardwise._engine.unit import Unit, Weight
from shardwise._files.stored import row_major
from shardwise._layout import GatherLayout, gather_layout, slice_bytes
from shardwise._wire import pieces
from shardwise._wire.pool import Lease, Pool
from shardwise._wire.transport import Transport


class Origin(NamedTuple):
    """Attached to the storage of a full weight, and so seen through every view of it.

    It keeps the buffer out of the pool for as long as anything points into that storage.
    """

    weight: Weight
    leaf: int
    version: int
    lease: Lease | None


def origin_of(tensor: Tensor) -> Origin | None:
    try:
        return getattr(tensor.untyped_storage(), "shardwise_origin", None)
    except RuntimeError:  # Sparse tensors and those of torch.func have no storage.
        return None


def leaves(tensor: Any) -> Iterator[Tensor]:
    """The plain tensors inside a tensor subclass, or the tensor itself."""
    if _private.is_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            yield from leaves(getattr(tensor, name))
    elif isinstance(tensor, Tensor):
        yield tensor


class _Views(NamedTuple):
    blocks: list[Tensor]
    """What travels."""
    own: list[Tensor]
    """Where this rank's shards go, in the order of the weights that these views cover."""
    parts: list[Tensor]
    """One side of the copies that bring packed weights home."""


def _home_views(data: Tensor, layout: GatherLayout, dtypes: Any, rank: int) -> _Views:
    views = _Views([], [], [])
    for index, (split, home) in enumerate(zip(layout.splits, layout.homes, strict=True)):
        dtype = dtypes[index]
        if index not in layout.packed:
            block = data[home:][: split.ranks * split.piece * dtype.itemsize].view(split.ranks, -1)
            views.blocks.append(block)
            views.own.append(pieces.shard_in(block[rank].view(dtype), split, rank))
            continue
        full = data[home:][: split.numel * dtype.itemsize].view(dtype).view(split.shape)
        views.parts.extend([full] if split.is_whole else pieces.full_parts(full, split))
    return views


def _packed_views(data: Tensor, layout: GatherLayout, dtypes: Any, rank: int) -> _Views:
    ranks = layout.splits[0].ranks
    block = data[: ranks * layout.row].view(ranks, layout.row)
    views = _Views([block] if layout.row else [], [], [])
    for index, start in layout.packed.items():
        split, dtype = layout.splits[index], dtypes[index]
        if not split.numel:
            views.own.append(data.new_empty(split.shape, dtype=dtype))
            views.parts.append(views.own[-1])
            continue
        rows = block[:, start : start + split.piece * dtype.itemsize].view(dtype)
        views.own.append(pieces.shard_in(rows[rank], split, rank))
        parts = pieces.row_parts(rows, split)
        views.parts.extend([parts[0][0]] if split.dim is None else parts)
    return views


class Slice(NamedTuple):
    """What one rank keeps of a gathered unit, when that is resharded to a few neighbours."""

    lease: Lease
    dtypes: tuple[torch.dtype, ...]
    versions: list[int]


class _Plain:
    """The ordinary weights of a gather."""

    def __init__(self, weights: list[Weight], dtypes: tuple[torch.dtype, ...], pool: Pool) -> None:
        self.weights, self.dtypes, self._pool = weights, dtypes, pool
        settings = weights[0].unit.settings
        self.layout = gather_layout(
            tuple(weight.split for weight in weights),
            tuple(dtype.itemsize for dtype in dtypes),
            settings.pack_below,
        )
        self._slices = 1 if settings.neighbours is None else settings.neighbours.ranks
        nbytes = self._slices * slice_bytes(self.layout.nbytes, self._slices)
        self.lease = pool.take(nbytes, self.layout.weights)
        self.blocks: list[Tensor] = []
        self.copies: tuple[list[Tensor], list[Tensor]] = ([], [])
        """What must be in place before the blocks travel: the targets, and their sources."""
        self._staging: Lease | None = None

    def _sliced(self) -> Tensor:
        each = slice_bytes(self.layout.nbytes, self._slices)
        return self.lease.data[: self._slices * each].view(self._slices, each)

    def from_shards(self) -> None:
        weights, layout, dtypes = self.weights, self.layout, self.dtypes
        rank = weights[0].grid.shard.rank
        self._home = home = self.lease.views(
            (layout, dtypes, rank), lambda data: _home_views(data, layout, dtypes, rank)
        )
        self._staging = self._pool.take(layout.row * weights[0].split.ranks)
        self._packed = packed = self._staging.views(
            (layout, dtypes, rank, "packed"), lambda data: _packed_views(data, layout, dtypes, rank)
        )
        shards = [weight.local for i, weight in enumerate(weights) if i not in layout.packed]
        shards += [weights[index].local for index in layout.packed]
        self.copies, self.blocks = (home.own + packed.own, shards), packed.blocks + home.blocks

    def from_slices(self, own: Slice, rank: int) -> None:
        block = self._sliced()
        self.copies = [block[rank]], [own.lease.data[: block.shape[1]]]
        self.blocks = [block] if block.numel() else []

    def slice(self, rank: int) -> Lease:
        own = self._sliced()[rank]
        lease = self._pool.take(own.numel(), own.numel())
        lease.data[: own.numel()].copy_(own)
        return lease

    def finish(self) -> Iterator[tuple[Weight, Tensor, Lease | None]]:
        self.lease.follow()
        if self._staging is not None:
            self._staging.follow()
            if self._home.parts:
                _private.copy_all(self._home.parts, self._packed.parts)
        data = self.lease.data
        storage, base = data.untyped_storage(), data.storage_offset()
        for weight, dtype, home in zip(self.weights, self.dtypes, self.layout.homes, strict=True):
            # A storage of its own, over the same memory, tells this weight from its neighbours.
            own = storage[base + home : base + home + weight.split.numel * dtype.itemsize]
            full = data.new_empty(0, dtype=dtype).set_(own)
            yield weight, full.view(weight.split.shape), self.lease


class _Extended:
    """A tensor subclass that chooses what travels: `fsdp_pre_all_gather` and its twin."""

    def __init__(self, weight: Weight, pool: Pool, rank: int) -> None:
        assert weight.extension is not None
        self.weight = weight
        shard, hook = weight.shard, weight.local.fsdp_pre_all_gather  # type: ignore[attr-defined]
        mesh, names = shard.device_mesh, shard.device_mesh.mesh_dim_names
        arguments: tuple[Any, ...] = (mesh[names[-1]] if names and mesh.ndim > 1 else mesh,)
        if len(inspect.signature(hook).parameters) > 1:
            arguments += (shard.size(), shard.stride(), *weight.extension)
        inputs, self.metadata = hook(*arguments)
        ranks, short = weight.split.ranks, weight.local.shape
        self.outputs, self.blocks = [], []
        for piece in inputs:
            shape = weight.split.local_shape(0) if piece.shape == short else piece.shape
            rows = torch.zeros(ranks, *shape, dtype=piece.dtype, device=pool.device)
            rows[rank].view(-1)[: piece.numel()].copy_(piece.reshape(-1))
            self.outputs.append(rows)
            self.blocks.append(rows.view(ranks, -1).view(torch.uint8))

    def _joined(self, rows: Tensor) -> Tensor:
        split = self.weight.split
        if split.dim == 0 or rows.shape[1:] != split.local_shape(0):
            return rows.flatten(0, 1) if rows.dim() > 1 else rows
        full = rows.new_empty(split.shape)
        if split.dim is None:
            return full.copy_(rows[0])
        _private.copy_all(pieces.full_parts(full, split), pieces.row_parts(rows.flatten(1), split))
        return full

    def finish(self) -> Iterator[tuple[Weight, Tensor, Lease | None]]:
        weight = self.weight
        outputs = tuple(map(self._joined, self.outputs))
        full, _ = weight.local.fsdp_post_all_gather(  # type: ignore[attr-defined]
            outputs, self.metadata, weight.dtype
        )
        if full.shape != weight.split.shape:
            if weight.split.dim != 0:
                raise RuntimeError(
                    f"{weight.name}: its gather hooks change the shape that travels, which needs "
                    "a weight that is cut along dim 0. Shard it with Shard(0)."
                )
            full = torch.as_strided(full, weight.split.shape, row_major(weight.split.shape))
        yield weight, full, None


class Gather:
    """One gather under way.

    `exact` gives the shards' own dtype, in memory outside the pool. With a `source`, the weights
    come from the neighbours' slices. `keep` is given this rank's slice of the result.
    """

    def __init__(
        self,
        weights: list[Weight],
        *,
        exact: bool = False,
        source: Slice | None = None,
        keep: Callable[[Slice], None] | None = None,
    ) -> None:
        unit: Unit = weights[0].unit
        self._settings = settings = unit.settings
        self._link = link = unit.grid.link
        pool = Pool(link.device) if exact else settings.gatherer.pool
        self._what = f"the gather of {unit.name}"
        self._versions = {weight: _private.version(weight.shard) for weight in weights}
        self._keep, self._plain, self._uploaded = keep, None, None
        self._works: list[Any] = []
        self._parts: list[_Plain | _Extended] = [
            _Extended(weight, pool, unit.grid.shard.rank) for weight in weights if weight.extension
        ]
        self._label = f"shardwise: gather {unit.name}"
        with _private.profiled(self._label):
            self._start(settings.gatherer, [each for part in self._parts for each in part.blocks])
            if ordinary := [weight for weight in weights if not weight.extension]:
                dtypes = tuple(each.local.dtype if exact else each.dtype for each in ordinary)
                self._plain = _Plain(ordinary, dtypes, pool)
                self._parts.append(self._plain)
                self._send(self._plain, source)

    def _send(self, plain: _Plain, source: Slice | None) -> None:
        transport, host = self._settings.gatherer, self._settings.host
        if source is None:
            plain.from_shards()
            if host is not None:
                host.pin(plain.copies[1])
        else:
            assert self._settings.neighbours is not None
            transport, host = self._settings.neighbours, None
            plain.from_slices(source, transport.rank)
            self._versions.update(zip(plain.weights, source.versions, strict=True))
        with contextlib.nullcontext() if host is None else host.uploading() as self._uploaded:
            _private.copy_all(*plain.copies, non_blocking=host is not None)
            self._start(transport, plain.blocks)

    def _start(self, transport: Transport, blocks: list[Tensor]) -> None:
        if blocks and transport.ranks > 1:
            with self._link.watch.waiting(self._what):
                self._works += transport.gather(blocks)

    def wait(self) -> None:
        works, self._works = self._works, []
        with _private.profiled(f"{self._label}, waiting"):
            self._link.wait(works, self._what)
        if self._uploaded is not None:
            self._uploaded.wait()

    def abandon(self) -> None:
        """This rank has no use for the weights, though its neighbours may need its slice."""
        if self._keep is None:
            self.wait()
        else:
            self.finish()

    def finish(self) -> list[Tensor]:
        """The full weights, in the order in which they were asked for."""
        self.wait()
        fulls = {}
        for part in self._parts:
            for weight, full, lease in part.finish():
                fulls[weight] = full
                for index, leaf in enumerate(leaves(full)):
                    origin = Origin(weight, index, self._versions[weight], lease)
                    leaf.untyped_storage().shardwise_origin = origin  # type: ignore[attr-defined]
        plain, neighbours = self._plain, self._settings.neighbours
        if self._keep is not None and plain is not None and neighbours is not None:
            versions = [self._versions[weight] for weight in plain.weights]
            self._keep(Slice(plain.slice(neighbours.rank), plain.dtypes, versions))
        return [fulls[weight] for weight in self._versions]
