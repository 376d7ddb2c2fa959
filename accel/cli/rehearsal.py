"""What `check` and `export` share: a config's model and batches on the CPU, set up as for a run that never starts."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from typing import Any

from accel import strategies
from accel.checkpoint.files import read_checkpoint
from accel.checkpoint.frozen import check_frozen
from accel.checkpoint.loading import with_shards
from accel.checkpoint.materialize import materialize, note_values
from accel.checkpoint.piecewise import load_piecewise
from accel.checkpoint.storage import any_path
from accel.cli.common import config_from
from accel.config.loading import Config
from accel.engine.precision import Precision, parse_precision
from accel.errors import CheckpointError, MisconfigurationException
from accel.notices import notice
from accel.trainer.calls import overrides
from accel.trainer.finding import apply_storage_options, locate
from accel.trainer.module import Module
from accel.trainer.restoring import restore_model
from accel.trainer.run import call_everywhere, call_setup_hooks

# The config may well ask for eight cards that this machine lacks.
_ON_ONE_CPU = ["trainer.accelerator=cpu", "trainer.devices=1", "trainer.num_nodes=1"]
_STAGES = {"train": "fit", "val": "validate", "test": "test", "predict": "predict"}


class Rehearsal:
    def __init__(self, config: Config, undo: ExitStack, only_weights: bool) -> None:
        """`only_weights` is for a model that will not run: it keeps the run's precision, and empty tensors stay so."""
        config.seed()
        self.config, self._undo, self._only_weights = config, undo, only_weights
        strategy = _on_one_rank(config.trainer_arguments.get("strategy", "auto")) if only_weights else "auto"
        self._trainer = trainer = config.build_trainer(strategy=strategy)
        self.model = config.build_model()
        trainer.run_state.attach("predict", self.model, config.build_data(), predict=None)
        split = next(filter(trainer.run_state.data.has, _STAGES), None)
        if split is None:
            raise MisconfigurationException(
                "The config has no data to take a batch from. Add a `data` section, or give the model a "
                "`train_dataloader`."
            )
        self._split = split
        setattr(trainer, f"limit_{split}_batches", 1.0)

    def set_up(self, checkpoint: str | None = None) -> None:
        trainer, only_weights = self._trainer, self._only_weights
        path = None if checkpoint is None else self._find(checkpoint)
        trainer.callbacks, trainer.loggers = [], []  # They knew where checkpoints are. From here on they might write.
        engine = trainer.run_state.engine
        trainer.strategy.setup_environment()
        device, asked = trainer.strategy.root_device, parse_precision(self.config.trainer_arguments.get("precision"))
        precision = asked if only_weights and asked.endswith("-true") else "32-true"
        engine.precision = Precision(precision, trainer.accelerator, device, engine.announce)
        trainer.state.fn = _STAGES[self._split]
        call_setup_hooks(trainer.run_state)
        self._undo.callback(call_everywhere, trainer.run_state, "teardown")
        self._undo.callback(trainer.run_state.data.close)
        note_values(self.model)
        engine.precision.convert_module(self.model)
        if path is not None:
            self._load(path)
        if not only_weights:
            materialize(self.model, device)

    def batches(self, count: int) -> list[Any]:
        """The first batches of the training data, or of the first split that there is."""
        batches = []
        transfer = self._trainer.run_state.data.transfer()
        for stream in self._trainer.run_state.data.streams(self._split)[:1]:
            stream.begin(0)
            with closing(stream.batches(most=count)) as rounds:
                batches = [transfer(each.batch, 0) for each in rounds]
        if not batches:
            raise MisconfigurationException(f"The config's {self._split}_dataloader gives no batch.")
        return batches

    def _find(self, checkpoint: str) -> str:
        apply_storage_options(self._trainer, checkpoint)
        path = locate(self._trainer, "last" if checkpoint.lower() == "last" else os.path.expanduser(checkpoint))
        if not any_path(path).exists():
            raise MisconfigurationException(
                f"{path} does not exist. Give a checkpoint's path, or `last` for the newest."
            )
        return str(path)

    def _load(self, path: str) -> None:
        notice(f"Loading {path}")
        contents = read_checkpoint(path, mmap=self._only_weights)
        has_hook = any(overrides(self.model, name, Module) for name in ("on_load_checkpoint", "load_state_dict"))
        if has_hook or not self._only_weights or not load_piecewise(self.model, contents, path):
            self._load_whole(with_shards(contents, path, {}), path)
        check_frozen(self.model, contents, path)

    def _load_whole(self, contents: dict[str, Any], path: str) -> None:
        try:
            restore_model(self._trainer.run_state, {**contents, "callbacks": {}})
        except (RuntimeError, KeyError) as error:
            raise CheckpointError(
                f"{path} does not fit the config's model. Use the config of the run that saved it. {error}"
            ) from error


def _on_one_rank(strategy: Any) -> Any:
    """A module that shards itself in `configure_model` needs a process group and a mesh, if only of one rank."""
    name = strategy.strip().lower() if isinstance(strategy, str) else ""
    if name == "model_parallel" or isinstance(strategy, strategies.ModelParallelStrategy):
        return strategies.ModelParallelStrategy(1, 1)
    return "fsdp" if name.startswith("fsdp") or getattr(strategy, "sharded", False) else "auto"


@contextmanager
def rehearse(args: argparse.Namespace, *changes: str, only_weights: bool = False) -> Iterator[Rehearsal]:
    with redirect_stdout(sys.stderr):  # What the user's own code prints must not spoil the report.
        changes = changes if only_weights else ("trainer.strategy=auto", *changes)
        config = config_from(argparse.Namespace(configs=[*args.configs, *_ON_ONE_CPU, *changes]))
        with config.migration(), ExitStack() as undo:
            yield Rehearsal(config, undo, only_weights)
