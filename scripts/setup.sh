#!/bin/sh
# Makes .venv, with a torch that can use the machine's GPUs if it has any.
set -eu

has_gpu() { nvidia-smi -L >/dev/null 2>&1; }
sees_gpu() { "$1" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; }

# Another python3 would pair its standard library with the interpreter that .venv already has.
[ -x .venv/bin/python ] || python3 -m venv .venv
if sees_gpu python3; then
    # That torch suits the driver, which a new one might not.
    python3 -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])' \
        > "$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
else
    .venv/bin/python -m pip install --quiet --no-compile torch==2.13.0
    if has_gpu && ! sees_gpu .venv/bin/python; then
        .venv/bin/python -m pip install --quiet --upgrade torch
    fi
fi
.venv/bin/python -m pip install --quiet --no-compile --editable '.[dev]'

if has_gpu && ! sees_gpu .venv/bin/python; then
    echo "This machine has a GPU that torch cannot use. Install a torch that suits its driver" \
        "into python3, then delete .venv and try again." >&2
    exit 1
fi
