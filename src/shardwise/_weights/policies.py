"""A unit's settings, which `no_sync` and `FSDPModule`'s setters may change between steps."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from shardwise._comm.transport import Transport


@dataclass
class Transports:
    """What carries each of a unit's collectives."""

    all_gather: Transport
    reduce_scatter: Transport
    pack_below: int
    """A shard of fewer bytes than this is packed with others, and not all-gathered in place."""
    all_reduce: Transport | None = None
    """To the replicas, which are the ranks that hold the same shards."""
    reshard: Transport | None = None
    """Under `reshard_after_forward=N`, to the N ranks that share the unit until backward."""


@dataclass
class ReshardPolicy:
    """When a unit's unsharded weights are freed, and how many units are prefetched after it."""

    after_forward: bool
    after_backward: bool = True
    is_root_default: bool = False
    """Whether `after_forward` is off only because `fully_shard` has no outer module yet."""
    forward_prefetch: int = 1
    backward_prefetch: int = 1


@dataclass
class GradientPolicy:
    """When and how a unit's gradients are reduced."""

    reduce_scatter: bool = True
    """`False` under `no_sync`."""
    all_reduce: bool = True
    """Whether the replicas' gradients are summed in each backward."""
    max_in_flight: int = 1
    divisor: float | None = None
    """Replaces the spec's `grad_divisor`."""
    hook: Callable[[Tensor], None] | None = None
    """May edit the flat result of each reduction."""
    zero_unused: bool = False
    """Whether a weight that no rank used gets zeros, and not `None`."""
    is_last_backward: bool = True
    """A pipeline's schedule clears this before it switches off `reduce_scatter`."""
    each_microbatch: bool = False
    """Whether to reduce for each microbatch, although a pipeline's schedule says not to."""
    splits_backward: bool = False
    """Whether a zero-bubble schedule asks for each weight's gradient apart, after the inputs'."""

    @property
    def overrules_schedule(self) -> bool:
        return self.each_microbatch and not self.is_last_backward
