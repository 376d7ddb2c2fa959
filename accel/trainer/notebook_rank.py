"""A rank that a notebook's kernel has started, and what passes between the two."""

import linecache
import numbers
import os
import pickle
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from accel.callbacks import notebook
from accel.checkpoint.atomic import replacing
from accel.checkpoint.context import context
from accel.checkpoint.weights import gathered, load_weights, plain_name, plain_parameters, plain_state_dict
from accel.data import generators
from accel.distributed.cluster import detect_cluster
from accel.distributed.supervisor import end_process
from accel.engine.fusion import portable_state
from accel.engine.optimizer_state import parameter_names, restore_optimizer
from accel.engine.precision import Precision
from accel.hyperparameters import AttributeDict
from accel.loggers import Logger
from accel.randomness import get_host_state, set_host_state
from accel.trainer.run import run
from accel.trainer.run_state import RunState

REQUEST, OUTCOME, ERROR = "request", "outcome", "error"
_SOURCE = "the devices' processes"
_MODULES_OWN = set(vars(nn.Module())) - {"training"}


def process_settings() -> dict[str, Any]:
    """What a script would have set on every rank, by running there."""
    return {
        "seed": torch.initial_seed(),
        "rng": get_host_state(),
        "dtype": torch.get_default_dtype(),
        "matmul": torch.get_float32_matmul_precision(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "cudnn": {name: getattr(torch.backends.cudnn, name) for name in ("benchmark", "deterministic", "allow_tf32")},
    }


def _apply_settings(settings: dict[str, Any]) -> None:
    torch.manual_seed(settings["seed"])
    set_host_state(settings["rng"])
    torch.set_default_dtype(settings["dtype"])
    if settings["matmul"] != torch.get_float32_matmul_precision():
        torch.set_float32_matmul_precision(settings["matmul"])
    if settings["deterministic"]:
        torch.use_deterministic_algorithms(True, warn_only=settings["warn_only"])
    for name, value in settings["cudnn"].items():
        if getattr(torch.backends.cudnn, name) != value:
            setattr(torch.backends.cudnn, name, value)


def main(folder: str) -> None:
    """The program of each rank. Rank 0 starts the others, as in any script."""
    cluster = detect_cluster()
    if cluster is None:
        threading.Thread(target=_end_with_kernel, name="accel-kernel", daemon=True).start()
    notebook.is_started_by_kernel = True
    with Path(folder, REQUEST).open("rb") as file:
        settings, cells = pickle.load(file)
        linecache.cache.update(cells)
        unpickler = pickle.Unpickler(file)
        state, state.data, state.hooks, arguments = unpickler.load()
        definitions, stateful = unpickler.load()
        vars(sys.modules["__main__"]).update(definitions)
    _apply_settings(settings)
    for owner in (state.module, state.trainer.datamodule):
        if owner is not None:
            owner.trainer = state.trainer
    strategy = state.strategy  # In the kernel it had rank 0's place.
    strategy.assign_devices(strategy.accelerator, strategy.parsed_devices, strategy.parallel_devices, 1, cluster)
    context.use(strategy)
    try:
        result = run(state, *arguments)
    except SystemExit as error:
        if state.fit and state.fit.flags.signalled and error.code == 128 + state.fit.flags.signals.received:
            _write_outcome(state, stateful, None, Path(folder, OUTCOME))
        raise
    except Exception as error:
        if cluster is None:
            with suppress(Exception):
                Path(folder, ERROR).write_bytes(pickle.dumps(error))
        raise
    _write_outcome(state, stateful, result, Path(folder, OUTCOME))


def _end_with_kernel() -> None:
    while os.read(0, 1):  # The kernel writes nothing, and the pipe closes when it ends.
        pass
    end_process(1, owns_store="ACCEL_STORE_FOLDER" in os.environ)


def _owners(state: RunState) -> dict[Any, Any]:
    """The objects whose attributes come back, by names that both sides know."""
    trainer = state.trainer
    owners: dict[Any, Any] = {plain_name(name): layer for name, layer in state.module.named_modules()}
    owners |= dict(enumerate([trainer, *trainer.callbacks, *trainer.loggers]))
    return owners


def has_state(value: Any) -> bool:
    """Whether the next run may go on from this object's state, as when `configure_optimizers` returns it again."""
    return isinstance(value, Optimizer | LRScheduler) or generators.is_generator(value)


def _state_of(value: Any, parameters: dict[str, Tensor]) -> Any:
    if isinstance(value, Optimizer):
        return portable_state(value), parameter_names(value, parameters)
    return value.state_dict() if isinstance(value, LRScheduler) else generators.get_state(value)


def _load_state(value: Any, saved: Any, parameters: dict[str, Tensor]) -> None:
    if isinstance(value, Optimizer):
        restore_optimizer(value, saved[0], saved[1], parameters, _SOURCE)
    elif isinstance(value, LRScheduler):
        value.load_state_dict(saved)
    else:
        generators.set_state(value, saved)


def _write_outcome(state: RunState, stateful: list[Any], result: Any, path: Path) -> None:
    """All ranks call this together."""
    trainer, parameters = state.trainer, plain_parameters(state.module)
    states = [_state_of(value, parameters) for value in stateful]
    weights, states = gathered([plain_state_dict(state.module), states], keep=trainer.is_global_zero)
    if not trainer.is_global_zero:
        return
    attributes = {
        key: {name: value for name, value in vars(owner).items() if name not in _MODULES_OWN and _is_data(value)}
        for key, owner in _owners(state).items()
    }
    outcome = {
        "weights": weights,
        "states": states,
        "trainable": {name: each.requires_grad for name, each in parameters.items()},
        "attributes": attributes,
        "progress": vars(state.progress),
        "metrics": (state.metrics.state_dict(), trainer.logged_metrics, trainer.progress_bar_metrics),
        "run": (trainer.state.status, state.loaded_from, get_host_state()),
        "result": result,
    }
    with replacing(path, "wb", durable=False) as file:
        _Pickler(file).dump(outcome)


class _Pickler(pickle.Pickler):
    """Tensors go to the CPU."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and (value.requires_grad or not value.is_cpu):
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _is_data(value: Any, parents: tuple[int, ...] = ()) -> bool:
    """Numbers, text, paths, arrays and tensors, containers of those, and a logger's record of its file."""
    if type(value).__module__.startswith("accel.loggers.") and not isinstance(value, Logger):
        value = vars(value)
    if type(value) in (dict, list, tuple, set, OrderedDict, deque, AttributeDict, Counter) or (
        type(value) is defaultdict and value.default_factory in (list, dict, set, int, float)
    ):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return id(value) not in parents and all(_is_data(item, (*parents, id(value))) for item in items)
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return value is None or type(value) is Tensor or isinstance(value, (numbers.Number, str, bytes, PurePath))


def take_outcome(state: RunState, stateful: list[Any], path: Path) -> Any:
    """Make the kernel's objects what rank 0's were at the end. Returns the run's result."""
    with path.open("rb") as file:
        outcome = pickle.load(file)
    trainer, module = state.trainer, state.module
    if outcome["weights"].keys() != plain_state_dict(module).keys():  # The ranks built layers that the kernel lacks.
        for owner in (trainer.datamodule, module):
            if owner is not None:
                owner.setup(trainer.state.fn or "")
        module.configure_model()
    Precision(trainer.precision, trainer.accelerator, torch.device("cpu"), lambda change: None).convert_module(module)
    load_weights(module, outcome["weights"], True, _SOURCE)
    for name, parameter in plain_parameters(module).items():
        parameter.requires_grad_(outcome["trainable"][name])
    for value, saved in zip(stateful, outcome["states"], strict=True):
        _load_state(value, saved, plain_parameters(module))
    for key, owner in _owners(state).items():
        for name, value in outcome["attributes"].get(key, {}).items():
            _assign(owner, name, value)
    vars(state.progress).update(outcome["progress"])
    shared, logged, bar = outcome["metrics"]
    state.metrics.load_state_dict(shared)
    state.metrics.logged, state.metrics.bar = logged, bar
    trainer.state.status, state.loaded_from, rng = outcome["run"]
    set_host_state(rng)
    return outcome["result"]


def _assign(owner: Any, name: str, value: Any) -> None:
    """A list or dict is filled in place, since a cell may know it by another name."""
    old = vars(owner).get(name)
    if type(old) is type(value) and isinstance(old, list):
        old[:] = value
    elif type(old) is type(value) and isinstance(old, dict):
        old.clear()
        old.update(value)
    else:
        vars(owner)[name] = value
