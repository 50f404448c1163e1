"""A folder that has both a checkpoint and an export, of which either may be the newer.

The times of files do not survive a copy, so the values decide.
"""

import torch
from torch import nn

from shardwise._checkpoint import hf_loading
from shardwise._checkpoint.group import CheckpointGroup
from shardwise._files import boxes, dcp, sources
from shardwise._files.checks import MismatchError
from shardwise._files.folder import Folder
from shardwise._files.sources import Source
from shardwise._files.stored import Stored, bytes_of

_EXPORTS = (
    *sources.usual_names(sources.TRANSFORMERS),
    *sources.usual_names(sources.DIFFUSERS),
    *(sources.ADAPTER, f"{sources.LORA}.safetensors"),
)


def open_both(folder: Folder, file: str | None) -> Source:
    """Like `open_any`, but also open an export that is in a checkpoint's folder."""
    source = sources.open_any(folder, file)
    if file is None and folder.has(dcp.METADATA):
        name = next(filter(folder.has, _EXPORTS), None)
        if name is not None:
            source.export = folder.label(name), sources.open_any(folder, name)
    return source


def check_same(group: CheckpointGroup, model: nn.Module, source: Source) -> None:
    """Raise if the checkpoint and the export differ. Each rank compares a share of the tensors."""
    if source.export is None:
        return
    label, export = source.export
    saved = source.weights()
    if source.manifest is None:
        saved, _ = hf_loading.under_own_names(model, saved, source)
    exported, _ = hf_loading.under_own_names(model, export.weights(), export)
    names = sorted(
        name
        for name, each in exported.items()
        if isinstance(each, Stored) and isinstance(saved.get(name), Stored)
    )
    own = names[group.rank :: group.ranks]
    differing = next((name for name in own if not _is_same(saved[name], exported[name])), None)
    if differing is not None or not names:
        raise MismatchError(
            f"{source.label} has both a checkpoint and an export, which differ in "
            f"{differing or 'their names'}. Pass the one that you mean: {label} for the export, "
            f"or {source.label}/{dcp.METADATA} for the checkpoint."
        )


def _is_same(saved: Stored, exported: Stored) -> bool:
    """Whether the two are bitwise equal, apart from the cast of `export(dtype=...)`."""
    if saved.shape != exported.shape:
        return False
    # Transformers' conversions may have widened the export's tensors again.
    dtypes = [exported.dtype]
    dtypes += [torch.bfloat16, torch.float16] if exported.dtype.is_floating_point else []
    for piece in boxes.pieces(saved.box, max(saved.dtype.itemsize, exported.dtype.itemsize)):
        ours, theirs = saved.get(piece), bytes_of(exported.get(piece)).tobytes()
        dtypes = [e for e in dtypes if bytes_of(ours.to(e).to(exported.dtype)).tobytes() == theirs]
        if not dtypes:
            return False
    return True
