"""Running torch code without its memory, and writing down what it would take.

Whatever comes from the weights is a fake tensor. Token ids, positions, masks and other small things
that do not are real, so that a model takes the branches that it takes in a real step.
"""

import contextlib
import logging
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from shardwise import _private
from shardwise._eager.operators import operands
from shardwise._parallel.context.part import SequencePart
from shardwise._transforms.fused_loss.logits import LazyLogits

_REAL_INDICES, _REAL_FLOATS = 1 << 22, 1 << 10
"""The most elements in a result that is really computed."""
_BLANKS = (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default)
"""On the meta device, these only serve to work out a shape."""


@dataclass(eq=False)
class Block:
    """One allocation."""

    nbytes: int
    width: int
    """The last dim of the tensor that it was made for."""
    addends: tuple["Block", ...] = ()
    is_gradient: bool = False
    is_stale: bool = False
    """A real tensor into which fake values were written."""


@dataclass
class Work:
    narrow_flops: float = 0
    """Of products in 16 bits or fewer."""
    wide_flops: float = 0
    nbytes: float = 0
    """Read and written by all other operations."""

    def add(self, other: "Work") -> None:
        self.narrow_flops += other.narrow_flops
        self.wide_flops += other.wide_flops
        self.nbytes += other.nbytes


@dataclass
class Freed:
    block: Block


@dataclass
class Read:
    owner: Any


