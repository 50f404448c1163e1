"""Applying a function to whole matrices of which each rank has a part, once for each matrix.

Each matrix has an *owner*, one of the ranks that hold a part of it. In a *round*, one all-to-all
brings the owners some of their matrices, and a second one returns the parts of the results.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _private
from shardwise._comm.communicator import Axis
from shardwise._files import boxes
from shardwise._files.boxes import Box
from shardwise._weights.unit import ShardedWeight

DTYPE = torch.bfloat16
"""Muon orthogonalises in this dtype, so nothing is lost by sending no more."""

ROUND_BYTES = 128 << 20
"""The most that a rank owns in one round, unless a single matrix is larger."""

_WHAT = "the matrices in Muon's step"


class Matrix(NamedTuple):
    weight: int
    """Its weight's position in the list."""
    layer: int | None
    """If the weight is a stack: its position in this rank's part of that."""
    box: Box
    parts: dict[int, Box]
    """By rank, for those that hold any of it."""


class _Piece(NamedTuple):
    matrix: int
    """Its matrix's position among all."""
    box: Box


class _Message:
    """One side of an all-to-all: by peer, the pieces that lie one after another in a buffer."""

    def __init__(self, ranks: int) -> None:
        self.pieces: list[list[_Piece]] = [[] for _ in range(ranks)]

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [sum(boxes.numel(each.box) for each in pieces) for pieces in self.pieces]

    def new_buffer(self, device: torch.device) -> Tensor:
        return torch.empty(sum(self.sizes), dtype=DTYPE, device=device)

    def views(self, buffer: Tensor) -> dict[int, list[tuple[Box, Tensor]]]:
        """By matrix."""
        pieces = [each for of_peer in self.pieces for each in of_peer]
        found = collections.defaultdict(list)
        flats = buffer.split([boxes.numel(each.box) for each in pieces])
        for piece, flat in zip(pieces, flats, strict=True):
            found[piece.matrix].append((piece.box, flat.view(boxes.shape_of(piece.box))))
        return found


class _Round:
    def __init__(self, ranks: int) -> None:
        self.inputs_sent, self.inputs_received = _Message(ranks), _Message(ranks)
        self.results_sent, self.results_received = _Message(ranks), _Message(ranks)
        self.sends_inputs = self.sends_results = False
        """Whether any rank sends any to another."""


