"""Draws the charts of docs/benchmarks.md from what `compare.py` and `eight_bits.py` wrote."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

COLOURS = {
    "shardwise, p2p": "#0b5cad",
    "shardwise, collective": "#6aaee8",
    "shardwise, all-to-all": "#b5d7f5",
    "FSDP2": "#555555",
    "FSDP1": "#999999",
    "ZeRO-3": "#c9a66b",
    "DDP": "#d9d9d9",
}


def steps(results):
    figure, both = pyplot.subplots(1, 2, figsize=(10, 1 + len(results)), sharey=True)
    for axes, key, title in zip(
        both, ("seconds", "peak"), ("Step time", "Peak memory"), strict=True
    ):
        for place, (name, colour) in enumerate(COLOURS.items()):
            rows = {row: each for row, each in enumerate(results.values()) if name in each}
            ratios = [each[name][key] / each["FSDP2"][key] for each in rows.values()]
            at = [row + (place - 3) / 8 for row in rows]
            bars = axes.barh(at, ratios, 1 / 8, color=colour, label=name)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
        axes.set_title(f"{title}, of FSDP2's (CPU ranks)")
        axes.margins(x=0.1, y=0.01)
    both[0].set_yticks(range(len(results)), results)
    both[0].invert_yaxis()
    figure.legend(*both[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def losses(curves):
    figure, axes = pyplot.subplots(figsize=(7, 3))
    for (name, curve), width in zip(curves.items(), (2.5, 1), strict=True):
        axes.plot(curve, label=name, linewidth=width)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    settings = parser.parse_args()
    results = json.loads(settings.results.read_text())
    pyplot.rcParams["figure.constrained_layout.use"] = True
    (losses if "exact" in results else steps)(results).savefig(settings.picture, dpi=90)


if __name__ == "__main__":
    main()
