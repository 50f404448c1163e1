"""A torch whose private names no longer fit gets one clear error, at import."""

import ast
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed import distributed_c10d

from shardwise import _private, _torch_check
from tests.harness.commands import ROOT, run

# Optional names, ours, Python's, and those of objects that exist only once a job runs.
NOT_CHECKED = """
    _C _dynamo _inductor _run _replace _is_param _torchdynamo_disable _timeout _set_default_timeout
    _flat_weights _unsharded_param _new_buffer _dynamo_marked_constant _coordinate_on_dim
    _register_atexit _PipelineStageBase
"""


def test_a_name_that_is_missing_at_import():
    code = """
import torch
del torch._chunk_cat
try:
    import shardwise.fsdp
except ImportError as error:
    print(error)
"""
    output = run([sys.executable, "-c", code], ROOT)
    assert f"cannot use torch {torch.__version__}" in output
    assert "_chunk_cat" in output and "pip install" in output


def test_a_name_that_only_a_function_needs(monkeypatch):
    monkeypatch.delattr(distributed_c10d, "_coalescing_manager")
    with pytest.raises(ImportError, match=r"cannot use torch .*_coalescing_manager"):
        _torch_check.check()


def test_a_signature_that_has_changed(monkeypatch):
    monkeypatch.setattr(distributed_c10d, "_new_process_group_helper", lambda *given: None)
    with pytest.raises(ImportError, match=r"cannot use torch .*backend_options"):
        _torch_check.check()


def test_the_check_knows_each_private_name_in_a_function():
    tree = ast.parse(Path(_private.__file__).read_text())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    used = {
        node.attr
        for function in functions
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_"
    }
    listed = [*_torch_check.USED_IN_FUNCTIONS.values(), _torch_check._ON_A_MODULE, NOT_CHECKED]
    assert used <= set(" ".join(listed).replace(".", " ").split())