class WholeMatrices:
    """Owns the plan of who computes what, for one list of weights. All ranks make it together."""

    def __init__(self, weights: Sequence[ShardedWeight], axis: Axis) -> None:
        self._axis = axis
        self._matrices = _matrices_of(weights, axis)
        self._rounds: dict[int, _Round] = collections.defaultdict(
            functools.partial(_Round, axis.ranks)
        )
        work, filled, rounds = ([0] * axis.ranks for _ in range(3))
        # First those that only one rank holds, and then the costly ones.
        in_order = sorted(
            enumerate(self._matrices), key=lambda each: (len(each[1].parts) > 1, -_cost(each[1]))
        )
        for number, matrix in in_order:
            owner = min(matrix.parts, key=work.__getitem__)
            work[owner] += _cost(matrix)
            nbytes = boxes.numel(matrix.box) * DTYPE.itemsize
            if filled[owner] and filled[owner] + nbytes > ROUND_BYTES:
                filled[owner], rounds[owner] = 0, rounds[owner] + 1
            filled[owner] += nbytes
            self._add(self._rounds[rounds[owner]], number, owner)

    def _add(self, round_: _Round, number: int, owner: int) -> None:
        rank, parts = self._axis.rank, self._matrices[number].parts
        # Of the replicas that hold a part, the nearest sends it. All get the result.
        senders = {parts[each]: each for each in sorted(parts, key=lambda r: -abs(r - owner))}
        round_.sends_inputs |= len(senders) > 1
        round_.sends_results |= len(parts) > 1
        if rank in parts:
            round_.results_received.pieces[owner].append(_Piece(number, parts[rank]))
            if senders[parts[rank]] == rank:
                round_.inputs_sent.pieces[owner].append(_Piece(number, parts[rank]))
        if rank == owner:
            for box, sender in senders.items():
                round_.inputs_received.pieces[sender].append(_Piece(number, box))
            for holder, box in parts.items():
                round_.results_sent.pieces[holder].append(_Piece(number, box))

    def run(
        self,
        read: Callable[[Matrix], Tensor],
        compute: Callable[[Matrix, Tensor], Tensor],
        write: Callable[[Matrix, Tensor], None],
    ) -> None:
        """`read` gives this rank's part of an input, and `write` takes its part of the result."""
        device = self._axis.comm.device
        for _, round_ in sorted(self._rounds.items()):
            buffer = round_.inputs_sent.new_buffer(device)
            for number, ((_, part),) in round_.inputs_sent.views(buffer).items():
                part.copy_(read(self._matrices[number]))
            if round_.sends_inputs:
                buffer = self._exchange(buffer, round_.inputs_sent, round_.inputs_received)
            buffer = self._computed(round_, buffer, compute)
            if round_.sends_results:
                buffer = self._exchange(buffer, round_.results_sent, round_.results_received)
            for number, ((_, part),) in round_.results_received.views(buffer).items():
                write(self._matrices[number], part)

    def _computed(
        self, round_: _Round, inputs: Tensor, compute: Callable[[Matrix, Tensor], Tensor]
    ) -> Tensor:
        results = round_.results_sent.new_buffer(inputs.device)
        targets = round_.results_sent.views(results)
        for number, parts in round_.inputs_received.views(inputs).items():
            matrix = self._matrices[number]
            whole = inputs.new_empty(boxes.shape_of(matrix.box))
            for box, part in parts:
                boxes.view(whole, matrix.box, box).copy_(part)
            whole = compute(matrix, whole)
            for box, part in targets[number]:
                part.copy_(boxes.view(whole, matrix.box, box))
        return results

    def _exchange(self, buffer: Tensor, sent: _Message, received: _Message) -> Tensor:
        inbox = received.new_buffer(buffer.device)
        work = dist.all_to_all_single(
            inbox, buffer, received.sizes, sent.sizes, group=self._axis.group(), async_op=True
        )
        self._axis.comm.wait([work], _WHAT)
        return inbox


def _cost(matrix: Matrix) -> int:
    """In proportion to the multiplications of a Newton-Schulz iteration."""
    short, long = sorted(boxes.shape_of(matrix.box))
    return short * short * (2 * long + short)


def _matrices_of(weights: Sequence[ShardedWeight], axis: Axis) -> list[Matrix]:
    # A single matrix counts as a stack of one.
    own = [((0, 1), *_private.box_of(each.shard))[-3:] for each in weights]
    every = axis.stacked(torch.tensor(own, device="cpu"), _WHAT).transpose(0, 1).tolist()
    known: dict[tuple[object, ...], list[dict[int, Box]]] = {}
    matrices = []
    for position, (weight, listed) in enumerate(zip(weights, every, strict=True)):
        held = tuple(tuple(map(tuple, each)) for each in listed)
        shape = (1, *weight.shape)[-3:]
        if (shape, held) not in known:
            known[shape, held] = _parts_by_layer(shape[0], held)
        for layer, parts in enumerate(known[shape, held]):
            in_part = layer - own[position][0][0] if len(weight.shape) == 3 else None
            if parts:
                matrices.append(Matrix(position, in_part, boxes.full(shape[1:]), parts))
    return matrices


def _parts_by_layer(layers: int, held: Sequence[Box]) -> list[dict[int, Box]]:
    parts: list[dict[int, Box]] = [{} for _ in range(layers)]
    for rank, box in enumerate(held):
        first, count = box[0]
        for layer in range(first, first + count) if boxes.numel(box) else ():
            parts[layer][rank] = box[1:]
    return parts
