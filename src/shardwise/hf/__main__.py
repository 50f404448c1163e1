"""Runs a script as it is, with our classes in place of the stock ones."""

import os
import runpy
import sys
import warnings
from typing import Any

import accelerate
import transformers

from shardwise.hf import Accelerator, Trainer, _keys, _sources

_USAGE = """usage: accelerate launch --config_file fsdp.yaml -m shardwise.hf SCRIPT [ARGS]
       accelerate launch --config_file fsdp.yaml -m shardwise.hf -m MODULE [ARGS]

Runs the script with shardwise's Accelerator and Trainer in place of the stock ones."""


def _replace_class(stock: Any, ours: Any) -> None:
    """Replace a class in every module that imported it, and as the base of its subclasses."""
    for each in stock.__subclasses__():
        if not each.__module__.startswith("shardwise."):
            each.__bases__ = tuple(ours if base is stock else base for base in each.__bases__)
    own = stock.__name__
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if names.get(own) is stock and not name.startswith("shardwise."):
            names[own] = ours


def main(arguments: list[str]) -> None:
    is_module = arguments[:1] == ["-m"]
    arguments = arguments[1:] if is_module else arguments
    if not arguments or arguments[0].startswith("-"):
        asked = arguments[:1] in (["-h"], ["--help"])
        print(_USAGE, file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    if not is_module and not os.path.exists(arguments[0]):
        sys.exit(f"shardwise.hf: there is no script {arguments[0]}. For a module, put -m first.")
    _keys.agreed(_sources.of_launcher())  # Before the script has spent time on loading.
    _replace_class(accelerate.Accelerator, Accelerator)
    _replace_class(transformers.Trainer, Trainer)
    sys.argv = arguments
    try:
        if is_module:
            runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(arguments[0]))
            runpy.run_path(arguments[0], run_name="__main__")
    finally:
        error = sys.exc_info()[1]
        if not Accelerator.made and (error is None or getattr(error, "code", 1) in (0, None)):
            warnings.warn(
                f"{arguments[0]} made no Accelerator or Trainer in this process, so nothing was "
                "sharded. If it starts processes of its own, run the script that those run.",
                stacklevel=1,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
