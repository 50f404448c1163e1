"""`plan`."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _options
from shardwise._api.shard import read_ignore
from shardwise._planner import advice, answer, four_bits, page, report
from shardwise._planner import longest as lengths
from shardwise._planner.choice import MAX_RANKS, Choice, read_count, read_mesh, read_size
from shardwise._planner.clusters import read_cluster
from shardwise._planner.fit import most_frugal, search
from shardwise._planner.optimizer import fused_adamw
from shardwise._planner.outline import Outline
from shardwise._planner.planner import Planner
from shardwise._planner.replay import Step
from shardwise._planner.trace import ROUNDING, own_loss
from shardwise._transforms import fused_loss as fusing

MAX_MICROBATCHES = 1024


class Plan:
    """What `plan` returns. Print it for tables."""

    def __init__(self, facts: dict[str, Any], step: Step) -> None:
        self._facts, self._step = facts, step

    @property
    def peak_bytes(self) -> int:
        """The worst rank's peak of tensor memory in a steady step."""
        return self._facts["peak_bytes"]

    @property
    def parts(self) -> dict[str, int]:
        """Bytes at the peak, which add up to it."""
        return dict(self._facts["parts"])

    def to_dict(self) -> dict[str, Any]:
        """All of it in plain values, as `shardwise plan --json` prints it."""
        return copy.deepcopy(self._facts)

    def to_html(self) -> str:
        """One self-contained page."""
        return page.page_of(self._facts, self._step)

    def __repr__(self) -> str:
        return report.text_of(self._facts)


