"""Planning how saved state gets into a run, so that all is checked before anything changes."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from shardwise import _private
from shardwise._checkpoint import (
    bnb_saved,
    optimizer_kinds,
    optimizers,
    parts,
    quantized_state,
    randomness,
)
from shardwise._checkpoint.group import unwrapped
from shardwise._checkpoint.snapshot import is_stateful
from shardwise._comm.mesh import from_local, is_partial
from shardwise._files import boxes, checks, trees
from shardwise._files.checks import MismatchError
from shardwise._files.pickles import Record
from shardwise._files.stored import Read, Stored
from shardwise._files.trees import StateOf
from shardwise._optim import bnb_state, bnb_steps
from shardwise._quantized.saving import from_saved
from shardwise._transforms.precision import master_weights

_PHASE = "load()"
_COMPARED = 1 << 16


class Plan:
    """`early` reads change nothing. Then come the `late` reads, and the `steps`."""

    def __init__(self, model: nn.Module, names: optimizers.Names, label: str, *, strict: bool):
        self.early: list[Read] = []
        self.late: list[Read] = []
        self.steps: list[Callable[[], object]] = []
        self.shufflers: dict[str, Any] = {}
        """By the name of a loader, the state of its own generator."""
        self.resumes = False
        """Whether an optimizer or `extra` is restored too."""
        self.names, self._label, self._strict = names, label, strict
        self._saved_dtypes: dict[int, torch.dtype] = {}
        meshes = (each.device_mesh for each in model.parameters() if isinstance(each, DTensor))
        self._mesh = max(meshes, key=lambda mesh: mesh.size(), default=None)

    # Tensors

    def _overwrite(self, stored: Stored, tensor: Tensor) -> Tensor:
        local, box, _ = parts.part_of(tensor)
        self.early.append(Read(stored, box, None))
        self.late.append(Read(stored, box, local))
        self._saved_dtypes[id(tensor)] = stored.dtype
        return tensor

    def _new(self, stored: Stored, like: Any) -> Tensor:
        """In the saved dtype, and laid out as `like` where that makes sense."""
        mesh = like.device_mesh if isinstance(like, DTensor) else None
        with _private.hidden():
            # A wrapper's parameter is plain until the first call, which shards its state too.
            is_plain = mesh is None and isinstance(like, nn.Parameter)
            if (
                mesh is not None
                and like.shape == stored.shape
                and (stored.shape or stored.shard_dims)
            ):
                local = _private.local(like)
                empty = torch.empty(local.shape, dtype=stored.dtype, device=local.device)
                tensor: Tensor = _private.like(like, empty)
            elif stored.shard_dims is not None and not is_plain and (mesh := mesh or self._mesh):
                tensor = _sharded_as_saved(stored, mesh)
            else:
                beside = isinstance(like, Tensor) and stored.shape and like.shape == stored.shape
                device = like.device if beside else "cpu"
                tensor = torch.empty(stored.shape, dtype=stored.dtype, device=device)
        local, box, _ = parts.part_of(tensor)
        self.early.append(Read(stored, box, local))
        return tensor

    def _fresh(self, saved: Any, like: Any, what: str, *, reuse: Any = None) -> Any:
        """A copy of the saved value. `like` is one tensor, or has the same structure.

        Tensors of `reuse` are overwritten where they fit, which takes no more memory.
        """
        if isinstance(saved, StateOf):
            return self._fresh(saved.state, like, what)
        if isinstance(saved, Record):
            raise MismatchError(f"{self._label} has a pickled object in {what}, which is not read.")
        if isinstance(saved, Stored):
            if _fits(reuse, saved) and id(reuse) not in self._saved_dtypes:
                return self._overwrite(saved, reuse)
            return self._new(saved, like)
        return trees.mapped(
            saved,
            lambda key, item: self._fresh(
                item,
                like if isinstance(like, Tensor) else _at(like, key),
                what,
                reuse=_at(reuse, key),
            ),
        )

    # Modules and optimizers

    def module(self, module: nn.Module, saved: Any, what: str, *, partial: bool = False) -> None:
        """A `partial` state, such as an adapter's, is not meant to have all names."""
        if not isinstance(saved, dict):
            raise MismatchError(f"{self._label} has no state dict for {what}.")
        state = parts.state_of(module)
        saved = matched_names(saved, [parts.plain_name(name) for name in state])
        saved = from_saved(module, saved, self._label)
        values, sources = collections.OrderedDict[str, Any](), dict[int, Stored]()
        for name, target in state.items():
            if (key := parts.plain_name(name)) not in saved:
                continue
            stored = saved.pop(key)
            if not isinstance(target, Tensor) or name.endswith(_private.EXTRA_STATE):
                values[name] = self._fresh(stored, target, key)
                continue
            self._check_tensor(stored, target, key, what)
            values[name] = target
            if self._strict and _differ(sources.get(id(target), stored), stored):
                raise MismatchError(
                    f"{key} is tied to another weight in {what}, and {self._label} has different "
                    "values for the two. Untie them, or pass strict=False to take this one's."
                )
            sources[id(target)] = stored
        missing = [k for k, v in state.items() if k not in values and id(v) not in sources]
        self._check_names([] if partial else missing, list(saved), what, any_found=bool(values))
        for target in {id(each): each for each in values.values() if id(each) in sources}.values():
            master_weights.before_loading(target, sources[id(target)].dtype, resumes=self.resumes)
            self._overwrite(sources[id(target)], target)
        # The weights are in place by then. This is for the module's hooks and extra state.
        vars(values).update(vars(module.state_dict(keep_vars=True)))
        self.steps.append(lambda: module.load_state_dict(values, strict=False))

    def _check_tensor(self, stored: Any, target: Tensor, name: str, what: str) -> None:
        parts.check_values(target, name, _PHASE)
        if not isinstance(stored, Stored):
            raise MismatchError(f"{self._label} has no tensor for {name}, but something else.")
        if stored.shape != target.shape:
            raise MismatchError(
                f"{stored.label} has {name} with shape {list(stored.shape)}, and {what} has "
                f"{list(target.shape)}. Build {what} as it was when saved."
            )
        if _kind(stored.dtype) != _kind(target.dtype) and isinstance(target, nn.Parameter):
            raise MismatchError(
                f"{stored.label} has {name} as {stored.dtype}, and {what} as {target.dtype}. "
                "If the file is quantized, dequantize it first."
            )

    def _check_names(
        self, missing: list[str], unexpected: list[str], what: str, *, any_found: bool
    ) -> None:
        problems = [f"lacks {checks.some(missing)}, which {what} has"] if missing else []
        if unexpected:
            problems.append(f"has {checks.some(unexpected)}, which {what} lacks")
        if problems and (self._strict or not any_found):
            cure = "Pass strict=False to load the rest" if any_found else "No name matches"
            raise MismatchError(f"{self._label} {', and '.join(problems)}. {cure}.")

    def optimizer(self, optimizer: Optimizer, saved: Any, what: str) -> None:
        label = f"The {what} in {self._label}"
        found = optimizers.Restorer(optimizer, self.names, saved, label, strict=self._strict)
        state, converted = {}, {}
        if bnb_steps.is_elementwise(optimizer_kinds.inner(optimizer)):
            own = {name: found.state.pop(name) for name in found.parameters if name in found.state}
            for name, each in bnb_saved.states_of(own, label).items():
                with _private.hidden():
                    converted[name] = bnb_state.converted(
                        each, found.parameters[name], name, lambda *r: self.early.append(Read(*r))
                    )
        for name, each in found.state.items():
            parameter = found.parameters.get(name)
            reuse = optimizer.state.get(parameter) if parameter is not None else None
            state[name] = self._fresh(each, parameter, what, reuse=reuse)
        settings = self._fresh(found.settings(), optimizer.param_groups, what)
        rest = self._fresh(found.rest, None, what)

        def keeps_dtype(name: str, value: Tensor) -> bool:
            parameter = found.parameters[name]
            return value.dtype != self._saved_dtypes.get(id(parameter), parameter.dtype)

        def apply() -> None:
            found.apply(state, settings, rest, keeps_dtype)
            for name, finish in converted.items():
                optimizer.state[found.parameters[name]] = finish()

        self.steps.append(apply)

    # Anything

    def value(self, target: Any, saved: Any, what: str) -> Any:
        """What has `target`'s place afterwards: itself, if it can be restored in place."""
        state = saved.state if isinstance(saved, StateOf) else saved
        if isinstance(target, nn.Module):
            self.module(unwrapped(target, _PHASE), state, what)
        elif isinstance(target, Optimizer):
            self.optimizer(target, state, what)
        elif is_stateful(target):
            # Only to see the layouts: asking a loader for its state would start its workers.
            like = target.state_dict() if has_shards(state) else None
            state, shuffler = self._fresh(state, like, what), self.shufflers.get(what)
            self.steps.append(functools.partial(_load_into, target, state, shuffler))
        elif (generator := randomness.adapted(target)) is not None:
            self.steps.append(functools.partial(generator.set, self._fresh(state, None, what)))
        elif isinstance(target, Tensor) and isinstance(state, Stored) and _in_place(target, state):
            self._check_tensor(state, target, what, "the run")
            self._overwrite(state, target)
            self.steps.append(lambda: torch.autograd.graph.increment_version(target))
        elif _are_alike(target, state):
            new = trees.mapped(state, lambda k, v: self.value(_at(target, k), v, f"{what}.{k}"))
            for key in target if isinstance(target, dict) else range(len(target)):
                if _has_objects(target[key]) and _at(state, key) is None:
                    self._check_names([f"{what}.{key}"], [], "the run", any_found=True)
                    new = (
                        {**new, key: target[key]} if isinstance(new, dict) else [*new, target[key]]
                    )
            if isinstance(target, tuple):
                return tuple(new)
            self.steps.append(functools.partial(_refill, target, new))
        elif _has_objects(target):
            raise MismatchError(
                f"{self._label} has a {type(state).__name__} for {what}, which is a "
                f"{type(target).__name__} with objects to restore. Pass it as it was when saved."
            )
        else:
            return self._fresh(state, target, what)
        return target


