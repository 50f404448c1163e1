"""Finding a model's head, and putting off its call while the model computes a loss."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardwise import _private
from shardwise._modules import module_state
from shardwise._transforms.fused_loss.head import HeadCall
from shardwise._transforms.fused_loss.logits import Family, LazyLogits, Outcome

_CURE = "Pass fused_loss=False, or call shardwise.linear_cross_entropy in the model's forward."


def check(model: nn.Module) -> None:
    if not language_models(model):
        raise ValueError(
            "fused_loss=True needs a model whose get_output_embeddings() returns its head, and "
            f"whose forward takes `labels`. This {type(model).__name__} is none, and contains "
            f"none. {_CURE}"
        )


def attach(model: nn.Module) -> None:
    for each in language_models(model):
        module_state.of(each).calls.around_forward = run


def language_models(module: nn.Module) -> list[nn.Module]:
    """The outermost ones. A wrapper such as PEFT's only passes `get_output_embeddings` on."""
    has_labels = "labels" in _arguments(type(module))
    if (
        has_labels
        and hasattr(type(module), "get_output_embeddings")
        and _head_of(module) is not None
    ):
        return [module]
    return [each for child in module.children() for each in language_models(child)]


@functools.cache
def _arguments(kind: Any) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)[1:]


def _head_of(model: Any) -> nn.Module | None:
    head = model.get_output_embeddings()
    return head if isinstance(head, nn.Module) else None


def run(model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The model's forward. Without labels there is no loss, and nothing is put off."""
    given = dict(zip(_arguments(type(model)), args, strict=False), **kwargs)
    if given.get("labels") is None:
        return forward(*args, **kwargs)
    head, outcome = _head_of(model), Outcome()  # Looked up now: PEFT may have wrapped it since.
    if head is None:
        raise RuntimeError(f"fused_loss: this {type(model).__name__} has lost its head. {_CURE}")
    own, calls = vars(head).get(_private.CALL), []
    call = getattr(head, _private.CALL)

    def put_off(*args: Any, **kwargs: Any) -> Any:
        calls.append(None)
        hidden = args[0] if len(args) == 1 and not kwargs else None
        if isinstance(hidden, Tensor) and hidden.is_floating_point() and hidden.dim() > 1:
            later = HeadCall(head, call, hidden)
            if (recipe := later.probe()) is not None:
                return LazyLogits.of(Family(later, outcome), recipe)
        return call(*args, **kwargs)

    vars(head)[_private.CALL] = put_off
    try:
        output = forward(*args, **kwargs)
    finally:
        outcome.is_running = False
        del vars(head)[_private.CALL]
        if own is not None:
            vars(head)[_private.CALL] = own
    # A forward that makes no logits has a chunked loss of its own, as TRL's does.
    if calls or isinstance(output, tuple) or getattr(output, "logits", None) is not None:
        _report(type(model).__name__, outcome)
    return output


def _report(name: str, outcome: Outcome) -> None:
    needs = f"needs all its logits at once, for `{outcome.whole_for}`"
    if not outcome.is_fused:
        cause = needs if outcome.whole_for else "takes no cross-entropy of what its head returns"
        raise RuntimeError(f"fused_loss cannot fuse the loss of {name}, which {cause}. {_CURE}")
    if outcome.whole_for:
        warnings.warn(f"fused_loss saves little memory, since {name} also {needs}.", stacklevel=1)
