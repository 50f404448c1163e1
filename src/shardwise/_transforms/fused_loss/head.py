"""One call of a model's head, which has been put off."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._modules import module_state
from shardwise._transforms.fused_loss import chunks, steps
from shardwise._transforms.fused_loss.steps import Modes, Recipe
from shardwise._transforms.parts import Part
from shardwise._weights.unit import Hold

_PROBED = "_shardwise_probed"
_SIMPLE = (bool, int, float, str)


class HeadCall:
    """Owns the head's input. The module itself is always called, so adapters and hooks apply."""

    def __init__(self, head: nn.Module, call: Callable[..., Any], hidden: Tensor) -> None:
        self._head, self._call, self._hidden = head, call, hidden
        self._modes = Modes.now(hidden.device)
        self._training = [(each, each.training) for each in head.modules()]
        self._fingerprint: list[Any] = []

    def probe(self) -> Recipe | None:
        """Call the head on one token. `None` unless it gives one plain row of logits."""
        hidden = self._hidden
        token = torch.zeros(1, hidden.shape[-1], dtype=hidden.dtype, device=hidden.device)
        output = self._run(self._shaped(token.requires_grad_(hidden.requires_grad)))
        if not _private.is_plain(output) or output.shape[:-1] != (1,) * (hidden.dim() - 1):
            return None
        if self._mixes_tokens(token):
            return None
        self._fingerprint = self._state()
        sample = output.detach().flatten(0, -2).requires_grad_(output.requires_grad)
        tokens = torch.arange(hidden.shape[:-1].numel(), device=hidden.device)
        return Recipe(tokens.view(hidden.shape[:-1]), sample)

    def _mixes_tokens(self, token: Tensor) -> bool:
        """Whether one token's NaN reaches another's logits. This waits for the device, once."""
        head = self._head
        hooks = (*_private.pre_hooks_of(head), *_private.post_hooks_of(head))
        is_known = (type(head) is nn.Linear and not hooks) or vars(head).get(_PROBED) == hooks
        if is_known or _private.is_fake(token):
            return False
        with torch.no_grad():
            output = self._run(self._shaped(torch.cat([token, token + torch.nan, token])))
            if not _private.is_plain(output) or output.flatten(0, -2)[::2].isnan().any():
                return True
        vars(head)[_PROBED] = hooks
        return False

    def whole(self) -> Tensor:
        """All the logits, as the call would have returned them."""
        self._refuse_changes()
        with _swapped([(vars(each), "training", was) for each, was in self._training]):
            hidden = self._hidden
            return self._run(hidden.entire() if isinstance(hidden, Part) else hidden)

    def loss(
        self, recipe: Recipe, target: Tensor, ignore_index: int, reduction: str, smoothing: float
    ) -> Tensor:
        """The cross-entropy of the recipe's logits. Tokens that it leaves out get no label."""
        self._refuse_changes()
        shape = self._hidden.shape[:-1]
        labels = torch.full((shape.numel(),), ignore_index, device=recipe.tokens.device)
        labels = labels.scatter(0, recipe.tokens.reshape(-1), target).view(shape)
        with self._held():
            tables = [_private.parameters_of(each) for each in self._head.modules()]
            # Only a lookup by name gives the unsharded weight.
            places = [
                (table, name, table[name])
                for table in tables
                for name, each in table.items()
                if each is not None and each.requires_grad
            ]

            def logits_of(rows: Tensor, leaves: Mapping[int, Tensor]) -> Tensor:
                with _swapped([(t, k, leaves[id(w)]) for t, k, w in places if id(w) in leaves]):
                    logits = self._run(self._shaped(rows)).flatten(0, -2)
                for step in recipe.row_steps:
                    logits = steps.on_rows(step, logits, leaves)
                return logits

            weights = {id(each): each for _, _, each in places}
            weights.update({id(w): w for step in recipe.row_steps for w in step.weights()})
            criterion = chunks.Criterion(logits_of, [*weights.values()], ignore_index, smoothing)
            return chunks.cross_entropy(self._hidden, labels, criterion, reduction)

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows.view(*[1] * (self._hidden.dim() - 2), *rows.shape)

    def _run(self, hidden: Tensor) -> Any:
        state = module_state.find(self._head)
        current = state.runtime.passes.current if state else None
        before = set(current.calls) if current else set()
        with self._modes.again():
            output = _private.waited(self._call(hidden))
        if current:  # The next chunk is no new lap of a loop, which would restart the schedule.
            current.calls.intersection_update(before)
        return output

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        """One all-gather serves all chunks."""
        units = module_state.units_under(self._head)
        for unit in units:
            unit.holds[Hold.CALL] += 1
        try:
            yield
        finally:
            for unit in units:
                unit.holds[Hold.CALL] -= 1

    def _state(self) -> list[Any]:
        """What the logits depend on: tensors, and settings such as whether an adapter is on."""
        with _private.no_torch_function():
            tensors = (self._hidden, *self._head.parameters(), *self._head.buffers())
            versions = [(id(each), _private.version(each)) for each in tensors]
        return [versions, *map(_settings, self._head.modules())]

    def _refuse_changes(self) -> None:
        if self._state() != self._fingerprint:
            raise RuntimeError(
                "With fused_loss=True the logits are computed when they are first read, and the "
                "head's weights, settings or input have changed since the forward. Read them "
                "before optimizer.step(), as in logits = output.logits.cpu()."
            )


def _settings(module: nn.Module) -> dict[str, Any]:
    def is_simple(value: Any) -> bool:
        items = value.values() if type(value) is dict else value if type(value) is list else [value]
        return bool(items) and all(type(each) in _SIMPLE for each in items)

    own = vars(module).items()
    named = ((k, v) for k, v in own if k != "training" and not k.startswith("_shardwise"))
    return {name: copy.copy(value) for name, value in named if is_simple(value)}


@contextlib.contextmanager
def _swapped(entries: list[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    before = [dict.get(table, name) for table, name, _ in entries]
    for table, name, value in entries:
        dict.__setitem__(table, name, value)
    try:
        yield
    finally:
        for (table, name, _), value in zip(entries, before, strict=True):
            dict.__setitem__(table, name, value)
