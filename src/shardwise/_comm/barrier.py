"""A barrier in the rendezvous store, for ranks that have no connections to each other yet."""

import time

import torch.distributed as dist

_PAUSES = (0.002, 0.5)
"""The shortest and the longest time between two polls of the store, in seconds."""


def wait(store: dist.Store, name: str, ranks: int, timeout: float) -> None:
    """Return when `ranks` ranks have called this with `name`, which can be used only once.

    It polls, because `Store.wait` would lock this process's connection to the store, and so keep
    the watchdog from saying that this rank is here.
    """
    if store.add(f"{name}-arrived", 1) == ranks:
        store.set(name, "open")
    start = time.monotonic()
    while not store.check([name]):
        waited = time.monotonic() - start
        if waited > timeout:
            raise dist.DistStoreError(
                f"Only {store.add(f'{name}-arrived', 0)} of {ranks} ranks arrived within "
                f"{timeout:g} s. See the logs of the others."
            )
        time.sleep(min(max(waited / 10, _PAUSES[0]), _PAUSES[1]))
