"""Running a user's script or module as `python` would, with some names replaced."""

import os
import runpy
import sys
from collections.abc import Callable
from typing import Any


def read_command(arguments: list[str], launcher: str, usage: str) -> Callable[[], None]:
    """`arguments` are `SCRIPT [ARGS]` or `-m MODULE [ARGS]`. Returns what runs that program."""
    is_module = arguments[:1] == ["-m"]
    arguments = arguments[1:] if is_module else arguments
    if not arguments or arguments[0].startswith("-"):
        asked = arguments[:1] in (["-h"], ["--help"])
        print(usage, file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    if not is_module and not os.path.exists(arguments[0]):
        sys.exit(f"{launcher}: there is no script {arguments[0]}. For a module, put -m first.")

    def run() -> None:
        sys.argv = list(arguments)
        if is_module:
            runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(arguments[0]))
            runpy.run_path(arguments[0], run_name="__main__")

    return run


def replace_everywhere(stock: Any, ours: Any) -> None:
    """In every module that has imported a function or class under its own name."""
    own = stock.__name__
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if names.get(own) is stock and not name.startswith("shardwise."):
            names[own] = ours


def has_ended_well() -> bool:
    """For a `finally` block."""
    error = sys.exc_info()[1]
    return error is None or getattr(error, "code", 1) in (0, None)
