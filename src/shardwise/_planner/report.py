"""A plan in words and tables."""

import textwrap
from typing import Any

from shardwise._planner.answer import alike
from shardwise._planner.fit import MOST_RANKS
from shardwise._text import count, printable, size, table
from shardwise._weights.memory_usage import Parts, rows_of

_MOST_ROWS = 24


def title(facts: dict[str, Any]) -> str:
    settings = facts["settings"]
    axes = [f"{axis} {settings[axis]}" for axis in ("replicate", "shard", "tensor")]
    axes += [f"context {settings['context']}"] * (settings["context"] > 1)
    mesh = f" ({', '.join(axes)})" if settings["shard"] != facts["ranks"] else ""
    if settings["expert_parallel"] > 1:
        mesh += f", with experts divided among {settings['expert_parallel']}"
    return (
        f"{facts['model']}, {count(facts['parameters'])} parameters, on {facts['ranks']} "
        f"{facts['device']} rank{'s' * (facts['ranks'] > 1)}{mesh}"
    )


def peak(facts: dict[str, Any]) -> str:
    least = "at least " if facts["left_out"] else ""
    text = f"Peak: {least}{size(facts['peak_bytes'])} on the worst rank, in {facts['peak_at']}."
    host = facts["host_bytes"]
    return text + (f" Each rank also keeps {size(host)} in host memory." if host else "")


def communicators(facts: dict[str, Any]) -> str:
    nccl = facts["communicators"]
    if not nccl or not nccl["count"]:
        return ""
    pairs = " and connections between all pairs of ranks" * nccl["all_pairs"]
    return (
        f"Outside torch's allocator, and on top of that peak, NCCL takes an estimated "
        f"{size(nccl['estimated_bytes'])} for {nccl['count']} "
        f"communicator{'s' * (nccl['count'] > 1)} ({', '.join(nccl['axes'])}){pairs}."
    )


def unit_rows(facts: dict[str, Any]) -> list[list[str]]:
    units = alike(facts["units"])
    shown = sorted(units, key=lambda each: -each["gathered_bytes"])[:_MOST_ROWS]
    sizes = ("shard_bytes", "gathered_bytes", "padding_bytes")
    rows = [
        [
            each["name"],
            str(each["count"]),
            count(each["parameters"]),
            *(size(each[k]) for k in sizes),
        ]
        for each in units
        if each in shown
    ]
    if rest := sum(each["count"] for each in units if each not in shown):
        rows.append(["smaller ones", str(rest), "", "", "", ""])
    return [["unit", "count", "parameters", "shard", "gathered", "padding"], *rows]


def seconds(value: float) -> str:
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.3g} ms"


def traffic(facts: dict[str, Any]) -> list[str]:
    sent = [f"{size(nbytes)} ({lane})" for lane, nbytes in facts["wire_bytes"].items()]
    lines = [f"Each rank sends in a step: {', '.join(sent) or 'nothing'}."]
    if time := facts["time_estimate"]:
        cluster = time["cluster"]
        lines.append(
            f"Time, an estimate: {seconds(time['step_seconds'])} a step, of which "
            f"{seconds(time['exposed_seconds'])} is communication that compute does not hide. It "
            f"assumes {cluster['name']}: {cluster['tflops']:g} TFLOP/s in 16 bits, "
            f"{cluster['link_gbps']:g} GB/s within a host of {cluster['ranks_per_host']:g} ranks, "
            f"and {cluster['network_gbps']:g} GB/s a rank between hosts."
        )
    return lines


def verdict(facts: dict[str, Any]) -> list[tuple[str, str | None]]:
    """Sentences, each perhaps with a call to paste."""
    if (fit := facts.get("fit")) is None:
        return []
    nccl = f", {size(fit['communicator_bytes'])} for NCCL" if fit["communicator_bytes"] else ""
    room = (
        f"in {size(fit['size_bytes'])}, less {size(fit['allocator_bytes'])} for the allocator"
        f"{nccl} and {size(fit['runtime_bytes'])} for the runtime"
    )
    but = ", as far as can be known without the activations" if facts["left_out"] else ""
    found: list[tuple[str, str | None]] = [
        (f"The fastest settings that fit {room}{but}:", fit["call"])
        if fit["fits"]
        else (f"Nothing fits {room}. The plan above is the smallest on these ranks.", None)
    ]
    if fit["fewest_ranks"]:
        how = " without offload" if fit["fits"] else ""
        text = f"The fewest ranks that would fit{how} are {fit['fewest_ranks']}:"
        found.append((text, fit["fewest_ranks_call"]))
    elif not fit["fits"]:
        cure = "Use a smaller batch or sequence, smaller units, or a tensor axis."
        found.append((f"Nor would any number of ranks up to {MOST_RANKS:,}. {cure}", None))
    return found + ([_longest(fit["longest"])] if fit["longest"] else [])


def _longest(longest: dict[str, Any]) -> tuple[str, str | None]:
    if not (tokens := longest["tokens"]):
        return "No sequence is short enough to fit on these ranks.", None
    host, positions = longest["host_bytes"], longest["positions"]
    text = (
        f"The longest sequence that fits has {'at least ' * longest['at_least']}{tokens:,} tokens"
    )
    text += (
        f", though the config has {positions:,} positions" if 0 < (positions or 0) < tokens else ""
    )
    text += f". Its peak is {size(longest['peak_bytes'])}"
    text += f", and each rank keeps {size(host)} in host memory" if host else ""
    return f"{text}:", longest["call"]


def text_of(facts: dict[str, Any]) -> str:
    def prose(text: str, mark: str = "") -> str:
        indents = {"initial_indent": mark, "subsequent_indent": " " * len(mark)}
        return textwrap.fill(printable(text), 100, break_on_hyphens=False, **indents)  # type: ignore[arg-type]

    paragraphs = [
        f"{prose(title(facts))}\n{prose('Assumes ' + '; '.join(facts['assumptions']) + '.')}",
        prose(facts["left_out"] or ""),
        f"{prose(peak(facts))}\n{table(rows_of(Parts(**facts['parts'])), right=(1, 2))}",
        prose(communicators(facts)),
        table(unit_rows(facts), right=range(1, 6)),
        "\n".join(map(prose, traffic(facts))),
        "\n".join(prose(each, "- ") for each in facts["advice"]),
        *(
            prose(text) + (f"\n  {printable(call)}" if call else "")
            for text, call in verdict(facts)
        ),
    ]
    return "\n\n".join(filter(None, paragraphs))
