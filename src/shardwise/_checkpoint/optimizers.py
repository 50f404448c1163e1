"""An optimizer's state under the names of its parameters, as torch's checkpoints have it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._checkpoint import on_xla, optimizer_kinds, projectors, quantized_state
from shardwise._checkpoint.parts import plain_name
from shardwise._files import checks
from shardwise._files.checks import MismatchError
from shardwise._files.stored import Stored
from shardwise._hooks.optimizers import rebind
from shardwise._weights.unsharded import at_rest

Names = Mapping[int, str]
"""Of parameters, by id."""


def parameter_names(model: nn.Module, extra: Mapping[str, Any]) -> Names:
    modules = {f"extra.{key}": each for key, each in extra.items() if isinstance(each, nn.Module)}
    names: dict[int, str] = {}
    for prefix, module in {"": model, **modules}.items():
        for name, parameter in module.named_parameters(prefix):
            names.setdefault(id(at_rest(parameter)), plain_name(name))
    return names


def _named_groups(optimizer: Optimizer, names: Names) -> list[list[tuple[str, Tensor]]]:
    """A parameter outside the model goes by its position among those."""
    rebind(optimizer)
    outside = (f"#{number}" for number in range(2**62))
    return [
        [(names.get(id(each)) or next(outside), each) for each in group["params"]]
        for group in optimizer.param_groups
    ]


def state_of(optimizer: Optimizer, names: Names) -> dict[str, Any]:
    groups = _named_groups(optimizer, names)
    state = dict(optimizer.state_dict())
    name_of: dict[Any, str] = {}
    state["param_groups"] = [dict(group) for group in state["param_groups"]]
    for group, named in zip(state["param_groups"], groups, strict=True):
        own = [name for name, _ in named]
        name_of.update(zip(group["params"], own, strict=True))
        group["params"] = own
    state["state"] = {name_of.get(key, key): each for key, each in state["state"].items()}
    for name, each in state["state"].items():
        plain = projectors.for_saving(optimizer, each)
        state["state"][name] = quantized_state.for_saving(optimizer, name, plain)
    return state | {optimizer_kinds.CLASS: optimizer_kinds.class_of(optimizer)}


class Restorer:
    """Checks a saved state against an optimizer, and then puts it there."""

    def __init__(
        self, optimizer: Optimizer, names: Names, saved: Any, label: str, *, strict: bool
    ) -> None:
        self._optimizer, self._label = optimizer, label
        self._is_torchs = optimizer_kinds.is_torchs(optimizer)
        self._groups = _named_groups(optimizer, names)
        self.parameters = {name: each for group in self._groups for name, each in group}
        groups = saved.get("param_groups") if isinstance(saved, dict) else None
        if not isinstance(groups, list) or not all(_is_group(each) for each in groups):
            raise MismatchError(f"{label} is not the state dict of an optimizer.")
        saved_names = self._saved_names(groups)
        members = [{saved_names[str(key)] for key in group["params"]} for group in groups]
        own = [{name for name, _ in group} for group in self._groups]
        if strict and members != own:
            self._refuse(members, own)
        # Without `strict`, a group takes the settings of the saved one that had its parameters.
        self._settings = [
            groups[index] if members == own else _with_most(group, members, groups)
            for index, group in enumerate(own)
        ]
        self.rest = {key: each for key, each in saved.items() if key not in _KNOWN}
        self.state = {
            name: each
            for key, each in saved.get("state", {}).items()
            if (name := saved_names.get(str(key), key)) in self.parameters
            or str(key) not in saved_names
        }
        self._check_kind(saved.get(optimizer_kinds.CLASS), strict=strict)
        self._check_shapes()

    def _saved_names(self, groups: list[dict[str, Any]]) -> dict[str, str]:
        """`Optimizer.state_dict` itself only numbers the parameters."""
        keys = [key for group in groups for key in group["params"]]
        if all(isinstance(key, str) for key in keys):
            return {key: plain_name(key) for key in keys}
        if [len(each["params"]) for each in groups] != [len(each) for each in self._groups]:
            raise MismatchError(
                f"{self._label} has groups of {[len(each['params']) for each in groups]} "
                f"parameters, and the optimizer {[len(each) for each in self._groups]}. "
                "Build it as it was when saved."
            )
        named = (name for group in self._groups for name, _ in group)
        return dict(zip(map(str, keys), named, strict=True))

    def _refuse(self, saved: list[set[str]], own: list[set[str]]) -> None:
        problem = f"has {len(saved)} parameter groups, and the optimizer has {len(own)}"
        for index, (theirs, ours) in enumerate(zip(saved, own, strict=False)):
            if theirs != ours:
                verb, names = ("lacks", ours - theirs) if ours - theirs else ("has", theirs - ours)
                problem = f"{verb} {checks.some(sorted(names))} in group {index}, unlike this one"
                if any(name.startswith("#") for name in names):
                    problem += ". A number stands for a parameter that is not in the model"
                break
        raise MismatchError(
            f"{self._label} {problem}. Build the optimizer as it was when saved, or pass "
            "strict=False to restore what matches."
        )

    def _check_kind(self, saved_class: Any, *, strict: bool) -> None:
        own = optimizer_kinds.class_of(self._optimizer)
        if saved_class == own:
            return
        states = [v for k, v in self.state.items() if k in self.parameters and isinstance(v, dict)]
        sign = optimizer_kinds.difference(self._optimizer, self._settings, states)
        cure = "Use the same kind, or load only the model."
        if sign is None and saved_class is not None and strict:
            cure += " If the two compute the same, pass strict=False."
        elif sign is None:
            return
        raise MismatchError(
            f"{self._label} is from another kind of optimizer than {own}: "
            f"{sign if saved_class is None else f'from {saved_class!s:.80}'}. {cure}"
        )

    def _check_shapes(self) -> None:
        for name, parameter in self.parameters.items():
            state = self.state.get(name, {})
            if not isinstance(state, dict):
                raise MismatchError(f"{self._label} has no dict for the state of {name}.")
            projectors.check(self._optimizer, state, self._label)
            for key in sorted(_ELEMENTWISE & state.keys()) if self._is_torchs else ():
                value = state[key]
                if isinstance(value, Stored) and value.shape != parameter.shape:
                    raise MismatchError(
                        f"{self._label} has {key} of shape {list(value.shape)} for {name}, whose "
                        f"shape is {list(parameter.shape)}. Build both as they were when saved."
                    )

    def settings(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in (each or {}).items() if k != "params"} for each in self._settings]

    def apply(
        self,
        state: dict[Any, Any],
        settings: list[dict[str, Any]],
        rest: dict[str, Any],
        keeps_dtype: Callable[[str, Tensor], bool],
    ) -> None:
        optimizer = self._optimizer
        number = {name: index for index, name in enumerate(self.parameters)}
        groups = [
            {**group, **saved, "params": [number[name] for name, _ in named]}
            for group, saved, named in zip(
                optimizer.param_groups, settings, self._groups, strict=True
            )
        ]
        codes = {name: state[name].pop(quantized_state.CODES, {}) for name in state.keys() & number}
        objects = {name: state[name].pop(projectors.KEY, {}) for name in state.keys() & number}
        numbered = {number.get(name, name): each for name, each in state.items()}
        optimizer.load_state_dict({**rest, "state": numbered, "param_groups": groups})
        # Torch casts all state to the parameter's dtype, even a master copy or a counter.
        for name, parameter in self.parameters.items():
            loaded = optimizer.state.get(parameter, {})
            for key, value in state.get(name, {}).items() if isinstance(loaded, dict) else ():
                cast = loaded.get(key)
                if isinstance(value, str) and key in loaded:
                    loaded[key] = value
                elif isinstance(value, Tensor) and isinstance(cast, Tensor):
                    is_wrong = cast.dtype != value.dtype and keeps_dtype(name, value)
                    loaded[key] = value.to(cast.device) if is_wrong else cast
            quantized_state.restore(optimizer, parameter, codes.get(name, {}))
            projectors.restore(optimizer, parameter, objects.get(name, {}))
        for restorer in on_xla.restorers:
            restorer(optimizer)


_KNOWN = ("state", "param_groups", optimizer_kinds.CLASS)
_ELEMENTWISE = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum"}


def _is_group(group: Any) -> bool:
    keys = group.get("params") if isinstance(group, dict) else None
    return isinstance(keys, list) and all(isinstance(key, (str, int)) for key in keys)


def _with_most(own: set[str], members: Iterable[set[str]], groups: list[Any]) -> Any:
    counts = [len(own & each) for each in members]
    return groups[counts.index(max(counts))] if any(counts) else None
