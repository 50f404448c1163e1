"""Finding out, through the rendezvous store, which ranks were missing when a wait failed.

Each rank has a key that says what it is waiting for. A failure usually reaches all ranks at about
the same time, so only the first to give up reads those keys, and the others read its result. That
keeps the store's work linear in the number of ranks.
"""

import json
import time
from typing import NamedTuple

import torch.distributed as dist

_SECONDS_PER_RANK = 0.002
"""A generous time for reading one rank's key."""


class Attendance(NamedTuple):
    """The result of a roll call, in words. Its size does not grow with the number of ranks."""

    missing: str
    """For example "ranks 1, 3". Empty if every rank was waiting."""
    summary: str
    """For example "rank 0 waited for the all-gather of unit head"."""


class RollCall:
    """One rank's part in the roll calls among `members`, who all share `store`."""

    def __init__(self, store: dist.Store, members: list[int], rank: int, series: str = "") -> None:
        """Roll calls of a named `series` only report, and do not affect those after a failure."""
        self._store = store
        self._series = series
        self._members = members
        self._rank = rank

    def post(self, what: str) -> None:
        """Publish what this rank is waiting for. An empty string makes it count as missing."""
        self._store.set(str(self._rank), what)

    def call(self, what: str, seconds: float) -> Attendance:
        """Give the other ranks `seconds` to post their waits, and return who did."""
        self.post(what)
        # Roll calls are numbered. This rank joins the first that has not begun to read the keys,
        # so the result includes what it has just posted.
        first = number = int(self._read(f"{self._series}begun") or 0)
        pause, attendance = seconds / 20, None
        while attendance is None:
            if self._store.add(f"{self._series}callers-{number}", 1) == 1:
                attendance = self._lead(number, seconds)
                break
            deadline = time.monotonic() + 2 * seconds + _SECONDS_PER_RANK * len(self._members)
            while (attendance := self._result(first)) is None and time.monotonic() < deadline:
                time.sleep(pause)
            number += 1  # Without a result, the leader has died, and the next roll call is due.
        # This process may host the store, and exit on the error. The others must read first.
        time.sleep(2 * pause)
        return attendance

    def _lead(self, number: int, seconds: float) -> Attendance:
        time.sleep(seconds)
        self._store.set(f"{self._series}begun", str(number + 1))
        waits: dict[str, list[int]] = {}
        for rank in self._members:
            waits.setdefault(self._read(str(rank)), []).append(rank)
        missing = waits.pop("", [])
        sentences = [f"{name(ranks)} waited for {what}" for what, ranks in waits.items()]
        attendance = Attendance(name(missing) if missing else "", "; ".join(sentences))
        # A rank that came too late is present by now. An earlier roll call has its name.
        earlier = None if missing or self._series else self._result(0)
        if earlier is not None and earlier.missing:
            attendance = earlier
        self._store.set(f"{self._series}result", json.dumps([number, *attendance]))
        return attendance

    def _result(self, first: int) -> Attendance | None:
        """The latest result, unless it is from before the roll call with the number `first`."""
        if not (text := self._read(f"{self._series}result")):
            return None
        number, missing, summary = json.loads(text)
        return Attendance(missing, summary) if number >= first else None

    def _read(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""


def name(ranks: list[int]) -> str:
    """Format ranks as "rank 3" or "ranks 0, 2", and truncate a long list."""
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, ranks[:16]))}{more}"
