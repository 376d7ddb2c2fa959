"""What the hardware checks run on the device, each in a process of its own. They measure, and judge nothing."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from accel.accelerators import Accelerator
from accel.callbacks import LambdaCallback
from accel.testing import probe
from accel.trainer.module import Module

_WARM_UP, _ROUNDS = 3, 3
_QUICK_PRODUCT = 0.003  # Seconds, which is about 0.7 TFLOPS.
_COPIES, _COPY_SIZE = 24, 2**20


class Stack(Module):
    """Eight square layers, and one batch that is half as long as they are wide."""

    def __init__(self, width: int = 1024, batches: int = 2, foreach: bool | None = None) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(width, width), nn.GELU())))
        self.width, self.batches, self.foreach = width, batches, foreach

    def training_step(self, batch: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.layers(batch), batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), foreach=self.foreach)

    def train_dataloader(self) -> DataLoader:
        batches: Any = [torch.randn(self.width // 2, self.width)] * self.batches
        return DataLoader(batches, batch_size=None)


def compiled_weights(accelerator: Accelerator) -> tuple[dict[str, Tensor], str | None, list[str]]:
    """The weights after training with `compile="step"`, the backend, and where the Plan fell short of that."""
    model, trainer = probe.Probe(), probe.trainer(accelerator, compile="step")
    trainer.fit(model, probe.loader())
    changes = [str(change) for change in trainer.plan.changes if change.requested == "step"]
    return model.weights(), trainer.plan.compile_backend, changes


def memory_growth(accelerator: Accelerator, foreach: bool | None) -> tuple[int, bool] | None:
    """The most bytes that training a `Stack` added, and whether the device's own peak says so."""
    trainer = probe.trainer(accelerator, max_epochs=1)
    trainer.fit(Stack(64, foreach=foreach))  # Libraries load and take their workspaces, which no estimate counts.
    device = trainer.strategy.root_device
    if (before := accelerator.get_device_stats(device).get("memory_used")) is None:
        return None
    samples: list[int] = []

    def sample(*unused: Any) -> None:
        accelerator.synchronize(device)
        samples.append(accelerator.get_device_stats(device)["memory_used"])

    hooks = dict.fromkeys(("on_before_backward", "on_before_optimizer_step", "on_train_batch_end"), sample)
    probe.trainer(accelerator, max_epochs=1, callbacks=[LambdaCallback(**hooks)]).fit(Stack(foreach=foreach))
    peak = accelerator.get_device_stats(device).get("memory_peak")
    return max(peak or 0, *samples) - before, peak is not None


def step_times(accelerator: Accelerator, steps: int) -> tuple[float, float]:
    """The seconds for a step in the Trainer and in a plain loop: the best of some rounds, taken in turns."""
    device = probe.trainer(accelerator).strategy.root_device
    accelerator.setup_device(device)
    width = _width_for(accelerator, device)

    def timed(loop: Callable[[Stack, Callable[[int], None]], None]) -> float:
        marks = []

        def after_step(index: int) -> None:
            if index + 1 in (_WARM_UP, _WARM_UP + steps):
                accelerator.synchronize(device)
                marks.append(time.perf_counter())

        loop(Stack(width, _WARM_UP + steps), after_step)
        return (marks[1] - marks[0]) / steps

    def in_trainer(model: Stack, after_step: Callable[[int], None]) -> None:
        callback = LambdaCallback(on_train_batch_end=lambda trainer, module, outputs, batch, index: after_step(index))
        probe.trainer(accelerator, max_epochs=1, callbacks=[callback]).fit(model)

    def plainly(model: Stack, after_step: Callable[[int], None]) -> None:
        optimizer = model.to(device).configure_optimizers()
        for index, batch in enumerate(model.train_dataloader()):
            optimizer.zero_grad()
            model.training_step(batch.to(device)).backward()
            accelerator.mark_step()
            optimizer.step()
            accelerator.mark_step()
            after_step(index)

    ours, plain = zip(*((timed(in_trainer), timed(plainly)) for _ in range(_ROUNDS)), strict=True)
    return min(ours), min(plain)


class _MovesItself(list):
    def to(self, device: torch.device) -> list[Tensor]:
        return [tensor.to(device) for tensor in self]


def copy_faults(accelerator: Accelerator) -> tuple[int, int, bool]:
    """How many batches were copied, how many arrived wrong, and whether a wait of the host's would have raised."""
    strategy = probe.trainer(accelerator).strategy
    strategy.setup_environment()
    device = strategy.root_device
    width = 4 * _width_for(accelerator, device)
    busy, misses = torch.zeros(width, width, device=device), []
    with _refusing_waits(device) as refuses:
        for index in range(_COPIES):
            kind = _MovesItself if index % 2 else list
            (moved,) = strategy.batch_to_device(kind([torch.full((_COPY_SIZE,), index + 1.0)]))
            # Half are read at once, which could be before they arrive. The others are read behind other work, by
            # when the next copy could have been given their memory.
            for _ in range(2 * (index % 4 > 1)):
                busy = busy @ busy
            misses.append((moved != index + 1).any())
            del moved
    return _COPIES, int(torch.stack(misses).sum()), refuses


@contextmanager
def _refusing_waits(device: torch.device) -> Iterator[bool]:
    set_mode = getattr(getattr(torch, device.type), "set_sync_debug_mode", None)
    if set_mode:
        set_mode("error")
    try:
        yield set_mode is not None
    finally:
        if set_mode:
            set_mode("default")


def _width_for(accelerator: Accelerator, device: torch.device) -> int:
    """Enough work to keep a card busy, and less on a slow device, such as a CPU or XLA's stand-in for a TPU."""
    if accelerator.simulated:
        return 128
    matrix, seconds = torch.zeros(1024, 1024).to(device), []
    for _ in range(4):  # The first may compile.
        start = time.perf_counter()
        matrix = matrix @ matrix
        accelerator.synchronize(device)
        seconds.append(time.perf_counter() - start)
    return 1024 if min(seconds) < _QUICK_PRODUCT else 256
