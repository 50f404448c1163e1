"""Load, train and export a tiny form of each of diffusers' transformers and UNets.

torchrun --nproc-per-node 2 -m scripts.sweep_diffusers [CLASS ...]
"""

import collections
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import diffusers
import torch.distributed as dist

import shardwise as sw
from tests.checkpoint.tiny_diffusers import load_train_and_export, tiny
from tests.harness.runs import first_ranks


def classes():
    packages = ("diffusers.models.transformers.", "diffusers.models.unets.")
    for name in sorted(dir(diffusers.models)):
        kind = getattr(diffusers.models, name)
        is_model = isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)
        if is_model and kind.__module__.startswith(packages):
            yield name


def check(name, folder):
    try:
        original = tiny(getattr(diffusers.models, name))
    except Exception as error:
        return "no tiny config", error
    try:
        trains = load_train_and_export(original, folder)
    except Exception as error:
        return "FAILED", f"{type(error).__name__}: {error}"
    return "loaded, trained and exported" if trains else "loaded and exported", ""


def main():
    warnings.simplefilter("ignore")
    diffusers.logging.set_verbosity(diffusers.logging.CRITICAL)
    sw.mesh()
    counts, is_first = collections.Counter(), dist.get_rank() == 0
    for name in sys.argv[1:] or classes():
        folder = first_ranks(Path(tempfile.mkdtemp()) if is_first else None)
        outcome, detail = check(name, folder)
        dist.barrier()
        counts[outcome] += 1
        if is_first:
            shutil.rmtree(folder)
            print(f"{name}: {outcome} {str(detail)[:400]}", flush=True)
    if is_first:
        print(f"diffusers {diffusers.__version__}: {dict(counts)}")
    sys.exit("FAILED" in counts)


if __name__ == "__main__":
    main()
