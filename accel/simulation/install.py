"""Puts the parts together: the device, its driver, its collectives, and the production accelerator pointed at them."""

import multiprocessing
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch.utils import backend_registration

from accel.accelerators import CUDAAccelerator, HPUAccelerator, MPSAccelerator, XPUAccelerator
from accel.errors import MisconfigurationException
from accel.notices import notice

_PRODUCTION = {"cuda": CUDAAccelerator, "hpu": HPUAccelerator, "mps": MPSAccelerator, "xpu": XPUAccelerator}


def install(name: str, count: int) -> None:
    _check_room(name)
    hidden = _real_hardware()

    from accel.simulation import backend, drivers
    from accel.simulation.card import KINDS, card
    from accel.simulation.report import Reporter

    card.kind, card.count = KINDS[name], count
    if name == "hpu":
        from accel.simulation import gaudi

        backend.add_device(gaudi.device_module())
        gaudi.add_bridge()
    else:
        backend.add_device(drivers.device_module(name))
    if card.kind.backend and torch.distributed.is_available():
        from accel.simulation.collectives import register_backend

        register_backend(card.kind.backend)
    _point_at_simulation(_PRODUCTION[name], card.kind.device_type, Reporter().report)
    if multiprocessing.parent_process() is None and not getattr(multiprocessing.current_process(), "_inheriting", 0):
        instead = f" It takes the place of this machine's real {' and '.join(hidden)}." if hidden else ""
        notice(f"Simulating {name}:{count} on the CPU, which says nothing about speed.{instead}")


def _point_at_simulation(accelerator: Any, device_type: str, report: Callable[[], None]) -> None:
    """On the class itself, so that users' instances and subclasses are simulated, and labelled, too."""
    teardown = accelerator.teardown

    def teardown_and_report(self: Any) -> None:
        teardown(self)
        report()

    accelerator.device_type, accelerator.simulated, accelerator.teardown = device_type, True, teardown_and_report


def _check_room(name: str) -> None:
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        raise MisconfigurationException(f"Simulation needs torch 2.10 or later, and this is {torch.__version__}.")
    occupant = torch._C._get_privateuse1_backend_name()
    if occupant == "privateuseone" and "habana_frameworks.torch" in sys.modules:
        occupant = "hpu"
    if occupant != "privateuseone":
        raise MisconfigurationException(
            f"Cannot simulate {name}: the {occupant} plug-in is loaded, and torch has room for one. Simulate before"
            " importing it, with TORCH_DEVICE_BACKEND_AUTOLOAD=0 set so that torch does not import it either."
        )


def _real_hardware() -> list[str]:
    found = [name for name, cls in _PRODUCTION.items() if name != "hpu" and cls.is_available()]
    # Importing the real bridge to ask it would take the room that the simulated one needs.
    return found + ["Gaudi software"] * (find_spec("habana_frameworks") is not None)
