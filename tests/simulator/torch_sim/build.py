"""Compiling the simulator, once for each version of its source and of torch."""

import hashlib
import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

import filelock
import torch

_SOURCE = Path(__file__).with_name("csrc")
_BUILD = Path(__file__).parents[3] / "build" / "simulator"
_TORCH = Path(torch.__file__).parent


def _compile(library):
    includes = [_TORCH / "include", _TORCH / "include/torch/csrc/api/include"]
    includes.append(sysconfig.get_paths()["include"])
    unfinished = library.with_suffix(".part")
    command = ["g++", "-std=c++20", "-O1", "-w", "-fPIC", "-shared", "-DUSE_DISTRIBUTED"]
    command += [*(f"-I{each}" for each in includes), _SOURCE / "module.cpp", "-o", unfinished]
    command += [f"-L{_TORCH}/lib", f"-Wl,-rpath,{_TORCH}/lib"]
    print("Compiling the simulated device, which takes about a minute.", file=sys.stderr)
    subprocess.run([*command, "-lc10", "-ltorch_cpu", "-ltorch_python"], check=True)
    unfinished.replace(library)


def _load():
    versions = f"{torch.__version__} {sys.implementation.cache_tag}".encode()
    sources = b"".join(each.read_bytes() for each in sorted(_SOURCE.iterdir()))
    library = _BUILD / f"{hashlib.sha256(versions + sources).hexdigest()[:16]}.so"
    _BUILD.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            _compile(library)
    spec = importlib.util.spec_from_file_location("native", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


native = _load()
