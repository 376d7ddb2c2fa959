"""What every accelerator must do, as checks that compute on it."""

import io
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from accel.accelerators import Accelerator, registry
from accel.engine.precision import PRECISIONS, dtype_of
from accel.errors import MisconfigurationException
from accel.notices import notice
from accel.strategies import registry as strategies
from accel.testing import apart, probe
from accel.testing.probe import HALF_ROUNDING, ROUNDING, require_near
from accel.testing.results import Check, Result, Skipped, require, run_check


def check_accelerator(accelerator: Accelerator | type[Accelerator] | str) -> None:
    """Train on `accelerator` (an instance, a class or a name), and raise AssertionError listing what it got wrong.

    The collectives are checked in new processes, so define the class at the top level of an importable module;
    otherwise, or without a distributed strategy, that check is skipped. With one device it shows only that the backend
    starts. On hardware that serves one process at a time, call this before anything else uses the device.
    """
    results = run_checks(accelerator)
    for result in results:
        if result.skipped:
            notice(f"Skipped the {result.name} check: {result.detail}")
    if failures := [f"{result.name}: {result.detail}" for result in results if not result.passed]:
        raise AssertionError("\n- ".join([f"{len(failures)} of {len(results)} conformance checks failed:", *failures]))


def run_checks(
    accelerator: Accelerator | type[Accelerator] | str, checks: dict[str, Check] | None = None
) -> list[Result]:
    if isinstance(accelerator, str) and accelerator.strip().lower() != "auto":
        accelerator = registry.lookup(accelerator)
    request = accelerator() if isinstance(accelerator, type) else accelerator
    try:
        subject = registry.resolve(request)
    except MisconfigurationException as error:
        if not isinstance(request, Accelerator):
            raise
        return [Result("availability", passed=False, skipped=False, detail=str(error))]
    with _quiet(), torch.random.fork_rng(devices=[]):
        return [run_check(name, check, subject) for name, check in (checks or CHECKS).items()]


def _check_parsing(accelerator: Accelerator) -> str:
    count = accelerator.auto_device_count()
    require(isinstance(count, int) and count > 0, f"it is available, yet auto_device_count() is {count!r}")
    accepted = [(1, 1), ("1", 1), ([0], 1), ("0,", 1), (-1, count), (count, count), ([count - 1], 1)]
    for spec, expected in accepted:
        devices = _devices(accelerator, spec)
        right = len(devices) == expected and all(isinstance(device, torch.device) for device in devices)
        require(right, f"devices={spec!r} gave {devices!r}, not {expected} of torch.device")
    refused = [0, "0", [], True, 1.5, -2, [0, 0], [count], 100_000, "many"]
    require(not (taken := [spec for spec in refused if _accepts(accelerator, spec)]), f"it accepts devices in {taken}")
    return f"{len(accepted)} forms accepted, {len(refused)} refused"


def _check_collectives(accelerator: Accelerator) -> str:
    if accelerator.distributed_strategy is None:
        raise Skipped("it has no distributed strategy")
    if strategies.lookup(accelerator.distributed_strategy).single_process:
        count = accelerator.default_device_count()
    else:
        count = rank_count(accelerator)
    weights = apart.call(probe.trained_weights, accelerator, accelerator.distributed_strategy, count)
    expected = probe.plain_weights(batch_size=probe.RANK_BATCH * count)
    distance = max(require_near(one, expected, ROUNDING, "one CPU process") for one in weights)
    return f"{accelerator.distributed_strategy} with devices={count}, {distance:.0e} from one CPU process"


def _check_stats(accelerator: Accelerator) -> str:
    stats = accelerator.get_device_stats(_set_up(accelerator))
    require(isinstance(stats, dict), f"get_device_stats returned {stats!r}, not a dict")
    memory = {key: stats[key] for key in ("memory_used", "memory_peak", "memory_total") if key in stats}
    for key, value in memory.items():
        require(isinstance(value, Integral) and int(value) >= 0, f"{key} is {value!r}, not a number of bytes")
        require(memory.get("memory_used", 0) <= value, f"memory_used is above {key}: {memory}")
    return ", ".join(memory) or "it reports no memory figures"


def _check_precision(precision: str, accelerator: Accelerator) -> str:
    trainer = probe.trainer(accelerator, precision=precision)
    used = trainer.plan.precision
    dtype = dtype_of(used)
    optimizer, limit = ("damped AdamW", HALF_ROUNDING) if dtype.itemsize == 2 else ("AdamW", ROUNDING)
    model = probe.Probe(optimizer)
    trainer.fit(model, probe.loader())
    promised = {(trainer.strategy.root_device.type, dtype)}
    require(model.computed_in == promised, f"{used} computed in {model.computed_in}, not {promised}")
    require_near(model.weights(), probe.plain_weights(optimizer), limit, "float32 on the CPU")
    return f"computes in {dtype}" if used == precision else f"runs as {used}"


