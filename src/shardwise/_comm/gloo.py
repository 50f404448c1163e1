"""How gloo groups connect: on which network interface, and whether on first use.

Left alone, gloo listens on whatever the host's name resolves to, which is loopback in many
containers. It also connects all pairs of ranks at once, for which each reads every other's address
from the store. Torch's only public settings for both are environment variables, which it reads
while it makes a group.
"""

import contextlib
import functools
import os

import torch.distributed as dist

from shardwise import _patching
from shardwise._comm import barrier, interfaces

_INTERFACE = "GLOO_SOCKET_IFNAME"
_LAZY = "TORCH_GLOO_LAZY_INIT"

_address: str | None = None
"""This host's address on the job's network, once `rendezvous` has found one."""


def rendezvous(store: dist.Store, ranks: int, timeout: float) -> None:
    """Wait for all ranks of a new group, and find the network that links them.

    That is the one that leads to the rendezvous. On the rendezvous host itself the route may be
    loopback, so ranks there take the route to a rank that is elsewhere.

    The wait also protects a lazy group, where gloo gives a peer five times the timeout to connect.
    """
    global _address
    host = _rendezvous_host(store)
    _address = (interfaces.source_address(host) if host else None) or _address
    if _address is not None:
        store.set("address", _address)
    barrier.wait(store, "met", ranks, timeout)
    if _address is None and store.check(["address"]):
        _address = interfaces.source_address(store.get("address").decode())


def connecting(*, lazy: bool = False) -> contextlib.AbstractContextManager[None]:
    """Set gloo's environment variables while a group is created, and restore them afterwards.

    The ranks have called `rendezvous` by then, for this group or for a larger one.

    With `lazy`, a pair of ranks connects on first use, where gloo's transport can do that. The
    first operation then blocks until the peer starts its own, even with `async_op=True`. So a
    group that carries weights must not be lazy: ranks prefetch at different times.
    """
    is_lazy = lazy and os.environ.get(_LAZY) != "0" and _can_be_lazy()
    variables = {_LAZY: str(int(is_lazy))}
    if not os.environ.get(_INTERFACE) and (interface := _interface()) is not None:
        variables[_INTERFACE] = interface
    return _patching.variables(**variables)


@functools.cache
def _can_be_lazy() -> bool:
    """Whether gloo can connect lazily. Only plain TCP on Linux can: not macOS, Windows or TLS."""
    try:
        dist.ProcessGroupGloo.create_device(hostname="localhost", lazy_init=True)
    except RuntimeError:
        return False
    return True


def _rendezvous_host(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR")


def _interface() -> str | None:
    """Choose the network interface. `None` leaves it to gloo, as on one host, where any will do."""
    # If the host's name resolves to the address, prefer that: an interface can have several.
    if _address is None or _address == interfaces.address_of_own_name():
        return None
    for name, addresses in interfaces.addresses().items():
        # Gloo listens on an interface's first address.
        if _address in addresses and interfaces.is_routable(addresses[0]):
            return name
    return None
