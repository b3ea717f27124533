"""Finding the address and the network interface that reach the other hosts."""

import ipaddress
import socket

import psutil


def resolve(host: str) -> str | None:
    try:
        # PyTorch's transports work best over IPv4.
        return min(socket.getaddrinfo(host, None), key=lambda found: found[0] != socket.AF_INET)[4][0]  # type: ignore[return-value]
    except (OSError, UnicodeError):
        return None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_towards(address: str) -> str | None:
    """Connecting a datagram socket sends nothing: it only asks the routing table."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            source = probe.getsockname()[0]
    except OSError:
        return None
    return next(
        (name for name, entries in psutil.net_if_addrs().items() if source in [e.address for e in entries]), None
    )
