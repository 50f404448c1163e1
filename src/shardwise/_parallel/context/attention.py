"""Attention on parts: each rank trades its tokens of all heads for all tokens of some heads.

The attention function itself then runs unchanged, with the model's own mask or none.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwise import _private
from shardwise._parallel.context.axis import ContextAxis
from shardwise._parallel.context.part import SequencePart, Tokens, entire_of
from shardwise._parallel.context.rules import RULES

F = TypeVar("F", bound=Callable[..., Any])


class _Heads:
    """One call's division of the heads. If the ranks do not divide them, the last is repeated."""

    def __init__(self, axis: ContextAxis, query: Tensor, heads_dim: int) -> None:
        self.axis, self.count, self._dim = axis, query.shape[heads_dim], heads_dim
        self._each = -(-self.count // axis.ranks)

    def _for_all_ranks(self, tensor: Tensor, dim: int) -> Tensor:
        """With as many heads for each rank. Key heads are repeated as often as that needs."""
        own, ranks = tensor.shape[dim], self.axis.ranks
        if not own % ranks:
            return tensor
        group = self.count // own
        step = self._each if not self.count % ranks and not group % self._each else 1
        index = torch.arange(0, self._each * ranks, step, device=tensor.device)
        return tensor.index_select(dim, index.clamp(max=self.count - 1) // group)

    def own(self, tensor: Any, dim: int) -> Any:
        """This rank's heads of a tensor that has all tokens, such as a bias."""
        tensor = entire_of(tensor)
        if not isinstance(tensor, Tensor) or dim < -tensor.dim() or tensor.shape[dim] == 1:
            return tensor
        return self._for_all_ranks(tensor, dim).chunk(self.axis.ranks, dim)[self.axis.rank]

    def scattered(self, tensor: Tensor) -> Tensor:
        """A query, key or value, with all tokens and this rank's heads."""
        axis, dim = self.axis, self._dim
        if not _is_sequence(tensor, dim):
            return self._for_all_ranks(entire_of(tensor), dim).chunk(axis.ranks, dim)[axis.rank]
        assert isinstance(tensor, SequencePart)
        tokens = tensor.tokens
        own = axis.padded(self._for_all_ranks(tensor.local, dim), tokens.dim, tokens.length)
        rows = axis.all_to_all(own.unflatten(dim, (axis.ranks, -1)).movedim(dim, 0))
        return axis.joined(rows, tokens.dim, tokens.length)

    def collected(self, output: Tensor, heads_dim: int) -> SequencePart:
        axis, dim = self.axis, 3 - heads_dim
        tokens = Tokens(axis, dim, output.shape[dim])
        rows = axis.all_to_all(axis.cut(output, dim))
        # With the heads after the tokens in memory, the model's next reshape needs no copy.
        own = rows.transpose(2, 3) if heads_dim == 1 else rows
        own = own.movedim(0, 2).flatten(2, 3)[:, : tokens.own_size, : self.count]
        return SequencePart.of(own.transpose(1, 2) if heads_dim == 1 else own, tokens)


def _is_sequence(tensor: Any, heads_dim: int) -> bool:
    if not isinstance(tensor, SequencePart) or tensor.dim() != 4:
        return False
    return tensor.tokens.dim == 3 - heads_dim and tensor.tokens.size == tensor.tokens.length


def _attend(
    function: Callable[..., Any],
    given: tuple[Any, Any, Any],
    dims: tuple[int, int],
    *,
    drops: bool,
) -> Any:
    """`function` takes the `_Heads` too. `dims` has the heads' dim in the inputs and the output."""
    with _private.no_subclass_torch_function():
        heads = _Heads(given[0].tokens.axis, given[0], dims[0])
        scattered = [heads.scattered(each) for each in given]
    with heads.axis.own_random_numbers() if drops else contextlib.nullcontext():
        result = function(heads, *scattered)
    if isinstance(result, Tensor):
        return heads.collected(result, dims[1])
    return heads.collected(result[0], dims[1]), *[None] * (len(result) - 1)


def _sdpa(func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    named = {**dict(zip(names, args, strict=False)), **kwargs}
    given = tuple(named.pop(name) for name in names[:3])
    if not _is_sequence(given[0], 1) or any(each.dim() != 4 for each in given):
        return NotImplemented

    def run(heads: _Heads, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        named["attn_mask"] = heads.own(named.get("attn_mask"), -3)
        named["enable_gqa"] = key.shape[1] != query.shape[1]
        return func(query, key, value, **named)

    return _attend(run, given, (1, 1), drops=bool(named.get("dropout_p")))


RULES["scaled_dot_product_attention"] = _sdpa


def context_attention(function: F, *, heads_dim: int = 1) -> F:
    """Mark an attention function of your own, such as a custom kernel, for context parallelism.

        attention = shardwise.context_attention(flash_attn_func, heads_dim=2)
        output = attention(query, key, value, causal=True)

    The function then gets all tokens and some of the heads, so it must treat each head alone and
    alike. Without a context axis it is called as it is. `F.scaled_dot_product_attention` needs no
    mark, and neither does attention in transformers.

    Args:
        function: Takes the query, key and value first, and returns a tensor like the query.
        heads_dim: 1 for [batch, heads, tokens, width], and 2 for [batch, tokens, heads, width].
    """
    if heads_dim not in (1, 2):
        raise ValueError(f"heads_dim={heads_dim!r} is not supported. Use 1 or 2.")

    @functools.wraps(function)
    def marked(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not _is_sequence(query, heads_dim):
            return function(query, key, value, *args, **kwargs)
        args, kwargs = _private.map_leaves(entire_of, (args, kwargs))
        return _attend(
            lambda _, *own: function(*own, *args, **kwargs),
            (query, key, value),
            (heads_dim, heads_dim),
            drops=True,
        )

    return marked  # type: ignore[return-value]


def around_get_interface(get_interface: Callable[..., Any]) -> Callable[..., Any]:
    """For transformers' table of attention functions. Its other entries end in torch's own."""

    def get(name: str | None, *args: Any, **kwargs: Any) -> Any:
        function = get_interface(name, *args, **kwargs)
        has_kernel = name is not None and ("flash" in name or "flex" in name)
        return functools.partial(_kernel_of_transformers, function) if has_kernel else function

    return get


def _kernel_of_transformers(
    function: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not _is_sequence(query, 1):
        return function(module, query, key, value, *args, **kwargs)

    def run(heads: _Heads, *own: Tensor) -> Any:
        named = _private.map_leaves(entire_of, kwargs)
        for name, dim in (("s_aux", -1), ("position_bias", -3)):
            if name in named:
                named[name] = heads.own(named[name], dim)
        masks = (heads.own(e, 1) if isinstance(e, Tensor) and e.dim() == 4 else e for e in args)
        return function(module, *own, *masks, **named)

    return _attend(run, (query, key, value), (1, 2), drops=bool(kwargs.get("dropout")))
