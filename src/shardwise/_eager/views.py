"""Views of shards, such as `p[0]` and `p.data.view(-1)`.

Such a view is a replicated DTensor that points into a gathered copy of its *source*. An edit to it
is written back to the source's shards. When the source has changed, the copy is gathered again
before the view is next used.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.mesh import is_partial, is_replicated
from shardwise._eager import alone, lineage_checks
from shardwise._eager.meshes import use_of
from shardwise._eager.operators import Operator
from shardwise._engine.runtime import Runtime
from shardwise._files import boxes
from shardwise._weights import dtensors, unreduced
from shardwise._weights.shard_tensor import describe, lineage_of, marked

_SOURCE = "shardwise_source"


def is_sharded(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and not is_partial(tensor) and not is_replicated(tensor)


def gathered(tensor: Tensor, lone: Collection[Runtime] = ()) -> Tensor:
    """The full values, outside autograd. `lone` is what `lineage_checks.agree_to_read` returned."""
    if not isinstance(tensor, DTensor):
        return tensor
    if alone.is_among(tensor, lone) and not is_replicated(tensor):
        return alone.read(tensor)
    with _private.hidden():
        return _private.local(tensor) if is_replicated(tensor) else dtensors.full_tensor(tensor)


def gathered_with_grad(tensor: Tensor) -> Tensor:
    """The full values, whose backward averages the ranks' gradients."""
    full, use = dtensors.full_tensor(tensor), use_of(tensor)
    if use is not None and full.grad_fn is not None:
        mark, name = hash((describe(tensor), *tensor.shape)), lineage_checks.name_of([tensor])
        full.grad_fn.register_prehook(lambda _: use.runtime.passes.meet_in_backward(mark, name))
    return full


def copy_own_part(target: DTensor, full: Tensor) -> None:
    own = boxes.view(full, boxes.full(target.shape), _private.box_of(target))
    with _private.hidden():
        _private.local(target).copy_(own)


class Source:
    """Lives on the storage of a gathered copy, so that each view of the copy leads to it."""

    def __init__(self, tensor: DTensor, copy: Tensor) -> None:
        with _private.hidden():
            self.tensor: Any = marked(tensor.detach(), lineage_checks.shared_lineage(tensor))
        self._part = _private.local(tensor)
        self._state = self._state_now()
        setattr(copy.untyped_storage(), _SOURCE, self)

    def _state_now(self) -> tuple[int, ...]:
        versions = map(_private.version, (self.tensor, self._part))
        return lineage_of(self.tensor).value, *versions

    @property
    def is_stale(self) -> bool:
        if self._part.dtype != _private.local(self.tensor).dtype:
            weight = lineage_checks.weight_behind(self.tensor)
            raise RuntimeError(
                f"This view was taken of {weight.name if weight else 'a weight'} in "
                f"{self._part.dtype}, before it first trained and got an fp32 shard. Take the view "
                "again where you use it, or call model.float() before sharding."
            )
        return self._state != self._state_now()

    def _copy_behind(self, view: Tensor) -> Tensor:
        flat = torch.empty(0, dtype=self.tensor.dtype, device=view.device)
        return flat.set_(view.untyped_storage())[: self.tensor.numel()].view(self.tensor.shape)

    def refresh(self, view: Tensor, lone: Collection[Runtime]) -> None:
        with _private.hidden():
            self._copy_behind(view).copy_(gathered(self.tensor, lone))
        torch.autograd.graph.increment_version(view)
        self._state = self._state_now()

    def write_back(self, op: Operator, view: Tensor, arguments: Sequence[Any]) -> None:
        """After an edit to a view of the copy."""
        with _private.hidden():
            copy_own_part(self.tensor, self._copy_behind(view))
        lineage_checks.note_edit(op, [self.tensor], arguments, is_through_view=True)
        self._state = self._state_now()


def source_of(tensor: Tensor) -> Source | None:
    if isinstance(tensor, DTensor):
        tensor = _private.local(tensor)
    is_simple = tensor.layout == torch.strided and not _private.is_transformed(tensor)
    if not is_simple or _private.is_wrapper_subclass(tensor):
        return None
    return getattr(tensor.untyped_storage(), _SOURCE, None)


def is_view(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and source_of(tensor) is not None


def refuse_left_behind(tensors: Sequence[Tensor]) -> None:
    own = [each for each in tensors if isinstance(each, DTensor)]
    sources = [source.tensor for source in map(source_of, own) if source is not None]
    if any(map(unreduced.is_left_behind, (*own, *sources))):
        raise RuntimeError(
            "This is an alias of a gradient, such as its .data, a view or a flat buffer, and no "
            "longer has its values. A gradient moves to other memory under no_sync, when it is "
            "then reduced, and when backward adds to a full one. Use .grad itself, or a new alias."
        )


def refresh(op: Operator, tensors: Sequence[Tensor]) -> None:
    """Bring the views among an operation's tensors up to date."""
    if unreduced.left_behind:
        refuse_left_behind(tensors)
    for tensor in tensors:
        source = source_of(tensor) if isinstance(tensor, DTensor) else None
        if source is not None and source.is_stale:
            sharded = [] if is_replicated(source.tensor) else [source.tensor]
            source.refresh(_private.local(tensor), lineage_checks.agree_to_read(op, sharded))
