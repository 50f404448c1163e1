"""Asking the operating system which network interface leads to a host. No torch in here."""

import contextlib
import ipaddress
import socket

_ANY_PORT = 9
_IP = (socket.AF_INET, socket.AF_INET6)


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
    """Each interface's IP addresses, with IPv4 first."""
    import psutil  # Only a job on several hosts asks.

    return {
        name: [each.address.partition("%")[0] for each in found if each.family in _IP]
        for name, found in psutil.net_if_addrs().items()
    }
