"""The errors that files cause, and the limits past which a file is refused."""

import contextlib
import math
import struct
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import torch

MAX_HEADER_BYTES = 100_000_000
"""The limit on a safetensors header, an index, a config, and the pickle of a `torch.save`."""
MAX_MANIFEST_BYTES = 4 << 30
"""The limit on the manifest and `.metadata`, which list every rank's chunks."""
MAX_TENSORS = 1_000_000
MAX_DIMS = 32
MAX_DEPTH = 64
MAX_VALUES = 50_000_000


class BadFileError(OSError):
    """A file is damaged, or is not what it should be."""


class MismatchError(OSError, ValueError):
    """A valid file does not match the model or object that it is loaded into."""


class RefusedError(Exception):
    """A parser's reason for refusing its input. `parsing` puts the file's name in front."""


_FROM_NONSENSE = (
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError, EOFError),
    *(RecursionError, NotImplementedError, struct.error, zipfile.BadZipFile),
)


@contextlib.contextmanager
def parsing(label: str) -> Iterator[None]:
    """Turn errors from malformed input into `BadFileError`, so parsers need not check each step."""
    try:
        yield
    except RefusedError as error:
        raise BadFileError(f"{label} {error}") from None
    except (BadFileError, MismatchError):
        raise
    except _FROM_NONSENSE as error:
        raise BadFileError(
            f"{label} is damaged or cut short ({type(error).__name__}: {str(error)[:200]}). "
            "Copy or download it again."
        ) from error


def natural(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**62:
        raise ValueError("a size or a position is not a natural number")
    return value


def shape(value: Any, name: str) -> tuple[int, ...]:
    if not isinstance(value, (list, tuple)):
        raise ValueError(f"the shape of {name} is not a list")
    if len(value) > MAX_DIMS:
        raise RefusedError(f"gives {name} {len(value)} dims, and the limit is {MAX_DIMS}.")
    sizes = tuple(map(natural, value))
    natural(math.prod(max(size, 1) for size in sizes) * 16)
    return sizes


def count_tensors(count: int) -> None:
    if count > MAX_TENSORS:
        raise RefusedError(f"lists {count:,} tensors, and the limit is {MAX_TENSORS:,}.")


def inside(name: Any) -> str:
    """Check that a file name stays in its folder. Symlinks may leave it, as in the hub's cache."""
    if not isinstance(name, str):
        raise ValueError("a file's name is not text")
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
        raise RefusedError(
            f"points to {name!r}, outside its folder. Put that file beside it, and name it so."
        )
    return str(path)


DTYPES = {
    str(each).removeprefix("torch."): each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype) and not str(each).startswith(("torch.q", "torch.bits"))
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def some(names: list[str]) -> str:
    """List the first few names, for an error message."""
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
