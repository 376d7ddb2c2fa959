"""The hardware that an estimate is for."""

from contextlib import redirect_stderr
from dataclasses import dataclass
from io import StringIO
from typing import Any

import psutil
import torch.distributed as dist

import accel
from accel.accelerators import registry
from accel.distributed.cluster import count_nodes
from accel.distributed.group import Group
from accel.errors import MisconfigurationException
from accel.simulation.card import KINDS, card

USUAL_NODE = 8
MOST_DEVICES = 4096


@dataclass(frozen=True)
class Target:
    name: str
    count: int
    memory: int
    node_size: int = USUAL_NODE

    def __post_init__(self) -> None:
        if self.count > MOST_DEVICES:
            raise MisconfigurationException(f"An estimate is for at most {MOST_DEVICES} devices, not {self.count}.")

    @property
    def can_grow(self) -> bool:
        """Whether more devices bring more memory. Ranks on a CPU share the host's."""
        return self.name in KINDS and KINDS[self.name].backend is not None

    def trainer_arguments(self) -> dict[str, Any]:
        devices = max(size for size in range(1, self.node_size + 1) if self.count % size == 0)
        return {"accelerator": self.name, "devices": devices, "num_nodes": self.count // devices}

    def join(self) -> None:
        """Make this process rank 0 of a group whose other ranks do not exist."""
        from torch.testing._internal.distributed.fake_pg import FakeStore

        if self.name in KINDS:
            _simulate(self.name)  # A spawned process has no card yet.
            card.count = self.trainer_arguments()["devices"]
            dist.Backend.backend_capability["fake"].append(card.device.type)
        dist.init_process_group("fake", rank=0, world_size=self.count, store=FakeStore())
        # The fake group receives nothing, so the others are taken to send what this rank does.
        Group.gather_to_rank_zero = lambda group, what, obj: [obj] * self.count  # type: ignore[method-assign, assignment]


def _simulate(name: str) -> None:
    """One card stands for any number, so the usual notice would name a wrong count."""
    if getattr(card, "kind", None) is not KINDS.get(name, name):
        with redirect_stderr(StringIO()):
            accel.simulate(name)


def simulated(name: str, count: int, memory: int | None) -> Target:
    _simulate(name)
    target = Target(name, count, memory or card.kind.memory)
    if count > 1 and not target.can_grow:
        raise MisconfigurationException(f"Cannot simulate {count} {name} devices: that device has no collectives.")
    return target


def of_this_machine(asked: dict[str, Any], memory: int | None) -> Target:
    """What the Trainer's arguments would use here. A real card lends its size to a simulated one."""
    try:
        hardware = registry.resolve(asked.get("accelerator", "auto"))
        request = asked.get("devices", "auto")
        devices = hardware.get_parallel_devices(
            hardware.parse_devices(hardware.default_device_count() if request == "auto" else request)
        )
    except MisconfigurationException as error:
        raise MisconfigurationException(f"{error} To estimate for other hardware, add --simulate NAME:COUNT.") from None
    name, count = hardware.name(), len(devices) * count_nodes(asked.get("num_nodes", 1))
    if name in KINDS:
        memory = simulated(name, count, memory or hardware.get_device_stats(devices[0]).get("memory_total")).memory
    elif devices[0].type != "cpu":
        raise MisconfigurationException(f"There is no estimate for {name}. Add --simulate with {', '.join(KINDS)}.")
    return Target(name, count, memory or psutil.virtual_memory().total // len(devices), len(devices))