def _check_agreement(accelerator: Accelerator) -> str:
    distances = []
    for optimizer in ("SGD", "AdamW"):
        model = probe.Probe(optimizer)
        probe.trainer(accelerator).fit(model, probe.loader())
        require(model.head.weight is model.embedding.weight, "move_module untied two tied weights")
        expected = probe.plain_weights(optimizer)
        distances.append(require_near(model.weights(), expected, ROUNDING, f"plain {optimizer} on the CPU"))
    return f"SGD and AdamW, {max(distances):.0e} from plain PyTorch on the CPU"


def _check_rng(accelerator: Accelerator) -> str:
    device = _set_up(accelerator)

    def draw(seed: int | None = None) -> list[float]:
        if seed is not None:
            _seed(accelerator, device, seed)
        numbers = torch.rand(16, device=device)
        accelerator.mark_step()
        return numbers.cpu().tolist()

    if _lacks_rng_state(accelerator, device):
        raise Skipped("it has no generator state, so a run with dropout does not resume exactly")
    require(draw(seed=1) == draw(seed=1), "manual_seed does not repeat the device's random numbers")
    require(draw(seed=1) != draw(seed=2), "two seeds give the same random numbers")
    file = io.BytesIO()
    torch.save((torch.get_rng_state(), accelerator.get_rng_state(device)), file)
    expected = draw()
    host_state, device_state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    torch.set_rng_state(host_state)
    accelerator.set_rng_state(device_state, device)
    require(draw() == expected, "set_rng_state does not go back to the state of get_rng_state")
    return "seeds repeat, and a saved state is restored"


def _check_checkpoint(accelerator: Accelerator) -> str:
    device = _set_up(accelerator)
    dropout = 0.0 if _lacks_rng_state(accelerator, device) else 0.2

    def train(epochs: int, seed: int, save: Path, resume: Path | None = None) -> dict[str, torch.Tensor]:
        model, trainer = probe.Probe(dropout=dropout), probe.trainer(accelerator, max_epochs=epochs)
        _seed(accelerator, device, seed)
        trainer.fit(model, probe.loader(), ckpt_path=resume)
        trainer.save_checkpoint(save)
        return model.weights()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "probe.ckpt")
        expected = train(probe.EPOCHS, seed=1, save=path)
        require_near(torch.load(path, map_location="cpu")["state_dict"], expected, 0, "the trained model's, on disk")
        train(probe.EPOCHS // 2, seed=1, save=path)
        resumed = train(probe.EPOCHS, seed=2, save=path, resume=path)
    require_near(resumed, expected, ROUNDING, "an unbroken run, after a resume")
    return f"it opens on the CPU, and a run {'with' if dropout else 'without'} dropout resumes"


# Collectives come before anything computes here: a TPU or a Gaudi card serves one process at a time.
CHECKS: dict[str, Check] = {
    "parsing": _check_parsing,
    "collectives": _check_collectives,
    "stats": _check_stats,
    **{f"precision {precision}": partial(_check_precision, precision) for precision in PRECISIONS},
    "agreement": _check_agreement,
    "rng": _check_rng,
    "checkpoint": _check_checkpoint,
}


def rank_count(accelerator: Accelerator) -> int:
    return 2 if _accepts(accelerator, 2) else 1


def _devices(accelerator: Accelerator, spec: Any) -> list[torch.device]:
    return accelerator.get_parallel_devices(accelerator.parse_devices(spec))


def _accepts(accelerator: Accelerator, spec: Any) -> bool:
    try:
        accelerator.parse_devices(spec)
    except (ValueError, TypeError):
        return False
    return True


def _set_up(accelerator: Accelerator) -> torch.device:
    device = _devices(accelerator, 1)[0]
    accelerator.setup_device(device)
    return device


def _lacks_rng_state(accelerator: Accelerator, device: torch.device) -> bool:
    return accelerator.get_rng_state(device) is None and not torch.empty(0, device=device).is_cpu


def _seed(accelerator: Accelerator, device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would do the accelerator's work for it.
    accelerator.manual_seed(seed, device)


@contextmanager
def _quiet() -> Iterator[None]:
    log = logging.getLogger("accel")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
