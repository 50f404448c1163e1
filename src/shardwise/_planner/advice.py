"""What is wasteful in a plan, and the cure."""

import statistics
from collections.abc import Iterator

from torch import nn

from shardwise._planner.bucket_sizes import BucketSizes
from shardwise._planner.choice import Choice
from shardwise._planner.outline import Outline
from shardwise._planner.planner import Outcome, Planner
from shardwise._planner.replay import Step
from shardwise._planner.trace import Trace
from shardwise._quantized import has_quantized
from shardwise._spec.units import read_units
from shardwise._text import size

_WORTH_A_WORD = 0.1
"""Of the peak."""


def advice(
    outline: Outline, choice: Choice, units: list[BucketSizes], trace: Trace, step: Step
) -> Iterator[str]:
    parts = step.peak.parts
    least = _WORTH_A_WORD * sum(parts)
    yield from _of_units(outline, choice, units, least)
    yield from _of_padding(units, least / 10)
    if trace.logits > 2 * least and not choice.fused_loss:
        yield (
            f"The logits, with their copies and gradients, take up to {size(trace.logits)}. "
            "Compute the loss a chunk at a time, with fused_loss=True or linear_cross_entropy, or "
            "use smaller microbatches. Sharding and recompute do not shrink them."
        )
    others = max(each.parts.activations for each in step.moments) - trace.logits
    if others > 4 * least and choice.recompute < 1 and len(outline.blocks) > 1:
        yield (
            f"Activations take up to {size(others)}. recompute=True keeps only the input of each "
            "block, for about a third more compute."
        )
    if not choice.reshard_to and choice.sharding > 1 and parts.gathered_weights > least:
        yield (
            f"Gathered weights stay until backward, and take {size(parts.gathered_weights)}. "
            "reshard_after_forward=True frees them, for one more gather."
        )
    floats = (each.dtype for each in outline.weights if each.dtype.is_floating_point)
    if outline.precision.param_dtype is None and all(each.itemsize > 2 for each in floats):
        yield 'The model computes in fp32. precision="bf16" halves most of what is not a shard.'
    frozen = sum(
        weight.split.piece * (weight.shard_dtype.itemsize - weight.dtype.itemsize)
        for unit in units
        for weight in unit.weights
        if not weight.parameter.requires_grad
    )
    if frozen > least and not choice.offload:
        yield f"Frozen shards are wider than they compute. Cast them, and save {size(frozen)}."


def of_experts(planner: Planner, outcome: Outcome) -> Iterator[str]:
    """The first size that saves a tenth of the time, or of the memory and costs no time."""
    for choice in planner.dividing_experts(outcome.choice):
        other = planner.outcome(choice)
        time, memory = other.step.seconds / outcome.step.seconds, other.needed / outcome.needed
        if time <= 1 and min(time, memory) < 1 - _WORTH_A_WORD:
            yield (
                f"Every rank gathers all experts. expert_parallel={choice.expert_parallel} sends "
                f"the tokens to them instead. With balanced routing, a step then takes {time:.0%} "
                f"of this time, and its peak is {size(other.peak)}."
            )
            return


def _of_units(
    outline: Outline, choice: Choice, units: list[BucketSizes], least: float
) -> Iterator[str]:
    unit = max(units, key=lambda each: each.unsharded_bytes)
    if unit.expert_ranks > 1:  # No choice of units divides a layer's experts.
        return
    others = [each.unsharded_bytes for each in units if each is not unit]
    cost = unit.unsharded_bytes * (1 + bool(unit.trainable)) + choice.sharding * unit.row_bytes
    is_odd = unit.unsharded_bytes > 2 * statistics.median(others or [0])
    if cost < least or not (is_odd or unit.unsharded_bytes > sum(others) / 3):
        return
    weight = max(unit.weights, key=lambda each: each.split.numel)
    split = weight.split
    text = (
        f"{unit.name[0].upper()}{unit.name[1:]} is oversized: it gathers "
        f"{size(unit.unsharded_bytes)}, and takes {size(cost)} with its full gradient and its "
        "buffer for the reduce."
    )
    if 2 * split.numel * weight.dtype.itemsize < unit.unsharded_bytes:
        count = _splitting(
            outline.units[units.index(unit)].head, max(unit.numel // 4, 2 * split.numel)
        )
        yield f"{text} Make smaller units, by class{f' or with units={count:_}' * bool(count)}."
    elif is_odd:
        can_split = choice.tensor == 1 and not has_quantized(outline.model)
        cures = ["a tensor axis splits it"] * can_split
        if not weight.parameter.requires_grad:
            if cures:
                yield f"{text} That is mostly {weight.name}: {cures[0]}."
            return
        if weight.dtype != weight.reduce_dtype and not unit.transport.owner_sums(choice.sharding):
            cures.append(f"Precision({weight.dtype}, torch.bfloat16) halves that buffer")
        cures.append("freezing it drops the last two")
        yield f"{text} That is mostly {weight.name}: {'; '.join(cures)}."


def _splitting(head: nn.Module, most: int) -> int:
    """A size for `units` that leaves none under `head` with over `most` parameters, or else 0."""

    def left(module: nn.Module, heads: set[nn.Module]) -> int:
        own = sum(each.numel() for each in module.parameters(False))
        return own + sum(left(child, heads) for child in module.children() if child not in heads)

    for count in (step * 10**power for power in range(10, 0, -1) for step in (5, 2, 1)):
        heads = read_units(count, head)(head) if count <= most else set()
        if heads and max(left(each, heads) for each in (head, *heads)) <= most:
            return count
    return 0


def _of_padding(units: list[BucketSizes], least: float) -> Iterator[str]:
    padded = [
        ((split.piece * split.ranks - split.numel) * weight.dtype.itemsize, weight.name, split)
        for unit in units
        for weight, split in ((each, each.split) for each in unit.weights)
        if split.dim is not None and split.piece * split.ranks > 1.2 * split.numel
    ]
    if padded and sum(each[0] for each in padded) > least:
        _, name, split = max(padded, key=lambda each: each[0])
        more = f", as are {len(padded) - 1} more weights" if padded[1:] else ""
        yield (
            f"{name}, of shape {list(split.shape)}, is padded to "
            f"{split.piece * split.ranks / split.numel:.1f} times its size{more}: no dim divides "
            f"well by {split.ranks}. Shard over a number of ranks that divides one, and "
            "replicate over the rest."
        )
