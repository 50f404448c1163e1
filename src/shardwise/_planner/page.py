"""A plan as one page, with no scripts and nothing to fetch."""

import itertools
import math
from collections.abc import Iterator
from html import escape
from typing import Any

from shardwise._planner import report
from shardwise._planner.replay import LANES, Moment, Step
from shardwise._text import size
from shardwise._weights.memory_usage import Parts, rows_of

_COLOURS = ("#33658a", "#e07a3f", "#86bbd8", "#3f9b6e", "#9a7fb8", "#f2c14e", "#1d2429")
_LANE_COLOURS = (
    "#5b6770",
    "#3f9b6e",
    "#e07a3f",
    "#9a7fb8",
    "#33658a",
    "#c44058",
    "#b8922a",
    "#2a9db8",
)
_ORDER = (0, 2, 6, 4, 3, 1, 5)
"""Of the parts, from the bottom: what changes least comes first."""
_LEFT, _WIDTH, _TOP, _HEIGHT, _LANE = 84, 860, 30, 280, 22
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2429; background: #fff; margin: 24px auto;
  max-width: 960px; padding: 0 16px; overflow-wrap: anywhere }
h1 { font-size: 21px; margin: 0 } h2 { font-size: 16px; margin: 22px 0 6px } p { margin: 6px 0 }
svg { width: 100%; font-size: 12px } .note { color: #5b6770 } .warning { color: #a32a41 }
td, th { padding: 2px 0 2px 22px; text-align: right } table { border-collapse: collapse }
td:first-child, th:first-child { padding-left: 0; text-align: left }
th { border-bottom: 1px solid #c5ccd1 }
pre { background: #f1f3f5; padding: 8px; white-space: pre-wrap }
i { display: inline-block; width: 11px; height: 11px; margin-right: 6px }
.legend span { margin-right: 16px; white-space: nowrap; display: inline-block }
"""


def page_of(facts: dict[str, Any], step: Step) -> str:
    names = [row[0].strip() for row in rows_of(step.peak.parts)]
    keys = [f'<span><i style="background:{_COLOURS[i]}"></i>{names[i]}</span>' for i in _ORDER]
    parts = [["at the peak", "size", "share"], *rows_of(Parts(**facts["parts"]))]
    body = [
        _tag("h1", report.title(facts)),
        _tag("p", report.peak(facts)),
        _tag("p", report.communicators(facts)),
        _tag("p", facts["left_out"] or "", "warning"),
        *(_tag("p", text) + _tag("pre", call or "") for text, call in report.verdict(facts)),
        *_chart(step, is_timed=not facts["left_out"]),
        f'<p class="legend">{"".join(keys)}</p>',
        *(_tag("p", each) for each in report.traffic(facts)),
        _tag("h2", "What is wasteful" if facts["advice"] else ""),
        *(_tag("p", each) for each in facts["advice"]),
        _tag("h2", "Parts") + _table(parts),
        _tag("h2", "Units") + _table(report.unit_rows(facts)),
        _tag("p", f"Assumes {'; '.join(facts['assumptions'])}.", "note"),
    ]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"{_tag('title', report.title(facts))}<style>{_STYLE}</style>"
    return f'<!doctype html>\n<html lang="en">{head}\n' + "\n".join(body) + "\n</html>\n"


def _tag(name: str, text: str, kind: str = "") -> str:
    start = f'{name} class="{kind}"' if kind else name
    return f"<{start}>{escape(text)}</{name}>" if text else ""


def _table(rows: list[list[str]]) -> str:
    cells = (
        "".join(_tag("td" if index else "th", cell.strip() or " ") for cell in row)
        for index, row in enumerate(rows)
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _ticks(most: float, base: int) -> list[float]:
    """Round values from zero, in decimal multiples of a power of `base`."""
    unit = base ** math.floor(math.log(most, base))
    power = 10 ** math.floor(math.log10(most / unit / 4))
    gap = unit * next(power * each for each in (1, 2, 5, 10) if most / unit / power / each <= 7)
    return [gap * index for index in range(int(most / gap) + 1)]


def _text(x: float, y: float, text: str, anchor: str, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{more}>{escape(text)}</text>'


def _thinned(moments: list[Moment], x: Any) -> list[Moment]:
    """The lowest and highest for each pixel."""
    kept = []
    for _, group in itertools.groupby(moments, lambda each: round(x(each.seconds))):
        own = list(group)
        ranked = sorted(range(len(own)), key=lambda index: sum(own[index].parts))
        kept += [own[index] for index in sorted({ranked[0], ranked[-1], len(own) - 1})]
    return kept


def _chart(step: Step, *, is_timed: bool) -> Iterator[str]:
    peak, bottom = sum(step.peak.parts), _TOP + _HEIGHT
    lanes = [lane for lane in LANES if is_timed and any(s.lane == lane for s in step.spans)]
    end = bottom + 12 + _LANE * len(lanes)

    def x(seconds: float) -> float:
        return _LEFT + _WIDTH * seconds / step.seconds

    def y(nbytes: float) -> float:
        return bottom - _HEIGHT * nbytes / peak

    yield f'<svg viewBox="0 0 {_LEFT + _WIDTH + 16} {end + 24}" role="img">'
    yield "<title>Memory over one step, above compute and communication</title>"
    for tick in _ticks(peak, 1024):
        yield f'<path d="M{_LEFT} {y(tick):.1f}h{_WIDTH}" stroke="#e1e5e8"/>'
        yield _text(_LEFT - 8, y(tick) + 4, size(tick), "end")
    moments = _thinned(step.moments, x)
    for depth in range(len(_ORDER), 0, -1):  # Each area covers the lower part of the last.
        tops = ((each.seconds, sum(each.parts[i] for i in _ORDER[:depth])) for each in moments)
        points = " ".join(f"{x(seconds):.1f},{y(nbytes):.1f}" for seconds, nbytes in tops)
        shape = f"{_LEFT},{bottom} {points} {_LEFT + _WIDTH},{bottom}"
        yield f'<polygon points="{shape}" fill="{_COLOURS[_ORDER[depth - 1]]}"/>'
    at = x(step.peak.seconds)
    yield f'<path d="M{at:.1f} {_TOP}V{end}" stroke="#1d2429" stroke-dasharray="3 3"/>'
    yield f'<circle id="peak" cx="{at:.1f}" cy="{_TOP}" r="4" fill="#1d2429"/>'
    anchor = ("start", "middle", "end")[(at > _LEFT + 60) + (at > _LEFT + _WIDTH - 60)]
    yield _text(at, _TOP - 10, f"peak: {size(peak)}", anchor, ' font-weight="bold"')
    for index, lane in enumerate(lanes):
        top, colour = bottom + 12 + _LANE * index, _LANE_COLOURS[LANES.index(lane)]
        yield _text(_LEFT - 8, top + 13, lane, "end")
        for span in (each for each in step.spans if each.lane == lane):
            width = max(x(span.end) - x(span.start), 0.3)
            box = f'x="{x(span.start):.2f}" y="{top}" width="{width:.2f}" height="{_LANE - 5}"'
            label = f"{span.name}: {report.seconds(span.end - span.start)}"
            yield f'<rect {box} fill="{colour}">{_tag("title", label)}</rect>'
    for tick in _ticks(step.seconds, 10) if is_timed else ():
        yield _text(x(tick), end + 14, report.seconds(tick) if tick else "0", "middle")
    yield _text(_LEFT - 8, end + 14, "estimated" if is_timed else "one step", "end") + "</svg>"
