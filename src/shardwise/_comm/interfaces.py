"""Asking the operating system which network interface leads to a host. No torch in here."""

import contextlib
import ctypes
import ipaddress
import socket
import sys
from collections.abc import Iterator

_ANY_PORT = 9


class _Entry(ctypes.Structure):
    """The first fields of `struct ifaddrs`, which Linux and macOS share."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def source_address(host: str) -> str | None:
    """The address from which this host reaches `host`, unless no other host could use it."""
    for family, target in _resolve(host):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # For UDP this sends nothing. It only looks up the route.
            if is_routable(address := probe.getsockname()[0]):
                return str(address)
    return None


def address_of_own_name() -> str | None:
    """The first address that this host's name resolves to."""
    return next((target[0] for _, target in _resolve(socket.gethostname())), None)


def _resolve(host: str) -> list[tuple[int, tuple]]:
    try:
        found = socket.getaddrinfo(host.strip("[]"), _ANY_PORT, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return []
    return [(family, target) for family, _, _, _, target in found]


def is_routable(address: str) -> bool:
    """Whether other hosts can use the address: not loopback, and not IPv6 link-local."""
    parsed = ipaddress.ip_address(address)
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    return not (parsed.is_loopback or (parsed.version == 6 and parsed.is_link_local))


def addresses() -> dict[str, list[str]]:
    """Each interface's IP addresses, in the order of `getifaddrs`, which Windows lacks."""
    found: dict[str, list[str]] = {}
    if sys.platform != "win32":
        for name, address in _getifaddrs():
            found.setdefault(name, []).append(address)
    return found


def _getifaddrs() -> Iterator[tuple[str, str]]:
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)) != 0:
        return
    try:
        pointer = first.value
        while pointer:
            entry = _Entry.from_address(pointer)
            if entry.address and (address := _read_sockaddr(entry.address)) is not None:
                yield entry.name.decode(errors="surrogateescape"), address
            pointer = entry.next
    finally:
        libc.freeifaddrs(first)


def _read_sockaddr(pointer: int) -> str | None:
    head = ctypes.string_at(pointer, 2)
    # Linux has two bytes for the family. macOS has one for the length, and one for the family.
    family = int.from_bytes(head, sys.byteorder) if sys.platform == "linux" else head[1]
    if family == socket.AF_INET:
        return socket.inet_ntop(family, ctypes.string_at(pointer + 4, 4))
    if family == socket.AF_INET6:
        return socket.inet_ntop(family, ctypes.string_at(pointer + 8, 16))
    return None
