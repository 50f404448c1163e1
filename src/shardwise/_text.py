"""Text for a terminal."""

from collections.abc import Collection, Sequence


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot control the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def count(number: int) -> str:
    for unit, least in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if number >= least:
            return f"{number / least:.1f}{unit}"
    return f"{number:,}"


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Lay out rows in columns. `right` has the indices of the right-aligned ones."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 100) for column in zip(*cells, strict=True)]
    formats = [f"{'>' if index in right else '<'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)
