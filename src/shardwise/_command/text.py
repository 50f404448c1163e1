"""Text for a terminal."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Names come from files, and must not be able to steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 100) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
