"""`shardwise inspect`: list a checkpoint's tensors, and verify its checksums."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from shardwise import _text as text
from shardwise._files import checks, rereading, sources, trees
from shardwise._files.sources import Source
from shardwise._files.storage import read_path
from shardwise._files.store_folder import open_folder
from shardwise._files.stored import Stored


class _FailedError(OSError):
    """Holds a report with errors, which a save by another job may have caused."""


def _tensors_of(source: Source) -> dict[str, Stored]:
    if source.manifest is not None:
        return dict(source.manifest.tensors)
    found: dict[str, Stored] = {}

    def visit(value: Any, path: trees.KeyPath) -> None:
        if isinstance(value, Stored):
            found[trees.dotted(path)] = value
        trees.mapped(value, lambda key, item: visit(item, (*path, key)))

    visit(sources.resolved(source.contents, source.label, reads=False), ())
    return found


def _checks(source: Source, tensors: dict[str, Stored]) -> Iterator[Callable[[], object]]:
    yield from (partial(each.verify, each.box) for each in tensors.values())
    if (manifest := source.manifest) is not None:
        yield manifest.verify_for_torch
        for key, places in manifest.states.items():
            yield from (partial(manifest.state, key, rank) for rank in places)


def _report(source: Source) -> dict[str, Any]:
    tensors, manifest, errors = _tensors_of(source), source.manifest, []
    for check in _checks(source, tensors):
        try:
            check()
        except OSError as error:
            errors.append(str(error))
    return {
        "ok": not errors,
        "path": source.label,
        "format": source.format,
        "version": manifest and manifest.version,
        "ranks": manifest and manifest.ranks,
        "mesh": manifest and manifest.mesh,
        "states": manifest and list(manifest.states),
        "checksums": "none" if manifest is None else "failed" if errors else "verified",
        "errors": errors,
        "bytes": sum(each.nbytes for each in {id(t): t for t in tensors.values()}.values()),
        "tensors": [
            {
                "name": name,
                "shape": each.shape,
                "dtype": checks.dtype_name(each.dtype),
                "bytes": each.nbytes,
                "cut": each.shard_dims,
            }
            for name, each in tensors.items()
        ],
    }


def _print(report: dict[str, Any]) -> None:
    rows = [("tensor", "shape", "dtype", "size", "sharded along")]
    for each in report["tensors"]:
        dims = ", ".join(f"dim {dim}" for dim in each["cut"] or () if dim is not None)
        rows.append(
            (each["name"], str(list(each["shape"])), each["dtype"], text.size(each["bytes"]), dims)
        )
    version = f", format version {report['version']}" if report["version"] else ""
    summary = [("path", report["path"]), ("kind", report["format"] + version)]
    if report["ranks"]:
        mesh = ", ".join(f"{axis}={size}" for axis, size in report["mesh"].items())
        summary.append(("mesh", f"{mesh or 'not sharded'} ({report['ranks']} ranks)"))
        summary.append(("states", ", ".join(report["states"])))
    summary.append(("tensors", f"{len(report['tensors']):,} with {text.size(report['bytes'])}"))
    summary.append(("checksums", report["checksums"]))
    print(text.table(rows), text.table(summary), sep="\n\n")


def run(arguments: argparse.Namespace) -> int:
    given = read_path(arguments.path, "inspect")

    def verified() -> dict[str, Any]:
        path, file = sources.split_path(given)
        with contextlib.closing(open_folder(path)) as folder:
            report = _report(sources.open_any(folder, file))
        if not report["ok"]:
            raise _FailedError(report)
        return report

    try:
        report = rereading.until_whole(given, verified)
    except _FailedError as failed:
        (report,) = failed.args
    if arguments.json:
        print(json.dumps(report))
    else:
        _print(report)
    for error in report["errors"]:
        print(f"shardwise inspect: {text.printable(error)}", file=sys.stderr)
    return 0 if report["ok"] else 1
