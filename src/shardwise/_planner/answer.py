"""A plan's facts as plain values. The text, the page and the JSON are all made from these."""

import dataclasses
import itertools
import re
from typing import Any

import torch

from shardwise._options import Precision, read_precision
from shardwise._planner.advice import advice
from shardwise._planner.bucket_sizes import BucketSizes
from shardwise._planner.choice import Choice
from shardwise._planner.fit import Fit
from shardwise._planner.four_bits import sizes_in
from shardwise._planner.longest import Longest
from shardwise._planner.planner import Outcome, Planner
from shardwise._planner.replay import LANES


def facts_of(planner: Planner, outcome: Outcome, assumptions: list[str]) -> dict[str, Any]:
    choice, trace, units, step, nccl = outcome
    outline = planner.outline_for(choice.expert_parallel)
    sizes = sizes_in(outline.model)
    time = {
        "cluster": dataclasses.asdict(planner.cluster),
        "step_seconds": step.seconds,
        "exposed_seconds": step.exposed,
    }
    communicators = {
        "count": len(nccl.axes),
        "axes": list(nccl.axes),
        "all_pairs": nccl.all_pairs,
        "estimated_bytes": nccl.nbytes,
    }
    return {
        "model": type(outline.model).__name__,
        "parameters": sum(sizes.values()),
        "device": planner.device,
        "ranks": choice.ranks,
        "settings": dataclasses.asdict(choice),
        "assumptions": assumptions + ["balanced routing"] * (choice.expert_parallel > 1),
        "peak_bytes": outcome.peak,
        "peak_at": step.peak.when,
        "parts": step.peak.parts._asdict(),
        "host_bytes": step.host_bytes,
        "communicators": communicators if planner.device == "cuda" else None,
        "units": [_unit(each, sizes) for each in units],
        "wire_bytes": {lane: step.sent[lane] for lane in LANES if step.sent[lane]},
        "time_estimate": None if trace.problem else time,
        "left_out": trace.problem
        and f"{trace.problem}. Activations and the time are left out, so the real peak is higher.",
        "advice": list(advice(outline, choice, units, trace, step)),
    }


def _unit(unit: BucketSizes, sizes: dict[torch.Tensor, int]) -> dict[str, Any]:
    padded = sum(w.split.piece * w.split.ranks * w.dtype.itemsize for w in unit.weights)
    return {
        "name": unit.name.removeprefix("unit "),
        "parameters": sum(sizes[each.parameter] for each in unit.weights),
        "shard_bytes": unit.shard_bytes,
        "gathered_bytes": unit.unsharded_bytes,
        "padding_bytes": padded - unit.unsharded_bytes,
    }


def alike(units: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Neighbours that differ only in a number become one row, with a count."""

    def kind(unit: dict[str, Any]) -> Any:
        return {**unit, "name": re.sub(r"\b\d+\b", "*", unit["name"])}

    groups: dict[Any, list[dict[str, Any]]] = {}
    for unit in units:
        groups.setdefault(tuple(kind(unit).values()), []).append(unit)
    return [{**(kind(g[0]) if g[1:] else g[0]), "count": len(g)} for g in groups.values()]


def fit_facts(fit: Fit, options: dict[str, Any]) -> dict[str, Any]:
    fewest = fit.fewest
    return {
        "size_bytes": fit.size,
        "allocator_bytes": fit.allocator,
        "runtime_bytes": fit.runtime,
        "communicator_bytes": fit.outcome.communicators.nbytes,
        "fits": fit.fits,
        "call": _call(fit.outcome.choice, options) if fit.fits else None,
        "fewest_ranks": fewest and fewest.ranks,
        "fewest_ranks_call": fewest and _call(fewest, options),
    }


def longest_facts(found: Longest, model: Any, options: dict[str, Any]) -> dict[str, Any]:
    outcome, config = found.outcome, getattr(model, "config", None)
    positions = getattr(config, "max_position_embeddings", None)
    return {
        "tokens": found.tokens,
        "at_least": found.is_most,
        "positions": positions if isinstance(positions, int) else None,
        "peak_bytes": outcome and outcome.peak,
        "host_bytes": outcome and outcome.step.host_bytes,
        "call": outcome and _call(outcome.choice, options),
    }


def _call(choice: Choice, options: dict[str, Any]) -> str:
    given = (f"{name}={_source(name, value)}" for name, value in options.items())
    return f"shardwise.shard({', '.join(itertools.chain(['model'], choice.as_arguments(), given))})"


def _source(name: str, value: Any) -> str:
    """Python for a value. What has none goes by the option's name, as the caller's variable."""
    if name == "precision" and not isinstance(value, str):
        fields = vars(read_precision(value)).items()
        own = [f"{k}={v}" for k, v in fields if v != getattr(Precision(), k)]
        return f"shardwise.Precision({', '.join(own)})"
    if isinstance(value, type) and issubclass(value, torch.nn.Module):
        value = value.__name__
    if name == "compile":
        return repr(value)
    if isinstance(value, (list, tuple, set)) and name == "units":
        return f"[{', '.join(_source(name, each) for each in value)}]"
    if isinstance(value, str) and value.isidentifier():
        return f'"{value}"'
    return repr(value) if isinstance(value, (str, int)) else name
