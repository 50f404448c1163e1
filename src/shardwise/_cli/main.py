"""The `shardwise` command: its arguments and its exit codes."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

from shardwise._checkpoint.export import read_dtype
from shardwise._cli import export, inspect, plan
from shardwise._text import printable

_EXIT_CODES = "Exit codes: 0 for success, 1 for a missing or damaged file, 2 for bad arguments."
_PATH = "the path or URL of a checkpoint, of safetensors, or of a file from torch.save"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "shardwise", description="Plan jobs, and work with checkpoints."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        new = commands.add_parser(name, help=text, description=text, epilog=_EXIT_CODES)
        new.add_argument("--json", action="store_true", help="print the result as JSON")
        return new

    planning = command("plan", "Work out the memory and traffic of a step, before the job runs.")
    plan.add_arguments(planning)
    planning.set_defaults(run=plan.run)

    inspecting = command("inspect", "List tensors, sizes, dtypes and mesh, and verify checksums.")
    inspecting.add_argument("path", metavar="PATH", help=_PATH)
    inspecting.set_defaults(run=inspect.run)

    exporting = command("export", "Convert a checkpoint's model to safetensors, in one process.")
    exporting.add_argument("path", metavar="CHECKPOINT", help=_PATH)
    exporting.add_argument("out", metavar="OUT", help="a folder, or a file named *.safetensors")
    exporting.add_argument(
        "--dtype", type=plan.checked(read_dtype), help="such as bfloat16; default: as saved"
    )
    exporting.set_defaults(run=export.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    try:
        code = given.run(given)
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, ValueError, ImportError) as error:
        message = getattr(error, "filename", None) is None and getattr(error, "strerror", None)
        if given.json:
            print(json.dumps({"ok": False, "errors": [message or str(error)]}))
        print(f"shardwise {given.command}: {printable(message or str(error))}", file=sys.stderr)
        return 1