@dataclass(eq=False)
class Ledger:
    rounding: int
    """The allocator hands out multiples of this."""
    log: list[Any] = field(default_factory=list)
    is_paused: bool = False

    def __post_init__(self) -> None:
        self._fakes = _private.fake_mode()
        self._blocks: dict[int, tuple[Block, Any]] = {}
        self._owners: dict[int, Any] = {}

    def fake(self, shape: Any, dtype: torch.dtype, owner: Any = None) -> Tensor:
        """It takes no memory in the log, which notes the operations that read from an `owner`."""
        with self._fakes:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        self._watch(tensor, 0)
        if owner is not None:
            self._owners[id(tensor.untyped_storage())] = owner
        return tensor

    def block_of(self, tensor: Tensor) -> Block | None:
        if tensor.layout != torch.strided:
            return None
        found = self._blocks.get(id(tensor.untyped_storage()))
        return None if found is None else found[0]

    def _watch(self, tensor: Tensor, nbytes: int) -> Block:
        storage = tensor.untyped_storage()
        block, key = Block(nbytes, tensor.shape[-1] if tensor.dim() else 1), id(storage)

        def free(_: Any) -> None:
            del self._blocks[key]
            self._owners.pop(key, None)
            self.log.append(Freed(block))

        self._blocks[key] = (block, weakref.ref(storage, free))
        return block

    def count(self, tensor: Tensor) -> Block | None:
        """Returns a block only if the tensor's memory is new."""
        if tensor.layout != torch.strided or self.block_of(tensor) is not None:
            return None
        nbytes = -(-tensor.untyped_storage().nbytes() // self.rounding) * self.rounding
        self.log.append(block := self._watch(tensor, 0 if self.is_paused else nbytes))
        return block

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        logger = logging.getLogger(_private.FAKE_LOGGER)
        before, logger.disabled = logger.disabled, True
        is_elsewhere = torch.get_default_device().type != "cpu"
        on_cpu = torch.device("cpu") if is_elsewhere else contextlib.nullcontext()
        try:
            with torch.random.fork_rng([]), on_cpu, _private.dispatching(self._run):
                torch.default_generator.manual_seed(0)
                yield
        finally:
            logger.disabled = before

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        given = operands((*args, *kwargs.values()))
        if any(isinstance(each, (SequencePart, LazyLogits)) for each in given):
            return NotImplemented  # They have no memory, and call again with what they stand for.
        if func in _BLANKS and kwargs.get("device") == torch.device("meta"):
            return func(*args, **kwargs)
        result = self._result(func, args, kwargs, given)
        made = operands([result])
        for tensor in given:
            if tensor.layout == torch.strided and self.block_of(tensor) is None:
                self._watch(tensor, 0)
        for tensor in () if func.is_view else given:
            if tensor.layout == torch.strided:
                owner = self._owners.get(id(tensor.untyped_storage()))
                self.log += [] if owner is None else [Read(owner)]
        for tensor in made:
            block = self.count(tensor)
            if block is not None and func is torch.ops.aten.add.Tensor:
                block.addends = tuple(filter(None, map(self.block_of, given)))
        if not func.is_view and not self.is_paused:
            self.log.append(_work(func, args, kwargs, result, given + made))
        return result

    def _result(self, func: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        real = [each for each in given if not _private.is_fake(each)]
        if len(real) == len(given) and func.is_view:
            return func(*args, **kwargs)
        is_known = len(real) == len(given) and not any(map(self._is_stale, real))
        try:
            with self._fakes:
                hollow = _private.map_leaves(_hollow, (args, kwargs)) if real else (args, kwargs)
                run = _grouped_mm if func.name() == "aten::_grouped_mm" else func
                result = run(*hollow[0], **hollow[1])
        except _private.NEEDS_VALUES:
            if not is_known:
                raise
            return func(*args, **kwargs)
        if is_known and all(map(_is_small, operands([result]) or given)):
            return func(*args, **kwargs)
        if _private.mutates(func) and real and real[0] is args[0]:
            (self.block_of(args[0]) or self._watch(args[0], 0)).is_stale = True
            return args[0]
        return result

    def _is_stale(self, tensor: Tensor) -> bool:
        block = self.block_of(tensor)
        return tensor.is_meta or (block is not None and block.is_stale)


def _hollow(value: Any) -> Any:
    """Given only real operands, a fake mode really adds, multiplies and casts, at any size."""
    if not isinstance(value, Tensor) or _private.is_fake(value) or value.layout != torch.strided:
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu")


def _grouped_mm(
    left: Tensor, right: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """Torch works out this shape only for bf16, although its kernels take other dtypes."""
    groups = offs.shape if left.dim() == right.dim() == 2 else ()
    groups = left.shape[:1] if left.dim() == right.dim() == 3 else groups
    shape = (*groups, left.shape[-2], right.shape[-1])
    return torch.empty(shape, dtype=out_dtype or left.dtype, device="cpu")


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= (_REAL_FLOATS if tensor.is_floating_point() else _REAL_INDICES)


def _work(func: Any, args: Any, kwargs: Any, result: Any, tensors: list[Tensor]) -> Work:
    name, flops = func.name(), 0.0
    if "flash_attention_for_cpu" in name or "dot_product_efficient_attention" in name:
        is_backward = "backward" in name
        query, key, value = args[is_backward : is_backward + 3]
        is_causal = kwargs.get("is_causal", any(each is True for each in args[5:]))
        scores = math.prod(query.shape[:-1]) * key.shape[-2] / (1 + is_causal)
        # Backward has three products as wide as the keys, and two as wide as the values.
        widths = (1 + 2 * is_backward) * key.shape[-1] + (1 + is_backward) * value.shape[-1]
        flops = 2 * scores * widths
    elif "grouped_mm" in name:
        flops = 2 * args[0].numel() * args[1].shape[-1]
    elif (count := flop_registry.get(func.overloadpacket)) is not None:
        flops = count(*args, **kwargs, out_val=result)
    if flops:
        return Work(flops, 0) if tensors[0].itemsize <= 2 else Work(0, flops)
    if "empty" in name or "view" in name:
        return Work()
    if name == "aten::embedding":  # It reads only the rows that it returns.
        tensors = [result, result]
    return Work(nbytes=sum(_distinct(each) * each.itemsize for each in tensors))


def _distinct(tensor: Tensor) -> int:
    if tensor.layout != torch.strided:
        return 0
    return math.prod(n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