def plan(
    model: nn.Module,
    *,
    ranks: int,
    inputs: Any = None,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: Any = None,
    microbatches: int = 1,
    device: str | torch.device | None = None,
    cluster: str | Mapping[str, Any] | None = None,
    fit: str | int | None = None,
    longest: bool = False,
    mesh: Any = None,
    units: Any = "auto",
    precision: Any = None,
    reshard_after_forward: bool | int = True,
    init: Any = None,
    ignore: Any = (),
    tensor_plan: Any = None,
    recompute: bool | float | str = False,
    offload: bool = False,
    compile: bool | dict[str, Any] = False,
    fused_loss: bool = False,
    expert_parallel: int = 1,
) -> Plan:
    """Work out one rank's memory and traffic for a training step, without allocating the model.

        with torch.device("meta"):
            model = MyModel()
        print(shardwise.plan(model, ranks=8, inputs=batch, precision="bf16"))

    It runs in one process, needs no accelerator, and leaves the model as it is. The other
    options are those of `shard`, where `mesh` takes sizes: `{"replicate": 2, "shard": 4}`.

    Args:
        inputs: One rank's microbatch: a tensor, a tuple of arguments, or a dict of keywords.
        loss: From the model's output to the loss. The default is its own, or else a mean square.
        optimizer: A function from parameters to an optimizer, or an optimizer of this model. The
            default is fused AdamW.
        microbatches: How many are accumulated for a step.
        device: "cpu" or "cuda". The default is this machine's.
        cluster: For the time estimate: a preset's name, or a dict of speeds.
        fit: A size such as "80GB". The plan is then for the fastest settings that fit in it.
        longest: With `fit`, also find the longest sequence that fits on these ranks.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"plan() takes an nn.Module, and got a {type(model).__name__}.")
    sizes = read_mesh(mesh, read_count("ranks", ranks, MAX_RANKS))
    choice = Choice(
        reshard_after_forward=reshard_after_forward,
        recompute=_options.read_recompute(recompute),
        offload=_options.read_flag("offload", offload),
        fused_loss=_options.read_flag("fused_loss", fused_loss),
        offloads_inputs=recompute == "offload",
        expert_parallel=expert_parallel,
        **sizes,
    )
    _options.read_reshard(reshard_after_forward, choice.sharding)
    _options.read_expert_parallel(expert_parallel, choice.sharding)
    if fused_loss:
        fusing.check(model)
    if _options.read_flag("longest", longest):
        if fit is None:
            raise ValueError('longest needs fit, the memory of one device, such as "80GB".')
        lengths.tokens_of(inputs)
    kind, size = _read_device(device), None if fit is None else read_size(fit)
    compiles = _options.read_compile(compile) is not None
    for name, function in {"loss": loss, "init": init}.items():
        if function is not None and not callable(function):
            raise ValueError(f"{name}={function!r:.60} is not a function.")
    dtypes = _options.read_precision(precision)
    ignored = read_ignore(ignore, model)
    if (packed := four_bits.as_sharded(model, ignored)) is not model:
        model, ignore = packed, [each for each in model.parameters() if id(each) in ignored]
    planner = Planner(
        Outline(model, dtypes, units, ignore, tensor_plan, tensor_ranks=choice.tensor, ranks=ranks),
        inputs,
        loss or own_loss,
        optimizer or fused_adamw,
        read_count("microbatches", microbatches, MAX_MICROBATCHES),
        kind,
        read_cluster(cluster, kind),
    )
    assumptions = _assumptions(planner, optimizer, loss, compiles=compiles)
    assumptions += ["nothing saved by offload, as the device is the host"] * (
        (offload or choice.offloads_inputs) and kind == "cpu"
    )
    if size is None:
        outcome = planner.outcome(choice)
        facts = answer.facts_of(planner, outcome, assumptions)
        facts["advice"][:0] = advice.of_experts(planner, outcome)
        return Plan(facts, outcome.step)
    is_open = isinstance(mesh, Mapping) and not (mesh.get("shard") or mesh.get("replicate"))
    is_mesh_given = mesh is not None and not is_open
    found = search(planner, choice, size, is_mesh_given=is_mesh_given)
    others = {"precision": precision, "units": None if units == "auto" else units, "init": init}
    others |= {"ignore": ignore if planner.outline.ignored else None, "tensor_plan": tensor_plan}
    others |= {"compile": compile if compiles else None}
    facts = answer.facts_of(planner, found.outcome, assumptions)
    others = {name: value for name, value in others.items() if value is not None}
    facts["fit"] = {**answer.fit_facts(found, others), "longest": None}
    if longest:
        choice = dataclasses.replace(choice, expert_parallel=found.outcome.choice.expert_parallel)
        frugal = most_frugal(planner, choice, is_mesh_given=is_mesh_given)
        most = lengths.search(planner, frugal, found.budget)
        facts["fit"]["longest"] = answer.longest_facts(most, model, others)
    return Plan(facts, found.outcome.step)


def _read_device(given: Any) -> str:
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    kind = kind if given is None else str(given).lower().partition(":")[0]
    if kind not in ROUNDING:
        raise ValueError(f"device={given!r:.40} cannot be planned for. Use 'cpu' or 'cuda'.")
    return kind


def _assumptions(planner: Planner, optimizer: Any, loss: Any, *, compiles: bool) -> list[str]:
    def names(dtypes: Any) -> str:
        short = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}
        own = sorted({str(each).removeprefix("torch.") for each in dtypes})
        return " and ".join(short.get(each, each) for each in own)

    schemes = four_bits.schemes_in(planner.outline.model)
    weights = [each for each in planner.outline.weights if each.parameter not in schemes]
    kinds = {e.quant_type + " with double quantization" * e.is_double for e in schemes.values()}
    stored, computed = names(e.shard_dtype for e in weights), names(e.dtype for e in weights)
    return [
        *(f"frozen weights in {each}" for each in sorted(kinds)),
        f"{stored} shards" + " otherwise" * bool(kinds),
        f"compute in {computed}",
        "fused AdamW" if optimizer is None else "the given optimizer",
        "the model's own loss, or else a mean square" if loss is None else "the given loss",
        *[f"{planner.microbatches} microbatches in a step"] * (planner.microbatches > 1),
        *["eager kernels, where compiled ones usually keep less"] * compiles,
    ]
