"""Exchanges between the hosts. Each carries its name, so ranks that disagree find out at once."""

import pickle
import struct
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from accel.errors import RankMismatchError, on_all_ranks
from accel.strategies.mesh import MOST_RANKS, Mesh
from accel.strategies.supervisor import Membership

IDLE = "the end of its batches"
JOINED_WHEN_IDLE = ("barrier", "broadcast", "reduce", "all_gather", "all_cat")
_VALUES = 8
_MESSAGE = struct.Struct(f"<64s{_VALUES}d")


class Group:
    """Runs on the host alone, so that no exchange waits for a device."""

    def __init__(self, membership: Membership, process_group: "dist.ProcessGroup") -> None:
        self.process_group = process_group
        self._membership = membership
        self._rank, self._size = membership.cluster.rank, membership.cluster.world_size
        self._all_gather = self._all_gather_over_gloo
        if 1 < self._size == membership.cluster.local_world_size <= MOST_RANKS:
            with self.waiting("the start of a run"):
                self._all_gather = Mesh(self._rank, self._size, process_group).all_gather

    @contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        """Tells the supervisor what this rank waits in, for its message about a stall."""
        self._membership.waiting = what
        try:
            yield
        finally:
            self._membership.waiting = None

    def share_later(self, what: str, values: Sequence[float]) -> Callable[[], list[Sequence[float]]]:
        finish = self._start(what, values)
        return lambda: [row[: len(values)] for row in finish()[1]]

    def gather(self, what: str, obj: Any) -> tuple[str, list[Any]]:
        """Every rank's object, and the name of the exchange, which an idle rank learns from the others."""
        payload = b"" if obj is None else pickle.dumps(obj)
        what, rows = self._start(what, [len(payload)])()
        payloads = self._swap(what, payload, [int(row[0]) for row in rows])
        objects = [pickle.loads(data) if data and rank != self._rank else None for rank, data in enumerate(payloads)]
        objects[self._rank] = obj
        return what, objects

    def _start(self, what: str, values: Sequence[float]) -> Callable[[], tuple[str, list[Sequence[float]]]]:
        wait = self._all_gather(_MESSAGE.pack(what.encode(), *values, *[0.0] * (_VALUES - len(values))))
        result: list[tuple[str, list[Sequence[float]]]] = []

        def finish() -> tuple[str, list[Sequence[float]]]:
            if not result:
                with self.waiting(what):
                    messages = list(_MESSAGE.iter_unpack(wait()))
                names = [message[0].rstrip(b"\0").decode(errors="replace") for message in messages]
                result.append((self._agreed(names), [message[1:] for message in messages]))
            return result[0]

        return finish

    def _all_gather_over_gloo(self, message: bytes) -> Callable[[], bytes]:
        slots = torch.empty(self._size, len(message), dtype=torch.uint8, device="cpu")
        work = self.process_group.allgather([list(slots)], [torch.frombuffer(bytearray(message), dtype=torch.uint8)])

        def wait() -> bytes:
            work.wait()
            return slots.numpy().tobytes()

        return wait

    def _agreed(self, names: list[str]) -> str:
        active = set(names) - {IDLE}
        if len(set(names)) == 1 or (len(active) == 1 and active <= set(JOINED_WHEN_IDLE)):
            return active.pop() if active else IDLE
        places = self.gather("the report of a mismatch", _users_line())[1]
        lines = [
            f"  rank {rank}: {name}, at {place}" for rank, (name, place) in enumerate(zip(names, places, strict=True))
        ]
        advice = "Every rank must make the same collective calls, backward passes and optimizer steps, in one order."
        raise on_all_ranks(RankMismatchError("\n".join(["The ranks are out of step:", *lines, advice])))

    def _swap(self, what: str, payload: bytes, sizes: list[int]) -> list[bytes]:
        senders = [rank for rank, size in enumerate(sizes) if size]
        if not senders:
            return [b""] * self._size
        own = bytearray(payload.ljust(max(sizes), b"\0"))
        outgoing = torch.frombuffer(own, dtype=torch.uint8)
        with self.waiting(what):
            if len(senders) == 1:
                dist.broadcast(outgoing, senders[0], self.process_group)
                return [bytes(own) if size else b"" for size in sizes]
            slots = [torch.empty_like(outgoing) for _ in sizes]
            dist.all_gather(slots, outgoing, self.process_group)
        return [slot[:size].numpy().tobytes() for slot, size in zip(slots, sizes, strict=True)]


def _users_line() -> str:
    """The innermost line of the stack that is neither accel's nor torch's."""
    import accel

    libraries = (*(str(Path(module.__file__ or "").parent) for module in (accel, torch)), str(Path(__file__).parent))
    frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(libraries)]
    return f"{frames[-1].filename}:{frames[-1].lineno} in {frames[-1].name}" if frames else "the Trainer"
