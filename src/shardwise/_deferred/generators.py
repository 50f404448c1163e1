"""Following random number generators through operations that have not run yet.

The state after such an operation is not known. So the generator gets a *placeholder*: a valid state
that is a hash of the state before and of the operation. If the next operation finds a placeholder,
it continues from that operation. Any other state means that the constructor has seeded the
generator. `manual_seed`, `fork_rng` and `set_rng_state` therefore need no patches.
"""

import hashlib

import torch
from torch import Tensor

from shardwise import _private
from shardwise._deferred import replay
from shardwise._deferred.graph import Draw, Step

_placeholders: dict[bytes, Step] = {}
"""Maps the hash of each placeholder to the operation that produced it."""
_own_generators: list[torch.Generator] = []
"""The generators, other than the default one, that hold a placeholder."""


def _key(state: Tensor, text: str = "") -> bytes:
    return hashlib.blake2b(bytes(state.tolist()) + text.encode(), digest_size=16).digest()


def note_draw(step: Step, generator: torch.Generator | None, signature: str) -> None:
    """Record a random operation. `signature` has all that decides how many numbers it draws."""
    if generator is None:
        generator = torch.default_generator
    elif _key(generator.get_state()) not in _placeholders:
        _own_generators.append(generator)
    state = generator.get_state()
    key, after = _key(state), _key(state, signature)
    seed = int.from_bytes(key[:7], "little")
    if generator.device.type == "cpu":
        generator.set_state(_private.cpu_generator_state(after, state))
    else:
        generator.manual_seed(int.from_bytes(after[:7], "little"))
        state = torch.Generator().manual_seed(seed).get_state()
    step.draw = Draw(seed, _placeholders.get(key, state))
    _placeholders[_key(generator.get_state())] = step


def catch_up(generator: torch.Generator | None) -> None:
    """Replace a CPU generator's placeholder by the state that it stands for."""
    generator = torch.default_generator if generator is None else generator
    with _private.hidden():
        step = _placeholders.get(_key(generator.get_state()))
        if step is not None and generator.device.type == "cpu":
            generator.set_state(replay.state_after(step))


def catch_up_all() -> None:
    for generator in (None, *_own_generators):
        catch_up(generator)


def forget_all() -> None:
    """Forget all placeholders. Generators then continue from them as from any other state."""
    _placeholders.clear()
    _own_generators.clear()


def forget_unused() -> None:
    """Drop the placeholders that no generator holds, and with them the record of old models."""
    with _private.hidden():
        held = {_key(each.get_state()) for each in (torch.default_generator, *_own_generators)}
        for key in _placeholders.keys() - held:
            del _placeholders[key]
        _own_generators[:] = [e for e in _own_generators if _key(e.get_state()) in _placeholders]
