"""Expert parallelism in one process: rank 0's experts compute, and routing is balanced."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _hf_conventions
from shardwise._parallel.expert.exchange import BACKWARD, FORWARD
from shardwise._spec.layout import Split


def problem_with(layers: list[nn.Module]) -> str | None:
    """Why these experts cannot be planned, if they cannot."""
    for layer in layers:
        count = _hf_conventions.adapted_experts(layer)[-1].num_experts
        for name, each in layer.named_parameters():
            if each.shape[:1] != (count,) or not _hf_conventions.is_experts(layer):
                return (
                    f"expert_parallel cannot be planned for a {type(layer).__name__} with {name}, "
                    "though it may train. A plan follows experts without adapters, whose "
                    "parameters all have the experts along dim 0."
                )
    return None


class PlannedExperts:
    """One layer's, whose module has rank 0's part of the weights already.

    `exchanging` takes the kind of an exchange at its start, and 0 at its end. `sent` takes the
    bytes of each all-to-all.
    """

    def __init__(
        self,
        module: Any,
        ranks: int,
        exchanging: Callable[[int], None],
        sent: Callable[[float], None],
    ) -> None:
        self.module, self.exchanging, self._sent = module, exchanging, sent
        self.split = Split((module.num_experts,), ranks, 0)
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.shape[:1] == self.split.shape:
                setattr(module, name, buffer[: self.split.chunk])
        module.num_experts = self.split.chunk

    def all_to_all(self, rows: Tensor, count: int) -> Tensor:
        output = rows.new_empty(count, *rows.shape[1:])
        self._sent(max(rows.nbytes, output.nbytes) * (1 - 1 / self.split.ranks))
        return output

    def call(self, hidden: Tensor, index: Tensor, factors: Tensor) -> Tensor:
        order = torch.arange(index.numel())
        sources, weights = order // max(index.shape[1], 1), self.module.parameters()
        rows = _Exchange.apply(self, hidden, sources, *weights)
        results = rows[order].view(*index.shape, hidden.shape[1])
        return (results * factors[..., None]).sum(1).to(hidden.dtype)


class _Exchange(torch.autograd.Function):
    """It keeps and frees what the real exchange does."""

    @staticmethod
    def forward(
        ctx: Any, layer: PlannedExperts, hidden: Tensor, sources: Tensor, *weights: Tensor
    ) -> Tensor:
        rows, split, module = hidden[sources], layer.split, layer.module
        layer.exchanging(FORWARD)
        count = -(-len(rows) * split.ranks * split.chunk // split.numel)
        experts = torch.arange(count) % split.chunk
        layer.all_to_all(sources, count)
        tokens = layer.all_to_all(rows, count).requires_grad_()
        own = [each.detach().requires_grad_(each.requires_grad) for each in weights]
        names = [name for name, _ in module.named_parameters()]
        keeps = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda each: each)
        with torch.enable_grad(), keeps:
            given = (tokens, experts[:, None], tokens.new_ones(count, 1))
            named = {f"module.{name}": each for name, each in zip(names, own, strict=True)}
            output = torch.func.functional_call(_Stock(module), named, given).to(tokens.dtype)
        # The graph goes with a saved tensor, so that a recomputed block does not keep it.
        ticket = torch.empty(1, dtype=torch.uint8)
        end = torch.autograd.graph.get_gradient_edge(output)
        ticket.untyped_storage().graph = end, tokens, own  # type: ignore[attr-defined]
        ctx.layer = layer
        ctx.save_for_backward(hidden, sources, ticket)
        returned = layer.all_to_all(output, len(rows))
        layer.exchanging(0)
        return returned

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        layer, (hidden, sources, ticket) = ctx.layer, ctx.saved_tensors
        (end, tokens, own), rows = ticket.untyped_storage().graph, hidden[sources]
        layer.exchanging(BACKWARD)
        incoming = layer.all_to_all(grad, len(tokens))
        wanted = [tokens, *(each for each in own if each.requires_grad)]
        first, *grads = torch.autograd.grad(
            end, wanted, incoming, retain_graph=True, allow_unused=True
        )
        returned = layer.all_to_all(first * layer.split.ranks, len(rows))
        layer.exchanging(0)
        del first, incoming, rows
        total = torch.zeros_like(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32))
        total = total.index_put_((sources,), returned.to(total.dtype), accumulate=True)
        found = [grads.pop(0) if each.requires_grad else None for each in own]
        return None, total.to(hidden.dtype), None, *found


class _Stock(nn.Module):
    """Runs the forward of a module's class, without its hooks."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Tensor) -> Tensor:
        return type(self.module).forward(self.module, *args)
