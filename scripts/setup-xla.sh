#!/bin/sh
# Makes .venv-xla. Torch_xla pins an older torch, so it has an environment of its own.
set -eu

rm -rf .venv-xla
if command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$PWD/.venv-xla" --channel conda-forge \
        python=3.11 pip 'pytorch=2.9.1=cpu_generic*'
else
    echo "Without micromamba this takes 7 GB, since PyPI's torch brings CUDA along." >&2
    python3 -m venv .venv-xla
    .venv-xla/bin/python -m pip install --quiet torch==2.9.1
fi
.venv-xla/bin/python -m pip install --quiet --no-compile torch-xla==2.9.0 'transformers>=5,<6' \
    hypothesis psutil pytest pytest-timeout