def matched_names(saved: dict[Any, Any], wanted: list[str]) -> dict[str, Any]:
    """Without what `torch.compile` and `DistributedDataParallel` put into names."""
    found = {parts.plain_name(str(name)): each for name, each in saved.items()}
    if all(name.startswith("module.") for name in found) and not found.keys() & set(wanted):
        return {name.removeprefix("module."): each for name, each in found.items()}
    return found


def has_shards(saved: Any) -> bool:
    found: list[bool] = []
    inner = saved.state if isinstance(saved, StateOf) else saved
    trees.mapped(inner, lambda _, item: found.append(has_shards(item)))
    return any(found) or (isinstance(inner, Stored) and inner.shard_dims is not None)


def _at(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key)
    is_there = isinstance(container, (list, tuple)) and key in range(len(container))
    return container[key] if is_there else None


def _are_alike(target: Any, state: Any) -> bool:
    if type(target) in (list, tuple) and type(state) in (list, tuple):
        return type(target) is type(state) or _has_objects(target)
    is_dict = isinstance(target, dict) and isinstance(state, dict)
    return is_dict and (type(target) is type(state) or _has_objects(target))


def _has_objects(value: Any, depth: int = 0) -> bool:
    if depth > checks.MAX_DEPTH or not isinstance(value, (dict, list, tuple)):
        return is_stateful(value)
    items = value.values() if isinstance(value, dict) else value
    return any(_has_objects(each, depth + 1) for each in items)


