"""Runs a script as it is, with our classes in place of the stock ones."""

import sys
import warnings
from typing import Any

import accelerate
import transformers

from shardwise import _launching
from shardwise.hf import Accelerator, Trainer, _keys, _sources

_USAGE = """usage: accelerate launch --config_file fsdp.yaml -m shardwise.hf SCRIPT [ARGS]
       accelerate launch --config_file fsdp.yaml -m shardwise.hf -m MODULE [ARGS]

Runs the script with shardwise's Accelerator and Trainer in place of the stock ones."""


def _replace_class(stock: Any, ours: Any) -> None:
    """Replace a class in every module that imported it, and as the base of its subclasses."""
    for each in stock.__subclasses__():
        if not each.__module__.startswith("shardwise."):
            each.__bases__ = tuple(ours if base is stock else base for base in each.__bases__)
    _launching.replace_everywhere(stock, ours)


def main(arguments: list[str]) -> None:
    run = _launching.read_command(arguments, "shardwise.hf", _USAGE)
    _keys.agreed(_sources.of_launcher())  # Before the script has spent time on loading.
    _replace_class(accelerate.Accelerator, Accelerator)
    _replace_class(transformers.Trainer, Trainer)
    try:
        run()
    finally:
        if not Accelerator.made and _launching.has_ended_well():
            warnings.warn(
                "The script made no Accelerator or Trainer in this process, so nothing was "
                "sharded. If it starts processes of its own, run the script that those run.",
                stacklevel=1,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
