"""One rank's random generators: the host's and its device's."""

from typing import Any

import torch

from accel.data.batches import fingerprint
from accel.notices import notice
from accel.randomness import derive_seed, get_host_state, seed_host, set_host_state
from accel.strategies.base import Strategy


class Generators:
    def __init__(self, strategy: Strategy) -> None:
        self._strategy, self._accelerator = strategy, strategy.accelerator

    def state_dict(self) -> dict[str, Any]:
        device = self._strategy.root_device
        return {"host": get_host_state(), "device": self._accelerator.get_rng_state(device), "device_type": device.type}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = self._strategy.root_device
        if state["device_type"] == device.type:
            self._accelerator.set_rng_state(state["device"], device)
        else:  # One device's state means nothing to another.
            self._accelerator.manual_seed(self._own_seed(state["host"]), device)
        set_host_state(state["host"])

    def say_if_unsaved(self) -> None:
        device = self._strategy.root_device
        if self._accelerator.get_rng_state(device) is None and not torch.empty(0, device=device).is_cpu:
            notice(
                f"The {self._accelerator.name()} backend has no generator state to save. If it draws random numbers "
                "itself, as for dropout, a resumed run draws other ones than an unbroken run."
            )

    def are_alike(self) -> bool:
        """Whether torch's generator is in the same state on all ranks. They call this together."""
        return self._strategy.communicator.all_equal("comparing seeds", fingerprint(get_host_state()["torch"]))

    def branch_off(self) -> None:
        """Give this replica streams of its own."""
        seed = self._own_seed(get_host_state())
        self._accelerator.manual_seed(seed, self._strategy.root_device)
        seed_host(seed)

    def _own_seed(self, host: dict[str, Any]) -> int:
        # From torch's generator alone, since many programs seed no other.
        return derive_seed(fingerprint(host["torch"]), self._strategy.communicator.topology.replica)