def _differ(first: Stored, second: Stored) -> bool:
    """Judged by their first rows."""
    if first is second or not first.nbytes:
        return False
    box = next(iter(boxes.pieces(first.box, first.dtype.itemsize)))
    ours, theirs = (each.get(box).flatten()[:_COMPARED].double() for each in (first, second))
    return not torch.allclose(ours, theirs, 0, 0, equal_nan=True)


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex


def _fits(tensor: Any, stored: Stored) -> bool:
    if not isinstance(tensor, Tensor) or (isinstance(tensor, DTensor) and is_partial(tensor)):
        return False
    if quantized_state.is_quantized(tensor):
        return False
    return bool(stored.shape) and (tensor.shape, tensor.dtype) == (stored.shape, stored.dtype)


def _in_place(tensor: Tensor, stored: Stored) -> bool:
    """Any other tensor is a placeholder, which the saved one replaces."""
    same = (tensor.shape, tensor.dtype) == (stored.shape, stored.dtype)
    return same or tensor.requires_grad or isinstance(tensor, DTensor)


def _sharded_as_saved(stored: Stored, mesh: DeviceMesh) -> DTensor:
    dims = (
        stored.shard_dims
        if stored.shard_dims and len(stored.shard_dims) == mesh.ndim
        else [None] * mesh.ndim
    )
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    box = _private.box_in(stored.shape, mesh, tuple(placements))
    local = torch.empty([length for _, length in box], dtype=stored.dtype, device=mesh.device_type)
    return from_local(local, mesh, placements, stored.shape)


def _refill(container: Any, new: Any) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(new)
    else:
        container.update(new)


def _load_into(target: Any, state: Any, shuffler: Any) -> None:
    target.load_state_dict(state)

    @contextlib.contextmanager
    def as_unbroken() -> Iterator[None]:
        """The iterator that goes on with the epoch draws a seed, and the unbroken run drew none."""
        with randomness.undisturbed():
            yield
        if shuffler is not None and (generator := randomness.of_loader(target)) is not None:
            generator.set(shuffler)

    if isinstance(target, DataLoader):
        _private.around_next_iterator(target, as_unbroken)
