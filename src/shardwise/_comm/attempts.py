"""Telling this attempt of a job from earlier ones.

When torchrun restarts a job, its store still has the addresses of the dead ranks, which the new
ones would connect to. Its count of restarts cannot set them apart: each host has its own.
"""

import collections
import hashlib
import os
import secrets
import time

import torch.distributed as dist

_PAUSE = 0.01
_names_given: collections.Counter[str] = collections.Counter()


def may_restart() -> bool:
    keeps_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return keeps_store and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def fresh_name(purpose: str, store: dist.Store, members: list[int], timeout: float) -> str:
    """Return a key prefix in `store` that `members`, who all call this, have never used."""
    digest = hashlib.sha256(repr((purpose, members)).encode()).hexdigest()[:16]
    _names_given[digest] += 1
    name = f"shardwise-{digest}-{_names_given[digest]}"
    if may_restart():
        rank = members.index(dist.get_rank())
        name += token(dist.PrefixStore(name, store), rank, len(members), timeout)
    return name


def token(store: dist.Store, rank: int, ranks: int, timeout: float) -> str:
    """Return a random string that these ranks share, and that no earlier attempt had.

    Each rank draws a new ticket number, so only the rank 0 of this attempt can answer it.
    """
    if rank:
        answer = store.get(f"answer-{store.add('tickets', 1)}").decode()
        store.add(f"heard-{answer}", 1)
        return answer
    answer, answered, deadline = secrets.token_hex(8), 0, time.monotonic() + timeout
    while (heard := store.add(f"heard-{answer}", 0)) < ranks - 1:
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"Only {heard + 1} of {ranks} ranks arrived within {timeout:g} s. "
                "See the logs of the others."
            )
        before, answered = answered, store.add("tickets", 0)
        for ticket in range(before + 1, answered + 1):
            store.set(f"answer-{ticket}", answer)
        time.sleep(_PAUSE)
    return answer
