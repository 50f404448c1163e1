"""One bucket's all-gather: from shards to unsharded weights."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _private
from shardwise._comm.all_gather_buffers import AllGatherBuffers
from shardwise._comm.pool import Lease, Pool
from shardwise._comm.timing import ALL_GATHERS
from shardwise._comm.transport import Transport
from shardwise._spec import layout
from shardwise._spec.bucket_layouts import all_gather_layout
from shardwise._spec.codecs import Codec, Encoding
from shardwise._weights import origins
from shardwise._weights.unit import ShardedWeight, bucket_name, shard_of

_EXACT = Codec()


def _describe(codec: Codec, weight: ShardedWeight) -> tuple[Encoding, Sequence[Tensor]]:
    described = codec.describe(weight.shard, weight.split)
    if type(codec) is Codec:
        weight.last_encoding = codec, weight.local.dtype, described[0]
    return described


class Slice(NamedTuple):
    """Under `reshard_after_forward=N`, the Nth of a unit's output buffer that a rank keeps."""

    lease: Lease
    encodings: list[Encoding]
    dtypes: list[torch.dtype]
    versions: list[int]


class AllGather:
    """An all-gather in flight, of one unit or of several small ones. It owns its pooled buffers.

    Constructing it starts it.

    Args:
        exact: Send the shards as they are stored, into memory outside the pool.
        source: All-gather from the slices that N ranks have kept, and not from the shards.
        keep_slice: Is given this rank's slice of the result.
    """

    def __init__(
        self,
        weights: list[ShardedWeight],
        *,
        exact: bool = False,
        source: Slice | None = None,
        keep_slice: Callable[[Slice], None] | None = None,
    ) -> None:
        self._weights, self._name, self._keep_slice = weights, bucket_name(weights), keep_slice
        self._mesh, self._transports = weights[0].mesh, weights[0].unit.transports
        self._what, self._is_exact = f"the all-gather of {self._name}", exact
        self._codecs = [_EXACT if exact else weight.spec.codec for weight in weights]
        self._is_plain = set(map(type, self._codecs)) == {Codec}
        self._works: list[Any] = []
        self._uploaded, self._has_arrived = None, False
        with _private.profiled("all_gather", self._name):
            if source is None or self._transports.reshard is None:
                self._send_shards()
            else:
                self._send_slice(source, self._transports.reshard)

    def _send_shards(self) -> None:
        weights, offloader = self._weights, self._mesh.offloader
        self._versions = _private.versions(list(map(shard_of, weights)))
        if offloader is not None:
            offloader.pin([weight.local for weight in weights if type(weight.local) is Tensor])
        pairs = zip(self._codecs, weights, strict=True)
        # The plain codec's description holds for as long as the shard's dtype does.
        described = [
            (last[2], (weight.local,))
            if (last := weight.last_encoding)[0] is codec and last[1] == weight.local.dtype
            else _describe(codec, weight)
            for codec, weight in pairs
        ]
        self._take_buffers([encoding for encoding, _ in described])
        self._buffers.take_staging()
        with offloader.uploading() if offloader else contextlib.nullcontext() as self._uploaded:
            shards: list[Tensor] = []
            for codec, (encoding, tensors) in zip(self._codecs, described, strict=True):
                is_plain = type(codec) is Codec
                shards += (
                    tensors if is_plain else codec.encode(tensors, encoding, self._mesh.comm.device)
                )
            blocks = self._buffers.copy_in(shards, non_blocking=offloader is not None)
            self._start(self._transports.all_gather, blocks)

    def _send_slice(self, source: Slice, transport: Transport) -> None:
        self._versions = source.versions
        self._take_buffers(source.encodings)
        self._start(transport, self._buffers.copy_in_slice(source.lease, transport.rank))

    def _take_buffers(self, encodings: list[Encoding]) -> None:
        transports = self._transports
        regions = tuple([region for each in encodings for region in each.regions])
        self._encodings = encodings
        self._starts = [0, *itertools.accumulate([len(each.regions) for each in encodings])]
        self._buffers = AllGatherBuffers(
            all_gather_layout(regions, transports.pack_below),
            Pool(self._mesh.comm.device) if self._is_exact else transports.all_gather.pool,
            transports.all_gather.rank,
            slices=1 if transports.reshard is None else transports.reshard.ranks,
        )

    def _start(self, transport: Transport, blocks: list[Tensor]) -> None:
        if blocks and layout.has_peers(transport.ranks):
            with self._mesh.comm.watchdog.waiting(self._what):
                self._works = transport.all_gather(blocks)

    def _wait(self) -> None:
        works, self._works = self._works, []
        with _private.profiled("all_gather_wait", self._name):
            self._mesh.comm.wait(works, self._what, ALL_GATHERS)
        if self._uploaded is not None:
            self._uploaded.wait()

    def _arrive(self) -> None:
        self._wait()
        self._has_arrived, starts = True, self._starts
        with self._buffers.copying_out() as rows:
            for index, codec in enumerate(self._codecs if rows else ()):
                codec.expand(rows[starts[index] : starts[index + 1]])
        if self._keep_slice is not None and self._transports.reshard is not None:
            own = self._buffers.copy_out_slice(self._transports.reshard.rank)
            dtypes = [weight.dtype for weight in self._weights]
            self._keep_slice(Slice(own, self._encodings, dtypes, self._versions))

    def abandon(self) -> None:
        """This rank has no use for the weights, though other ranks may need its slice."""
        if self._keep_slice is None:
            self._wait()
        else:
            self._arrive()

    def finish(self, indices: range | None = None) -> list[Tensor]:
        """Wait, and return the unsharded weights: all, or those at these positions."""
        if not self._has_arrived:
            self._arrive()
        indices = indices or range(len(self._weights))
        outputs, lease, starts = self._buffers.outputs(), self._buffers.lease, self._starts
        own = slice(indices.start, indices.stop)
        if self._is_plain:  # Each weight is one region, as it has arrived.
            tensors = origins.leased(outputs[own], lease)
        else:
            kept = (origins.leased(outputs[starts[i] : starts[i + 1]], lease) for i in indices)
            parts = zip(self._codecs[own], kept, self._encodings[own], strict=True)
            tensors = [codec.decode(each, encoding) for codec, each, encoding in parts]
        if not self._is_exact:
            origins.mark(tensors, self._weights[own], self._versions[own])
        return tensors


class UnitAllGather(NamedTuple):
    """One unit's part in a bucket."""

    bucket: AllGather
    indices: range

    def finish(self) -> list[Tensor]:
        return self.bucket.finish(self.indices)

    def abandon(self) -> None:
        self.bucket.abandon()
