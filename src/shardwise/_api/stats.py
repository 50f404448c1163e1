"""`stats`: the speed, the waits and the peak memory of this rank's last steps."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from shardwise import _hf_conventions
from shardwise._api.lookup import runtimes_of
from shardwise._comm import timing
from shardwise._modules import module_state, parameter_table
from shardwise._text import size, table
from shardwise._weights import memory_usage
from shardwise._weights.unit import ShardedWeight

_PEAK_FLOPS = {
    **{"H100 NVL": 835e12, "H100 PCIe": 756e12, "H200 NVL": 835e12, "H100": 989e12},
    **{"H200": 989e12, "A100": 312e12, "L40S": 362e12},
}
"""Dense bf16, by a part of the device's name. The first match counts."""

_costs: "weakref.WeakKeyDictionary[nn.Module, tuple[object, tuple[float, float]]]" = (
    weakref.WeakKeyDictionary()
)


class Stats(Mapping[str, float]):
    """What `stats` returns: a mapping to log, which prints as a table."""

    def __init__(self, figures: dict[str, float]) -> None:
        self._figures = figures

    def __getitem__(self, name: str) -> float:
        return self._figures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def __repr__(self) -> str:
        def shown(name: str, value: float) -> str:
            if name.endswith("bytes"):
                return size(int(value))
            return f"{value:.1%}" if name == "mfu" else f"{value:.4g}"

        return table([[name, shown(name, value)] for name, value in self.items()], right=(1,))


def stats(model: nn.Module, *, peak_flops: float | None = None) -> Stats:
    """Figures of this rank's last 20 steps. It waits neither for other ranks nor for the device.

        print(shardwise.stats(model))
        wandb.log(dict(shardwise.stats(model)))

    A figure that is not known is left out, such as `mfu` on an unknown device without `peak_flops`.
    """
    units = module_state.units_under(model) if isinstance(model, nn.Module) else []
    if not units:
        raise ValueError(
            f"stats() needs a sharded model, and this {type(model).__name__} is not one. "
            "Call shardwise.shard(model) first."
        )
    if peak_flops is not None and not (isinstance(peak_flops, (int, float)) and peak_flops > 0):
        raise ValueError(f"peak_flops={peak_flops!r} is not a positive number, such as 989e12.")
    comm = runtimes_of(units)[0].comm
    ids = {each.id for each in units}
    steps = comm.timing.steps_of(ids)
    figures = {"steps": len(steps), "peak_memory_bytes": memory_usage.peak(comm.device)}
    if not steps:
        return Stats(figures)  # type: ignore[arg-type]
    state = module_state.with_weights_under(model)[0]
    sharing = state.mesh.dims.model_parallel_size * state.parallelism.context_size
    records = [each for step in steps for each in step]
    seconds = sum(each.seconds for each in records)
    batches = [batch[1:] for each in records for batch in each.batches if batch[0] in ids]
    found = {"step_seconds": seconds / len(steps)}
    counted = [(tokens, length) for tokens, length in batches if tokens is not None]
    if len(counted) == len(batches):
        per_token, per_pair = _cost_of(model)
        flops = sum(n * (per_token + per_pair * length) for n, length in counted)
        found["tokens_per_second"] = sum(tokens for tokens, _ in counted) / sharing / seconds
        found["flops_per_second"] = flops / sharing / seconds
        if (peak := peak_flops or _peak_flops(comm.device)) is not None:
            found["mfu"] = found["flops_per_second"] / peak
    settled = [step for step in steps if all(each.settle() for each in step)]
    for kind in (timing.ALL_GATHERS, timing.REDUCTIONS, timing.RANKS) if settled else ():
        waited = sum(each.waits[kind] for step in settled for each in step)
        found[f"seconds_waiting_for_{kind}"] = waited / len(settled)
    if comm.timing.slowest is not None:
        found["slowest_rank"] = comm.timing.slowest
    layers: list[Any] = [each.parallelism for each in units if each.parallelism.exchanges]
    if loads := [each.layer.load for each in layers if sum(each.layer.load)]:
        found["expert_imbalance"] = max(max(each) * len(each) / sum(each) for each in loads)
    return Stats({**figures, **found})


def _peak_flops(device: torch.device) -> float | None:
    name = getattr(torch.get_device_module(device), "get_device_name", lambda _: "")(device)
    return next((peak for part, peak in _PEAK_FLOPS.items() if part in name), None)


def _cost_of(model: nn.Module) -> tuple[float, float]:
    """Training's FLOPs for each token, and in attention for each pair of tokens."""
    known = _costs.get(model)
    if known is None or known[0] != ShardedWeight.count:
        known = _costs[model] = ShardedWeight.count, _count(model)
    return known[1]


def _count(model: nn.Module) -> tuple[float, float]:
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else None
    per_token = 0.0
    for module in (each for each in model.modules() if not isinstance(each, nn.Embedding)):
        share = 1.0
        if _hf_conventions.is_experts(module):
            share = (getattr(config, "num_experts_per_tok", None) or 1) / module.num_experts  # type: ignore[operator, assignment]
        for weight in parameter_table.weights_of(module).values():
            if len(weight.shape) > 1:
                features = getattr(module, "in_features", 0) * getattr(module, "out_features", 0)
                numel = features or weight.shape.numel()  # A 4-bit weight has another shape.
                per_token += share * numel * (6 if weight.shard.requires_grad else 4)
    heads, width = (getattr(config, e, None) or 0 for e in ("num_attention_heads", "head_dim"))
    width = heads * width or getattr(config, "hidden_size", 0) * bool(heads)
    return per_token, 12.0 * getattr(config, "num_hidden_layers", 0) * width
