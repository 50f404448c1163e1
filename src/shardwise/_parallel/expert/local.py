"""Running the model's own code on this rank's experts, and differentiating that run."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import Function

from shardwise import _patching, _private
from shardwise._modules import module_state, parameter_table
from shardwise._parallel.expert import noise
from shardwise._quantized.modules import as_plain
from shardwise._weights.unit import ShardedWeight

Weights = Mapping[ShardedWeight, Tensor]


class Settings(NamedTuple):
    """What a call depends on besides its tokens. A rank that only serves takes the callers'."""

    width: int
    dtype: str
    autocast: str
    adapters: tuple[tuple[str, ...], ...]
    """The active ones of each of PEFT's wrappers."""


def run(
    chain: list[Any],
    span: tuple[int, int],
    weights: Weights,
    tokens: Tensor,
    experts: Tensor,
    settings: Settings,
) -> Tensor:
    """Each token through one expert, counted from the first in `span`."""
    *wrappers, module = chain
    count, device = module.num_experts, tokens.device.type
    with contextlib.ExitStack() as stack:
        for each in chain[0].modules():
            own = {k: weights[w] for k, w in parameter_table.weights_of(each).items()}
            tables = {_private.PARAMETERS: {**_private.parameters_of(each), **own}}
            stack.enter_context(_patching.attributes(each, **tables))
            # Inside, no module enters the engine.
            if each is not module and module_state.find(each) is not None:
                names = (_private.CALL, "forward")
                plain = {k: getattr(type(each), k).__get__(each) for k in names if k in vars(each)}
                stack.enter_context(_patching.attributes(each, **plain))
        stack.enter_context(as_plain(module))
        for wrapper, adapters in zip(wrappers, settings.adapters, strict=True):
            _add_adapters(wrapper, adapters, _private.parameters_of(module), span)
        buffers = {
            name: each.narrow(0, *span) if each is not None and each.shape[:1] == (count,) else each
            for name, each in _private.buffers_of(module).items()
        }
        of_this_rank = {"num_experts": span[1], _private.BUFFERS: buffers}
        stack.enter_context(_patching.attributes(module, **of_this_rank))
        dtype = getattr(torch, settings.autocast, None)
        stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        ones = torch.ones(len(tokens), 1, dtype=tokens.dtype, device=tokens.device)
        forward = functools.partial(type(module).forward, module, tokens, experts[:, None], ones)
        return noise.without_draws(forward, tokens.device, next(iter(weights)).name).to(
            tokens.dtype
        )


def _add_adapters(
    wrapper: Any, adapters: tuple[str, ...], table: dict[str, Tensor], span: Any
) -> None:
    """As PEFT's temporary parametrization does, but only for this rank's experts."""
    name, kind = wrapper.parameter_name, type(wrapper)
    for adapter in adapters:
        if hasattr(kind, "get_delta_factors"):
            left, right, scale = kind.get_delta_factors(wrapper, adapter)
            left, right = left.narrow(0, *span), right.narrow(0, *span)
            table[name] = torch.baddbmm(table[name], left, right, alpha=scale)
        else:
            table[name] = table[name] + kind.get_delta_weight(wrapper, adapter).narrow(0, *span)


def active_adapters(wrapper: Any) -> tuple[str, ...]:
    is_off = wrapper.disable_adapters or wrapper.merged
    if wrapper.disable_adapters and wrapper.merged:
        raise RuntimeError("Under expert_parallel, unmerge the adapters before you disable them.")
    return () if is_off else tuple(e for e in wrapper.active_adapters if e in wrapper.lora_A)


class _Inputs(Function):
    """Puts weights into a graph that does not keep them, and keeps their gradients."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, values: list[Tensor], grads: list[Any]
    ) -> tuple[Tensor, ...]:
        ctx.grads = grads
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:  # type: ignore[override]
        ctx.grads[:] = grads
        return None, None, None


class Graph:
    """One run with its own autograd graph. That keeps no weight: `backward` is given them again."""

    def __init__(self, compute: Any, weights: Weights, tokens: Tensor) -> None:
        self._trainable = [each for each in weights if each.shard.requires_grad]
        self._grads: list[Tensor | None] = []
        current: dict[ShardedWeight, Tensor] = {}
        self._current = current
        owners = {
            e.untyped_storage(): w for w, e in weights.items() if type(e) is Tensor and e.numel()
        }

        def pack(tensor: Tensor) -> Any:
            weight = owners.get(tensor.untyped_storage()) if type(tensor) is Tensor else None
            if weight is None:
                return tensor.detach()
            return weight, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

        def unpack(packed: Any) -> Tensor:
            if isinstance(packed, Tensor):
                return packed
            base = current[packed[0]]
            return base.new_empty(0, dtype=packed[1]).set_(base.untyped_storage(), *packed[2])

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            self._anchor = torch.empty(0, device=tokens.device, requires_grad=True)
            self._tokens = tokens.requires_grad_()
            values = [weights[each] for each in self._trainable]
            tied = _Inputs.apply(self._anchor, values, self._grads) if values else ()
            try:
                self.output = compute(
                    {**weights, **dict(zip(self._trainable, tied, strict=True))}, tokens
                )
            finally:
                owners.clear()

    def backward(
        self, weights: Weights, grad: Tensor, *, with_weights: bool
    ) -> tuple[Tensor, Weights]:
        self._current.update(weights)
        try:
            wanted = [self._tokens, self._anchor] if with_weights else [self._tokens]
            found = torch.autograd.grad(
                self._end, wanted, grad, retain_graph=True, allow_unused=True
            )
        finally:
            self._current.clear()
        grads, self._grads[:] = dict(zip(self._trainable, self._grads, strict=False)), []
        own = torch.zeros_like(self._tokens) if found[0] is None else found[0]
        return own, {weight: each for weight, each in grads.items() if each is not None}

    def take_output(self) -> Tensor:
        output, self._end = (
            self.output.detach(),
            torch.autograd.graph.get_gradient_edge(self.output),
        )
        del self.output
        return output


def is_per_expert(chain: list[nn.Module], owner: nn.Module, parameter: Tensor) -> bool:
    """Otherwise it serves all experts, as an adapter's factors do."""
    experts: Any = chain[-1]
    is_inside = owner is experts or (parameter.dim() > 1 and owner in experts.modules())
    return is_inside and parameter.shape[:1] == (experts.num_experts,)
