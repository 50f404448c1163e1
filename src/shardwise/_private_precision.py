"""Private torch APIs for torch function modes."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that importing it takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def top_function_mode() -> Any:
    """The innermost `TorchFunctionMode`, or `None`."""
    return torch.overrides._get_current_function_mode()


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def without_top_function_mode() -> contextlib.AbstractContextManager[Any]:
    return torch.overrides._pop_mode_temporarily()
