"""Short runs of the user's program that leave no trace."""

import copy
import gc
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from accel import internals
from accel.callbacks import Callback
from accel.data.generators import generators_in, get_state, parts_of, set_state
from accel.data.loader_state import LoaderState
from accel.data.loaders import flatten
from accel.data.samplers import is_stateful
from accel.errors import MisconfigurationException
from accel.loggers.base import Logger, Silent
from accel.trainer.arguments import check_not_running
from accel.trainer.calls import overrides
from accel.trainer.datamodule import DataModule
from accel.trainer.hooks import DataHooks
from accel.trainer.module import Module
from accel.trainer.run_state import RunState
from accel.trainer.states import TrainerState
from accel.trainer.trainer import Trainer
from accel.tuner.backup import Backup


class Trials:
    """Each trial runs on a Trainer of its own, with the user's settings and hardware, and without their callbacks."""

    def __init__(self, trainer: Trainer, model: Any, datamodule: DataModule | None) -> None:
        check_not_running(trainer, "Tuner")
        self.module, _ = internals.uncompiled(model)
        if not isinstance(self.module, Module):
            raise TypeError(f"The Tuner needs a subclass of accel.Module, not a {type(model).__name__}.")
        self._trainer, self.datamodule = trainer, datamodule
        trainer.run_state.engine.start()
        trainer.run_state.engine.show_plan()
        self._engine = copy.copy(trainer.run_state.engine)
        self._backup = Backup(self.module)

    @contextmanager
    def trial(self, callbacks: list[Callback], *loaders: Any) -> Iterator[tuple[Trainer, Module]]:
        """The Trainer and the model to run. Afterwards the model, the generators and the loaders are as before."""
        strategy, generators = self._trainer.strategy, self._engine.generators
        with ExitStack() as stack:
            stack.callback(gc.collect)  # A run's objects refer to each other, and hold the optimizer's state.
            stack.callback(generators.load_state_dict, generators.state_dict())
            stack.callback(setattr, strategy, "lightning_module", strategy.lightning_module)
            stack.callback(self._backup.restore)
            for generator in generators_in(parts_of((self.module, self.datamodule))).values():
                stack.callback(set_state, generator, get_state(generator))
            if self.datamodule is not None:
                stack.callback(setattr, self.datamodule, "trainer", self.datamodule.trainer)
            trainer = self._make_trainer(callbacks)
            stack.callback(vars(trainer).clear)  # The caller's variable must not keep the device's memory.
            stack.callback(vars(self._engine).pop, "step", None)
            module = self.module
            if strategy.sharded and not strategy.has_sharded(module):  # torch cannot take sharding back.
                module = copy.deepcopy(module, {id(self._trainer): self._trainer})
            vars(module)["configure_callbacks"] = list
            for split in ("train", "val", "test", "predict"):
                for owner in (module, self.datamodule):
                    if overrides(owner, f"{split}_dataloader", DataHooks):
                        _watch_loaders(owner, f"{split}_dataloader", stack)
            for given in loaders:
                _check_readable_twice(given)
                _rewind_afterwards(given, stack)
            yield trainer, module

    def _make_trainer(self, callbacks: list[Callback]) -> Trainer:
        trainer, run = copy.copy(self._trainer), self._trainer.run_state
        trainer.state, trainer.callbacks, trainer.datamodule = TrainerState(), callbacks, self.datamodule
        trainer.optimizers, trainer.lr_scheduler_configs = [], []
        trainer.loggers = [_NoLogger()] if trainer.loggers else []
        trainer.run_state = RunState(
            trainer, self._engine, None, run.inference_mode, run.use_distributed_sampler, False, run.migrate
        )
        trainer.ckpt_path = trainer.min_epochs = trainer.min_steps = None
        trainer.num_sanity_val_steps, trainer.val_check_interval, trainer.check_val_every_n_epoch = 0, 1.0, 1
        trainer.fast_dev_run = True  # A signal must not save a trial as the run to resume.
        if trainer.max_epochs is None and trainer.max_steps == -1:
            trainer.max_epochs = 1
        return trainer


class StopAfter(Callback):
    """Sets the run's length late, since `configure_optimizers` may build a schedule from the real one."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        trainer.max_steps, trainer.max_epochs = self.steps, -1
        if pl_module.automatic_optimization:
            trainer.lr_scheduler_configs = []


def _watch_loaders(owner: Any, hook: str, stack: ExitStack) -> None:
    """A hook may give the same loader or sampler again in the real run."""
    method, own = getattr(owner, hook), vars(owner).get(hook)

    def watched() -> Any:
        _rewind_afterwards(loaders := method(), stack)
        return loaders

    vars(owner)[hook] = watched
    stack.callback(lambda: vars(owner).update({hook: own}) if own else vars(owner).pop(hook, None))


def _rewind_afterwards(loaders: Any, stack: ExitStack) -> None:
    for loader in flatten(loaders) if loaders is not None else ():
        state, dataset = LoaderState(loader), getattr(loader, "dataset", None)
        stack.callback(_rewind, state, state.snapshot())
        if dataset is not None and is_stateful(dataset):
            stack.callback(dataset.load_state_dict, copy.deepcopy(dataset.state_dict()))


def _rewind(state: LoaderState, first: dict[str, Any]) -> None:
    state.snapshot()  # This finds the attributes that have changed.
    state.restore(state.completed(first))


def _check_readable_twice(loaders: Any) -> None:
    if any(isinstance(loader, Iterator) for loader in flatten(loaders)):
        raise MisconfigurationException(
            "The Tuner would use up the batches of this iterator. Pass a DataLoader, or anything that starts over."
        )


class _NoLogger(Logger):
    """For a module that writes to `self.logger` itself."""

    name = version = None
    experiment = Silent()

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        pass

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self.experiment, name)  # Such as W&B's `log_image`.
