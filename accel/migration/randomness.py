"""The random numbers of `torch.cuda`. A device without a generator of its own draws from the CPU's."""

import secrets
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from accel.accelerators.imports import AfterImport
from accel.migration.patches import OBJECTS, REPLACEMENTS, assign, provides, replaces, stand_in_class, wraps
from accel.migration.state import Migration, arrow, current


def _has_generator(m: Migration) -> bool:
    return not m.target.is_cpu and (m.target.driver is None or m.target.has("manual_seed"))


@replaces("torch.cuda.manual_seed")
def _manual_seed(m: Migration, seed: int) -> None:
    m.memory["seed"] = seed = int(seed)
    if _has_generator(m):
        m.accelerator.manual_seed(seed, m.device())
    else:
        torch.default_generator.manual_seed(seed)


@replaces("torch.cuda.manual_seed_all")
def _manual_seed_all(m: Migration, seed: int) -> None:
    _manual_seed(m, seed)
    if m.target.has("manual_seed_all"):
        m.target.driver.manual_seed_all(int(seed))


replaces("torch.cuda.seed")(lambda m: _manual_seed(m, secrets.randbits(62)))
replaces("torch.cuda.seed_all")(lambda m: _manual_seed_all(m, secrets.randbits(62)))


@replaces("torch.cuda.initial_seed")
def _initial_seed(m: Migration) -> int:
    if m.target.has("initial_seed"):
        return m.target.driver.initial_seed()
    return m.memory["seed"] if _has_generator(m) and "seed" in m.memory else torch.initial_seed()


@wraps("torch.manual_seed")
def _seed_everything(m: Migration, call: str, original: Any, seed: int) -> torch.Generator:
    generator = original(seed)
    m.memory["seed"] = int(seed)
    if m.target.type == "xla":  # torch seeds every other device itself.
        m.note(call)
        _manual_seed(m, seed)
    return generator


@replaces("torch.cuda.get_rng_state")
def _get_rng_state(m: Migration, device: Any = "cuda") -> torch.Tensor:
    state = m.accelerator.get_rng_state(m.device(device))
    return torch.get_rng_state() if state is None else state


@replaces("torch.cuda.set_rng_state")
def _set_rng_state(m: Migration, new_state: torch.Tensor, device: Any = "cuda") -> None:
    if new_state.shape != _get_rng_state(m, device).shape:
        warnings.warn(f"This random state is not one of {m.target.name}'s, and is not restored.", stacklevel=3)
    elif m.accelerator.get_rng_state(m.device(device)) is None:
        torch.set_rng_state(new_state)
    else:
        m.accelerator.set_rng_state(new_state, m.device(device))


@replaces("torch.cuda.get_rng_state_all")
def _get_rng_state_all(m: Migration) -> list[torch.Tensor]:
    return [_get_rng_state(m, index) for index in range(m.target.count)]


@replaces("torch.cuda.set_rng_state_all")
def _set_rng_state_all(m: Migration, new_states: Iterable[torch.Tensor]) -> None:
    for index, state in zip(range(m.target.count), new_states, strict=False):
        _set_rng_state(m, state, index)


@replaces("torch.random.fork_rng")
@contextmanager
def _fork_rng(m: Migration, devices: Any = None, enabled: bool = True, *names: str, **others: str) -> Iterator[None]:
    states = (torch.get_rng_state(), _get_rng_state_all(m) if devices != [] else []) if enabled else None
    try:
        yield
    finally:
        if states:
            torch.set_rng_state(states[0])
            _set_rng_state_all(m, states[1])


@provides("torch.Generator")
def _generator(call: str, _: Migration) -> type:
    def build(device: Any = "cpu") -> torch.Generator:
        m = Migration.active
        if m is None or not (m.translate(device) or m.is_target(device)):
            return torch.Generator(device)
        used = m.device(device) if m.target.driver else torch.device("cpu")  # XLA takes the CPU's generators.
        if str(used) != str(device):
            m.note(call, arrow(device, used))
        return torch.Generator(used)

    return stand_in_class(call, build, lambda value: isinstance(value, torch.Generator), torch.Generator)


class DefaultGenerator(torch._C.Generator):
    """Stands for a device's own generator. The migration's mode takes it out of the calls that it is passed to."""

    index = 0

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", self.index)

    def manual_seed(self, seed: int) -> "DefaultGenerator":
        with REPLACEMENTS["torch.cuda.device"](current(), self.index):
            _manual_seed(current(), seed)
        return self

    def seed(self) -> int:
        self.manual_seed(seed := secrets.randbits(62))
        return seed

    def initial_seed(self) -> int:
        with REPLACEMENTS["torch.cuda.device"](current(), self.index):
            return _initial_seed(current())

    def get_state(self) -> torch.Tensor:
        return _get_rng_state(current(), self.index)

    def set_state(self, new_state: torch.Tensor) -> "DefaultGenerator":
        _set_rng_state(current(), new_state, self.index)
        return self

    def clone_state(self) -> torch.Generator:
        return OBJECTS["torch.Generator"](current())(self.device).set_state(self.get_state())


@provides("torch.cuda.default_generators")
def _default_generators(call: str, m: Migration) -> tuple[torch.Generator, ...]:
    generators = tuple(DefaultGenerator() for _ in range(m.target.count))
    for index, generator in enumerate(generators):
        generator.index = index
    return generators


class _ShardDraws:
    """DTensor's generator tracker, for the CPU: as on CUDA, shards draw different numbers, and replicas the same."""

    distribute_region_enabled = True

    @contextmanager
    def _distribute_region(self, spec: Any, generator: torch.Generator | None = None) -> Iterator[None]:
        seed, shard = torch.randint(2**31, (), generator=generator, device="cpu"), 0
        for dim, placement in enumerate(spec.placements):
            torch.distributed.broadcast(seed, group=spec.mesh.get_group(dim), group_src=0)
            if not (placement.is_replicate() or placement.is_partial()):
                shard = shard * spec.mesh.size(dim) + spec.mesh.get_local_rank(dim)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seed) + shard)
            yield


def draw_shards_apart(m: Migration, undo: ExitStack) -> None:
    """torch tracks nothing on the CPU, so ranks with one seed would initialise their shards as copies of each other."""

    def track(module: Any) -> None:
        assign(undo, module, "_rng_tracker", _ShardDraws())

    if m.target.is_cpu:
        undo.callback(AfterImport("torch.distributed.tensor._random", track).cancel)
