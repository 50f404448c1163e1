"""Bringing the parts of sharded tensors to the first rank, which writes an export.

That rank asks for boxes in one agreement, and each other rank answers with its parts of them. Small
tensors are asked for many at a time, so the agreements grow with the bytes and not the tensors.
"""

import marshal
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise._checkpoint import parts
from shardwise._checkpoint.across_stages import Elsewhere
from shardwise._checkpoint.group import CheckpointGroup
from shardwise._comm import errors
from shardwise._comm.votes import Vote
from shardwise._files import boxes
from shardwise._files.boxes import Box
from shardwise._files.stored import InMemoryTensor, Stored, bytes_of

Request = list[tuple[str, Box]]
_MOST_TENSORS = 1024
_HEADER_BYTES = 1 << 20


class Fetcher:
    """On the first rank, it owns the small tensors that have arrived ahead of their turn."""

    def __init__(self, group: CheckpointGroup, tensors: Mapping[str, Tensor]) -> None:
        self._group, self._tensors = group, tensors
        self._unasked: dict[str, None] = {}
        self._ahead: dict[str, Tensor] = {}
        self._from_xla: tuple[Tensor, Tensor] | None = None

    def stored(self, name: str) -> Stored:
        tensor = self._tensors[name]
        is_spread = isinstance(tensor, (DTensor, Elsewhere)) and self._group.ranks > 1
        if not is_spread and tensor.device.type != "xla":
            return InMemoryTensor(parts.part_of(tensor).local)
        if 0 < self._nbytes(name) <= boxes.PIECE_BYTES:
            self._unasked[name] = None
        return _Fetched(self, name, tensor)

    def _nbytes(self, name: str) -> int:
        return self._tensors[name].numel() * self._tensors[name].dtype.itemsize

    def get(self, name: str, piece: Box) -> Tensor:
        """Files are written a dtype at a time, so each dtype has a batch of its own."""
        full = boxes.full(self._tensors[name].shape)
        if not boxes.numel(piece):
            return torch.empty(boxes.shape_of(piece), device="cpu")
        if name in self._unasked:
            dtype, room, batch = self._tensors[name].dtype, boxes.PIECE_BYTES, []
            names = [each for each in self._unasked if self._tensors[each].dtype == dtype]
            for each in names[names.index(name) :][:_MOST_TENSORS]:
                if (room := room - self._nbytes(each)) < 0:
                    break
                batch.append((each, boxes.full(self._tensors[each].shape)))
                del self._unasked[each]
            self._ahead = {k: v for k, v in self._ahead.items() if v.dtype != dtype}
            self._ahead.update(zip(dict(batch), self._ask(batch), strict=True))
        if name in self._ahead:
            return boxes.view(self._ahead[name], full, piece)
        return self._ask([(name, piece)])[0]

    def _ask(self, request: Request) -> list[Tensor]:
        group = self._group
        group.agree(Vote({"wanted": request}, {}))
        outputs = [
            torch.empty(boxes.shape_of(box), dtype=self._tensors[name].dtype, device="cpu")
            for name, box in request
        ]
        filled, failure, header = [0] * len(request), {}, bytearray(_HEADER_BYTES)
        try:
            own = self._own_parts(request)
        except Exception as error:  # The others' answers must still be taken.
            own, failure = [], errors.failure(error, 0)
        for index, box, values in own:
            boxes.view(outputs[index], request[index][1], box).copy_(values)
            filled[index] += boxes.numel(box)
        for rank in range(1, group.ranks):
            what = f"rank {rank} to send its part of {request[0][0]}"
            group.control.receive(header, rank, what)
            held, theirs = marshal.loads(header)
            failure = failure or theirs
            sizes = [boxes.numel(box) * outputs[index].itemsize for index, box in held]
            data = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
            if held:
                group.control.receive(bytes_of(data), rank, what)
            for (index, box), values in zip(held, data.split(sizes) if held else (), strict=True):
                values = values.clone().view(outputs[index].dtype).view(boxes.shape_of(box))
                boxes.view(outputs[index], request[index][1], box).copy_(values)
                filled[index] += boxes.numel(box)
        errors.raise_failure(Vote(failure, {}), group.phase)
        for (name, box), count in zip(request, filled, strict=True):
            if count != boxes.numel(box):
                raise RuntimeError(f"The ranks do not hold the parts of one {name}.")
        return outputs

    def serve(self) -> None:
        """On the other ranks, until the first calls `dismiss`."""
        group, what = self._group, "the first rank to take its parts"
        while (request := group.agree().lowest.get("wanted")) is not None:
            try:
                own, failure = self._own_parts(request), {}
                data = bytearray().join(bytes_of(values) for _, _, values in own)
            except Exception as error:
                own, failure = [], errors.failure(error)
            header = marshal.dumps(([(index, box) for index, box, _ in own], failure))
            group.control.send(bytearray(header), 0, what)
            if own:
                group.control.send(data, 0, what)

    def dismiss(self) -> None:
        if self._group.ranks > 1 and not self._group.control.watchdog.broken:
            self._group.agree()

    def _own_parts(self, request: Request) -> list[tuple[int, Box, Tensor]]:
        group, found = self._group, []
        for index, (name, wanted) in enumerate(request):
            tensor = self._tensors.get(name)
            if tensor is None or isinstance(tensor, Elsewhere):
                continue
            local, box, is_copy = parts.part_of(self._off_xla(tensor))
            is_apart = group.rank != group.leader
            if isinstance(tensor, DTensor):
                first = group.members[group.leader]
                is_apart = (
                    tensor.device_mesh.size() != group.ranks
                    and parts.first_rank_of(tensor) != first
                )
            common = None if is_copy or is_apart else boxes.overlap(box, wanted)
            if common is not None and boxes.numel(common):
                found.append((index, common, parts.on_host(boxes.view(local, box, common))))
        return found

    def _off_xla(self, tensor: Tensor) -> Tensor:
        """All hosts take part in each such copy. The last serves all pieces of a large tensor."""
        if tensor.device.type != "xla":
            return tensor
        if self._from_xla is None or self._from_xla[0] is not tensor:
            self._from_xla = None
            self._from_xla = tensor, parts.off_xla(tensor)
        return self._from_xla[1]


class _Fetched(Stored):
    def __init__(self, fetcher: Fetcher, name: str, tensor: Tensor) -> None:
        self._fetcher, self._name = fetcher, name
        self.shape, self.dtype = tuple(tensor.shape), tensor.dtype

    def read(self, box: Box, out: Tensor) -> None:
        for piece in boxes.pieces(box, self.dtype.itemsize):
            boxes.view(out, box, piece).copy_(self._fetcher.get(self._name, piece))
