"""Whole-fit time of accel, its peers and hand-written loops, on one device."""

import contextlib
import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import accel
from benchmarks.timing import print_race, race
from benchmarks.workload import LARGE, SMALL, Batch, Workload, final_loss, loader_of, module_for, optimizer_for

OTHER_OPTIMIZERS = ("SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop", "Adafactor")


def train(network: Any, optimizer: Any, batches: Iterable[Batch], backward: Callable[[Tensor], None]) -> None:
    for inputs, labels in batches:
        optimizer.zero_grad()
        backward(cross_entropy(network(inputs), labels))
        optimizer.step()


def plain(network: nn.Module, batches: list[Batch], trainer: accel.Trainer, **options: Any) -> None:
    device, end_step = trainer.strategy.root_device, trainer.accelerator.mark_step
    optimizer = optimizer_for(network.to(device), **options)
    for inputs, labels in batches:
        optimizer.zero_grad()
        cross_entropy(network(inputs.to(device)), labels.to(device)).backward()
        optimizer.step()
        end_step()


def with_trainer(library: Any, network: nn.Module, batches: list[Batch], accelerator: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_epochs": 1, "enable_checkpointing": False, "default_root_dir": folder}
        if library is not accel:  # Lightning's default is TensorBoard where that is installed.
            options["logger"] = library.pytorch.loggers.CSVLogger(folder)
        library.Trainer(accelerator=accelerator, devices=1, **options).fit(
            module_for(library, network), loader_of(batches)
        )


def with_fabric(network: nn.Module, batches: list[Batch], accelerator: str) -> None:
    fabric = _lightning().Fabric(accelerator=accelerator, devices=1)
    train(*fabric.setup(network, optimizer_for(network)), fabric.setup_dataloaders(loader_of(batches)), fabric.backward)


def with_engine(network: nn.Module, batches: list[Batch], accelerator: str) -> None:
    engine = accel.Engine(accelerator=accelerator, devices=1)
    train(*engine.setup(network, optimizer_for(network)), engine.setup_dataloaders(loader_of(batches)), engine.backward)


def with_accelerate(network: nn.Module, batches: list[Batch], accelerator: str) -> None:
    helper = import_module("accelerate").Accelerator(cpu=accelerator == "cpu")
    train(*helper.prepare(network, optimizer_for(network), loader_of(batches)), helper.backward)


def with_lightning(network: nn.Module, batches: list[Batch], accelerator: str) -> None:
    with_trainer(_lightning(), network, batches, accelerator)


def _lightning() -> Any:
    lightning = import_module("lightning")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return lightning


def contenders(accelerator: str) -> dict[str, Callable[[nn.Module, list[Batch]], None]]:
    """A peer is imported only when it runs."""
    trainer = accel.Trainer(accelerator=accelerator, devices=1)
    found: dict[str, Callable[[nn.Module, list[Batch]], None]] = {"plain loop": partial(plain, trainer=trainer)}
    if trainer.accelerator.fuses_adam(trainer.strategy.root_device):
        found["plain loop, fused AdamW"] = partial(plain, trainer=trainer, fused=True)
    found["accel"] = partial(with_trainer, accel, accelerator=accelerator)
    found["accel's Engine"] = partial(with_engine, accelerator=accelerator)
    if find_spec("lightning") and accelerator in ("cpu", "cuda", "mps"):
        found["Lightning"] = partial(with_lightning, accelerator=accelerator)
        found["Fabric"] = partial(with_fabric, accelerator=accelerator)
    if find_spec("accelerate"):
        found["Accelerate"] = partial(with_accelerate, accelerator=accelerator)
    return found


def run_once(fit: Callable[[nn.Module, list[Batch]], None], workload: Workload, batches: list[Batch]) -> float:
    network = workload.network()
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        fit(network, batches)
    return final_loss(network, batches)


def main(accelerator: str, rounds: int) -> None:
    torch.set_num_threads(1)
    everyone = contenders(accelerator)
    races = [(SMALL, list(everyone)), (LARGE, list(everyone))]
    races += [(replace(SMALL, optimizer=name), ["plain loop", "accel"]) for name in OTHER_OPTIMIZERS]
    for workload, names in races:
        batches = workload.batches()
        runs = {name: partial(run_once, everyone[name], workload, batches) for name in names}
        print_race(str(workload), race(runs, rounds), workload.steps)  # type: ignore[arg-type]
