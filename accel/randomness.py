"""The host's three global random generators: torch's, Python's and numpy's."""

import hashlib
import os
import random
from typing import Any

import numpy as np
import torch

from accel.errors import MisconfigurationException
from accel.notices import notice

_SEED_LIMIT = 2**32  # numpy takes no more.


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed torch, `random` and numpy, and return the seed.

    Args:
        seed: By default the variable `PL_GLOBAL_SEED`, or else 0.
        workers: Has no effect: loader workers are always seeded.
        verbose: Say which seed was set.
    """
    given: Any = os.environ.get("PL_GLOBAL_SEED", 0) if seed is None else seed
    if isinstance(given, float) and given.is_integer():
        given = int(given)
    if not str(given).strip().isdecimal() or int(given) >= _SEED_LIMIT:
        raise MisconfigurationException(f"A seed is a whole number from 0 to {_SEED_LIMIT - 1}, not {given!r}.")
    seed = int(given)
    os.environ["PL_GLOBAL_SEED"] = str(seed)
    seed_host(seed)
    torch.manual_seed(seed)  # Reaches the devices that torch knows, too.
    if verbose:
        notice(f"Seed set to {seed}")
    return seed


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % _SEED_LIMIT)


def derive_seed(*parts: int) -> int:
    """A seed that depends on every part, and differs unrecognisably between neighbours."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "big")


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Take a seed in the way a DataLoader does, which leaves the generator where a plain loop would."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def get_host_state() -> dict[str, Any]:
    """Tensors and plain values only, so that a checkpoint can hold it."""
    kind, keys, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": (kind, torch.from_numpy(np.asarray(keys).astype(np.int64)), *rest),
    }


def set_host_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))


class PrivateRandomness:
    """Inside `with`, the global generators run on a stream of their own, which the next `with` continues."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    @classmethod
    def from_seed(cls, seed: int) -> "PrivateRandomness":
        with cls(get_host_state()) as private:
            seed_host(seed)
        return private

    def __enter__(self) -> "PrivateRandomness":
        self._outer = get_host_state()
        set_host_state(self.state)
        return self

    def __exit__(self, *_: object) -> None:
        self.state = get_host_state()
        set_host_state(self._outer)
