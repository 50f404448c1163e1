"""Limits on the numbers in a config, checked before any library's code reads it.

A width costs nothing on the meta device. A count does: constructors make a Python object for each
layer, label or expert. Neither library marks which settings are counts, so their names decide.
"""

import contextlib
import re
import signal
import threading
from collections.abc import Iterator
from typing import Any

from shardwise._files.checks import BadFileError

MAX_LAYERS, MAX_COUNT, MAX_SIZE = 2048, 1 << 22, 1 << 26
MAX_BUILD_SECONDS = 60

_LIMITS = {
    # Numbers that only enter formulas, the rows of embeddings, and notes on how it was trained.
    r"theta|_base$|seed|vocab|_ids?$|max_length|sliding_window|params$|parameters$": None,
    r"(^|_)(total|dataset|train|max_depth)": None,
    r"(layers|(^n|num)_(\w+_)?layer|depths?|blocks|stages|repeats|flows|iters|passes)$": MAX_LAYERS,
    r"(layers|blocks|attends)_per_|^blocks_|^first_k_dense": MAX_LAYERS,
    r"(^|_)(n|num|nb)(_|$)|(labels|experts|heads|number|times|_tp)$": MAX_COUNT,
    r"size|dim|channel|width|height|len$|length|position|frames|resolution|indices": MAX_SIZE,
    r"rank|factor|stride|ngram|group": MAX_SIZE,
}
"""The first pattern that is found in a setting's name gives its limit."""
_DEPTHS = ("num_hidden_layers", "num_layers", "num_single_layers", "n_layer", "n_layers")


def _numbers(config: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Each whole number with its dotted name, also in lists and in nested configs."""
    stack: list[tuple[str, Any]] = list(config.items())
    while stack:
        name, value = stack.pop()
        if isinstance(value, dict) and not name.endswith(("label2id", "_to_id")):
            stack += [(f"{name}.{key}", each) for key, each in value.items()]
        elif isinstance(value, list):
            stack += [(name, each) for each in value]
        elif isinstance(value, int):
            yield name, value


def check(config: dict[str, Any], label: str) -> None:
    for name, value in _numbers(config):
        if name in _DEPTHS and value < 0:
            raise BadFileError(f'"{name}" in {label} is {value}, which is impossible.')
        if value <= MAX_LAYERS:
            continue
        key = name.rpartition(".")[2]
        most = next((most for pattern, most in _LIMITS.items() if re.search(pattern, key)), None)
        if most is not None and value > most:
            raise BadFileError(
                f'"{name:.100}" in {label} is {value:,}, and the limit is {most:,}. Correct it, or '
                "build the model yourself and pass it to shardwise.plan."
            )


class _TooSlow(BaseException):
    """No `except Exception` in a library catches this."""


@contextlib.contextmanager
def deadline(config: dict[str, Any], label: str) -> Iterator[None]:
    """Stop a build that a count makes endless, where its name did not show that it is one."""
    if not hasattr(signal, "SIGPROF") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(*_: Any) -> None:
        raise _TooSlow

    before = signal.signal(signal.SIGPROF, stop)
    try:
        signal.setitimer(signal.ITIMER_PROF, MAX_BUILD_SECONDS)  # Waiting for the hub is free.
        yield
    except _TooSlow:
        name, value = max(_numbers(config), key=lambda each: each[1], default=("", 0))
        raise BadFileError(
            f"The model of {label} takes more than the limit of {MAX_BUILD_SECONDS} seconds to "
            f'build. Check its sizes, of which the largest is "{name:.100}", {value:,}.'
        ) from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
