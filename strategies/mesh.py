"""Small messages between the ranks of one machine, over loopback sockets.

gloo passes each message through two threads, which wait for a core when the ranks keep all cores busy. That costs
about a millisecond, as much as a small training step.
"""

import secrets
import socket
from collections import deque
from collections.abc import Callable

import torch.distributed as dist

MOST_RANKS = 16
"""Every rank talks to every other, which stops paying beyond this."""
_LOOPBACK = "127.0.0.1"
_PATIENCE = 60


class Mesh:
    def __init__(self, rank: int, size: int, group: "dist.ProcessGroup") -> None:
        self._peers: dict[int, socket.socket] = {}
        self._rank, self._size = rank, size
        self._unread: deque[list[bytes]] = deque()
        with socket.create_server((_LOOPBACK, 0), backlog=size) as server:
            server.settimeout(_PATIENCE)
            doors: list[tuple[int, bytes]] = [(server.getsockname()[1], secrets.token_bytes(16))] * size
            dist.all_gather_object(doors, doors[rank], group)
            for peer, (port, token) in enumerate(doors[:rank]):
                self._peers[peer] = socket.create_connection((_LOOPBACK, port), _PATIENCE)
                self._peers[peer].sendall(token + bytes([rank]))
            while len(self._peers) < size - 1:
                self._admit(server.accept()[0], doors[rank][1])
        for link in self._peers.values():
            link.settimeout(None)  # The supervisor keeps the time.
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _admit(self, caller: socket.socket, token: bytes) -> None:
        caller.settimeout(5)
        try:
            greeting = _read(caller, len(token) + 1)
        except OSError:
            greeting = b""
        if secrets.compare_digest(greeting[:-1], token):
            self._peers[greeting[-1]] = caller
        else:
            caller.close()

    def all_gather(self, message: bytes) -> Callable[[], bytes]:
        """Send `message`, whose length is the same on all ranks. The result waits for all, and joins them in order."""
        parts = [message]
        self._unread.append(parts)
        try:
            for link in self._peers.values():
                link.sendall(message)
        except OSError as error:
            raise dist.DistNetworkError(f"Lost contact with another rank: {error}") from error

        def wait() -> bytes:
            while any(parts is waiting for waiting in self._unread):  # Messages arrive in the order they were sent.
                self._receive(self._unread.popleft())
            return b"".join(parts)

        return wait

    def _receive(self, parts: list[bytes]) -> None:
        (own,) = parts
        try:
            parts[:] = [own if rank == self._rank else _read(self._peers[rank], len(own)) for rank in range(self._size)]
        except OSError as error:
            raise dist.DistNetworkError(f"Lost contact with another rank: {error}") from error


def _read(link: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := link.recv(count - len(data))):
            raise ConnectionResetError("it closed the connection")
        data += more
    return data
