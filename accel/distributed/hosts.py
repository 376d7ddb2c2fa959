"""What the network between several hosts needs: addresses that the others can reach, and notice of a dead link."""

import ipaddress
import os
import socket
from contextlib import suppress

from accel.errors import MisconfigurationException

LOOPBACK = "127.0.0.1"
_LONGEST_SILENCE = 86400


def plain(address: str) -> str:
    """Without the prefix that a dual-stack socket gives an IPv4 address, or the zone of an IPv6 one."""
    return address.removeprefix("::ffff:").partition("%")[0]


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(plain(address)).is_loopback


def resolve(host: str) -> str | None:
    """The first address of `host`, which is the one that gloo takes."""
    with suppress(OSError, UnicodeError):
        return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    return None


def steer_gloo(address: str) -> str | None:
    """Has gloo listen on `address` if the host's name would make it listen on loopback. Returns what to tell."""
    import psutil

    name = socket.gethostname()
    if "GLOO_SOCKET_IFNAME" in os.environ or ((found := resolve(name)) and not is_loopback(found)):
        return None
    problem = f"the loopback address {found}" if found else "no address"
    problem = f"The host name {name} resolves to {problem}, where the other hosts cannot reach it"
    for interface, entries in psutil.net_if_addrs().items():
        if any(plain(entry.address) == address for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            return f"{problem}, so gloo uses {interface} ({address}). GLOO_SOCKET_IFNAME chooses another interface."
    raise MisconfigurationException(f"{problem}. Correct /etc/hosts, or set GLOO_SOCKET_IFNAME to an interface.")


def host_timeout() -> int:
    """Seconds for which another host may be silent before it counts as lost."""
    text = os.environ.get("ACCEL_HOST_TIMEOUT", "").strip() or "120"
    if not (text.isdecimal() and 2 <= float(text) <= _LONGEST_SILENCE):
        raise MisconfigurationException(
            f"ACCEL_HOST_TIMEOUT={text!r} is not a whole number of seconds from 2 to {_LONGEST_SILENCE}."
        )
    return int(text)


def watch_link(connection: socket.socket, seconds: int) -> None:
    """Makes reading fail after that much silence. The kernels ask and answer, so a busy rank is not silent."""
    pause = max(1, seconds // 8)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"KEEPIDLE": pause, "KEEPINTVL": pause, "KEEPCNT": seconds // pause, "USER_TIMEOUT": 1000 * seconds}
    for name, value in options.items():
        with suppress(AttributeError, OSError):  # Only Linux has them all.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)
