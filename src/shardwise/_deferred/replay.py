"""Computing one deferred tensor by replaying only the steps that it depends on.

On the CPU, each random operation starts from the state that the one before it left. So all earlier
ones have to run once, each on memory that is freed at once. On a device each has a seed of its own.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise import _private
from shardwise._deferred.graph import Draw, Step, Storage, View, steps_behind

CPU = torch.device("cpu")
_aten = torch.ops.aten
_EMPTY = {
    *(_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.empty_permuted),
    *(_aten.new_empty, _aten.new_empty_strided),
}

Memory = dict[Storage, torch.UntypedStorage]


def value_of(view: View, device: torch.device) -> Tensor:
    """Compute the tensor: on `device` if it needs new random numbers, and otherwise on the CPU."""
    steps = steps_behind([view.storage])
    if all(step.draw is None or step.draw.was_read for step in steps):
        device = CPU
    with _private.hidden():
        if device == CPU:
            for step in steps:
                if step.draw is not None and isinstance(step.draw.start, Step):
                    state_after(step.draw.start)
        return _tensor(view, _run(steps, device, keep=view.storage), device)


def read(view: View) -> Tensor:
    """Compute a tensor that the constructor reads, and fix its random numbers for later replays."""
    value = value_of(view, CPU)
    for step in steps_behind([view.storage]):
        if step.draw is not None:
            step.draw.was_read = True
    return value


def starts_empty(view: View) -> bool:
    """Whether some of its values may come from `torch.empty`. Replay makes those NaN."""
    return any(map(_is_empty, steps_behind([view.storage])))


def state_after(step: Step) -> Tensor:
    """The CPU generator's state after a random operation."""
    waiting: list[Step] = []
    earlier: Step | Tensor = step
    while isinstance(earlier, Step) and earlier.draw is not None and earlier.draw.end is None:
        waiting.append(earlier)
        earlier = earlier.draw.start
    with _private.hidden():
        for each in reversed(waiting):
            _run([*steps_behind(each.reads, each), each], CPU)
    assert step.draw is not None and step.draw.end is not None
    return step.draw.end


def _is_empty(step: Step) -> bool:
    return getattr(step.function, "overloadpacket", None) in _EMPTY


def _run(steps: list[Step], device: torch.device, keep: Storage | None = None) -> Memory:
    last_use = {storage: step for step in steps for storage in step.storages()}
    memory: Memory = {}
    for step in steps:
        done = {each for each in step.storages() if last_use[each] is step and each is not keep}
        is_pinned = step.draw is not None and step.draw.was_read
        if is_pinned and device != CPU:
            own = {each: _moved(memory[each], CPU) for each in step.storages() & memory.keys()}
            _run_step(step, own, CPU, done)
            memory.update({each: _moved(own.pop(each), device) for each in list(own)})
        else:
            _run_step(step, memory, device, done)
        for storage in done:
            memory.pop(storage, None)
    return memory


def _moved(memory: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    data = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)
    return data.to(device).untyped_storage()


def _tensor(view: View, memory: Memory, device: torch.device) -> Tensor:
    if view.storage not in memory:
        data = torch.empty(view.storage.nbytes, dtype=torch.uint8, device=device)
        memory[view.storage] = data.untyped_storage()
    return view.over(memory[view.storage])


def _run_step(step: Step, memory: Memory, device: torch.device, unused: set[Storage]) -> None:
    def real(value: Any) -> Any:
        if isinstance(value, View):
            return _tensor(value, memory, device)
        if isinstance(value, Tensor) and value.is_meta:  # Only its shape counts, as in `ones_like`.
            return value
        if isinstance(value, Tensor) and (value.dim() or not value.is_cpu):
            return value.to(device)
        return device if isinstance(value, torch.device) else value

    args, kwargs = _private.map_leaves(real, step.arguments)
    with _default_dtype(step.default_dtype), _generator_for(step.draw, device):
        results = _private.leaves_of(step.function(*args, **kwargs))
    for view, result in zip(step.results, results, strict=False):
        if view is None or view.storage in unused:
            continue
        if (result.shape, result.dtype) != (view.shape, view.dtype):
            raise RuntimeError(f"{step.function} has another shape or dtype than on meta tensors")
        if _is_empty(step):
            result.fill_(torch.nan if result.is_floating_point() else 0)
        own = result.untyped_storage()
        fits = (own.nbytes(), result.device.type) == (view.storage.nbytes, device.type)
        if fits and View.of(result, view.storage) == view:
            memory[view.storage] = own
        else:  # A kernel may lay its result out otherwise than its meta function said.
            _tensor(view, memory, device).copy_(result)


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def _generator_for(draw: Draw | None, device: torch.device) -> Iterator[None]:
    if draw is None:
        yield
    elif device == CPU:
        start = state_after(draw.start) if isinstance(draw.start, Step) else draw.start
        with torch.random.fork_rng([], device_type="cpu"):
            torch.set_rng_state(start)
            yield
            draw.end = torch.get_rng_state()
    else:
        with torch.random.fork_rng([device], device_type=device.type):
            torch.get_device_module(device.type).manual_seed(draw.seed)
            yield
