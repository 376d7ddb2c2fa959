"""A run described in YAML: read, merged, checked, and ready to build."""

import inspect
import os
import secrets
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

import accel
from accel.accelerators.registry import resolve
from accel.callbacks.base import Callback
from accel.checkpoint.credentials import without_url_passwords
from accel.config.checking import Checker
from accel.config.faults import fault_count, gathering, going_on, report
from accel.config.merge import as_class, as_list
from accel.config.names import Reference, import_object
from accel.config.objects import Call, build, write_down
from accel.config.parsing import Node, read_scalar
from accel.config.signatures import parameters_of
from accel.config.sources import read_tree
from accel.errors import MisconfigurationException, did_you_mean
from accel.notices import notice
from accel.randomness import seed_everything
from accel.trainer.arguments import refuse_unknown
from accel.trainer.datamodule import DataModule
from accel.trainer.module import Module
from accel.trainer.trainer import Trainer

SEEDS = 2**32
# Setting these changes the whole process.
_NOT_TRIED = ("deterministic", "benchmark")


class Config:
    """Making one imports the classes that it names and checks their arguments. It builds and writes nothing."""

    def __init__(self, tree: Node, folders: list[Path]) -> None:
        self._tree = tree
        checker = Checker(folders)
        self.seed_everything: int | bool | None = checker.value(
            self._section("seed_everything"), int | bool | None, "seed_everything"
        )
        if not 0 <= (self.seed_everything or 0) < SEEDS:
            report(self._section("seed_everything").error(f"expected 0 to {SEEDS - 1}.", "seed_everything"))
        self.ckpt_path: str | None = checker.value(self._section("ckpt_path"), str | None, "ckpt_path")
        self.switches: dict[str, bool] = {
            name: value
            for name in ("weights_only", "verbose", "return_predictions")
            if (value := checker.value(self._section(name), bool | None, name)) is not None
        }
        """Those arguments of the Trainer's method that the config sets."""
        self._trainer = Call("Trainer", Trainer, {}, self._section("trainer"), "trainer")
        with going_on():
            self._check_trainer(checker)
        self._model = self._data = None
        with going_on(), self.migration():
            self._model = self._class_section("model", Module, checker)
            self._data = self._class_section("data", DataModule, checker)
            self._optimizer = self._optimization_section("optimizer", checker)
            self._scheduler = self._optimization_section("lr_scheduler", checker)
        if fault_count():
            self._try_trainer()

    @property
    def trainer_arguments(self) -> dict[str, Any]:
        return build(self._trainer.arguments)

    @property
    def draws_seed(self) -> bool:
        return self.seed_everything is None or self.seed_everything is True

    def seed(self) -> None:
        """Seed every generator. A config without a seed draws one, and keeps it."""
        if self.draws_seed:
            self.seed_everything = secrets.randbelow(SEEDS)
        if self.seed_everything is not False:
            seed_everything(self.seed_everything, verbose=False)

    def build_trainer(self, *more_callbacks: Callback, **instead: Any) -> Trainer:
        with gathering():
            try:
                own = build(self._trainer.arguments.get("callbacks")) or []
                callbacks = [*(own if isinstance(own, list | tuple) else [own]), *more_callbacks]
                trainer = self._trainer.build(callbacks=callbacks, **instead)
            except MisconfigurationException as error:
                report(error)
                self._try_trainer(**instead)
        return trainer

    def build_model(self) -> Module:
        if self._model is None:
            raise self._tree.error("there is no model. Add `model: {class_path: my_module.MyModel}`.")
        model = self._build(self._model, Module)
        if self._optimizer:
            from accel.compat.cli_optimizers import ConfiguredOptimizers

            if type(model).configure_optimizers is not Module.configure_optimizers:
                notice(f"The config's `optimizer` takes the place of {type(model).__name__}.configure_optimizers.")
            makers = [
                call and partial(call.call, **build(call.arguments)) for call in (self._optimizer, self._scheduler)
            ]
            model.configure_optimizers = ConfiguredOptimizers(model, *makers)  # type: ignore[arg-type]
        return model

    def build_data(self) -> DataModule | None:
        return self._build(self._data, DataModule) if self._data else None

    def migration(self) -> AbstractContextManager[Any]:
        """With `trainer.migrate`, CUDA code needs the rules already while it is imported and built."""
        if not self._trainer.arguments.get("migrate"):
            return nullcontext()
        try:
            return accel.migrate(to=resolve(build(self._trainer.arguments.get("accelerator", "auto"))))
        except MisconfigurationException as error:
            raise self._trainer.node.error(str(error), "trainer") from error

    def to_yaml(self, *, absolute_paths: bool = False, url_passwords: bool = False) -> str:
        """The resolved config. With `absolute_paths` it finds its inputs from any folder."""
        ckpt_path = self.ckpt_path
        if absolute_paths and ckpt_path and os.path.exists(ckpt_path):
            ckpt_path = os.path.abspath(ckpt_path)
        trainer = write_down(self._trainer.arguments, absolute_paths=False)  # Its paths are for output.
        optional = {"optimizer": self._optimizer, "lr_scheduler": self._scheduler}
        sections = {
            "seed_everything": self.seed_everything,
            "trainer": trainer if self._trainer.target is Trainer else {"class_path": self._trainer.name, **trainer},
            "model": write_down(self._model, absolute_paths=absolute_paths),
            "data": write_down(self._data, absolute_paths=absolute_paths),
            **{name: write_down(call, absolute_paths=False) for name, call in optional.items() if call},
            "ckpt_path": write_down(ckpt_path, absolute_paths=False),
            **self.switches,
        }
        text = yaml.dump(sections, Dumper=_Dumper, sort_keys=False, width=10**6)
        return text if url_passwords else without_url_passwords(text)

    def _section(self, name: str) -> Node:
        return self._tree.children.get(name, Node(None, self._tree.origin))

    def _check_trainer(self, checker: Checker) -> None:
        node = _without_needless_plugins(self._section("trainer"))
        if node.failed:
            return
        if not isinstance(node.value, dict | None):
            raise node.error("expected the Trainer's arguments, as `name: value` lines.", "trainer")
        reference = Reference("Trainer", Trainer)
        if "class_path" in node.children:
            with going_on():
                named = import_object(node.children["class_path"], "trainer.class_path", checker.folders)
                if not (inspect.isclass(named.target) and issubclass(named.target, Trainer)):
                    raise node.error(f"expected a Trainer, which {named.name} is not.", "trainer")
                reference = named
        self._trainer = checker.call(reference, node, "trainer")
        known, _ = parameters_of(reference.target)
        for name, child in self._trainer.node.children.items():
            try:
                refuse_unknown({} if name in known else {name: child.plain()}, known)
            except (TypeError, MisconfigurationException) as error:
                report(child.error(str(error), f"trainer.{name}"))

    def _try_trainer(self, **instead: Any) -> None:
        """Report each value that the Trainer or one of accel's callbacks rejects. A constructor stops at the first."""
        call, known = self._trainer, inspect.signature(Trainer).parameters
        callbacks = call.arguments.get("callbacks")
        for callback in callbacks if isinstance(callbacks, list) else [callbacks]:
            if isinstance(callback, Call) and callback.name.startswith("accel.") and callback.is_sound:
                with going_on():
                    callback.build()
        plain = {
            name: value
            for name, value in (call.arguments | instead).items()
            if isinstance(value, str | int | float) and name in known and name not in _NOT_TRIED
        }
        while True:
            call = replace(
                call,
                target=Trainer,
                node=replace(
                    call.node, value={name: node for name, node in call.node.children.items() if name in plain}
                ),
            )
            try:
                call.call(**plain)
                return
            except MisconfigurationException as error:
                report(error)
                if (culprit := call.culprit(str(error.__cause__))) is None:
                    return
                del plain[culprit]
                if culprit == "accelerator":  # The others were meant for that one.
                    plain = {name: value for name, value in plain.items() if name not in ("devices", "strategy")}

    def _class_section(self, name: str, base: type, checker: Checker) -> Call | None:
        node = self._section(name)
        return checker.value(node, base, name) if _names_a_class(node, name, "my_module.MyClass") else None

    def _optimization_section(self, name: str, checker: Checker) -> Call | None:
        node = as_class(self._section(name))
        if not _names_a_class(node, name, "torch.optim.AdamW" if name == "optimizer" else "CosineAnnealingLR"):
            return None
        with going_on():
            if name == "lr_scheduler" and self._section("optimizer").value in (None, {}):
                report(node.error("this needs a top-level `optimizer` beside it. Add one, or remove this.", name))
            reference = import_object(node.value["class_path"], f"{name}.class_path", checker.folders)
            if reference.target is torch.optim.lr_scheduler.ReduceLROnPlateau:  # It needs a `monitor`.
                reference = import_object(Node("ReduceLROnPlateau", node.origin), name, [])
            arguments = {key: child for key, child in node.value.items() if key != "_partial_"}
            return checker.call(reference, replace(node, value=arguments), name, later=1)
        return None

    def _build(self, call: Call, base: type) -> Any:
        with self.migration():
            built = call.build()
        if not isinstance(built, base):
            raise call.node.error(f"{call.name} gave a {type(built).__name__}, not an accel.{base.__name__}.", call.key)
        return built


def load_config(sources: Sequence[str | Path], overrides: Sequence[str] = (), stage: str = "fit") -> Config:
    """Merge files or shipped configs in order, then `key=value` overrides. One error names every fault."""
    with gathering():
        config = Config(*read_tree(sources, overrides, stage))
    return config


def _names_a_class(node: Node, key: str, example: str) -> bool:
    """Whether a section has a class. One that has only arguments is reported."""
    if node.value in (None, {}) or node.failed:
        return False
    if "class_path" not in node.children:
        near = [name for name in node.children if did_you_mean(str(name), ["class_path", "_target_"])]
        hint = f"Is {near[0]!r} meant to be 'class_path'?" if near else f"Or add --{key} {example} to the command."
        report(node.error(f"expected a class_path, such as {example}. {hint}", key))
    return "class_path" in node.children


def _without_needless_plugins(trainer: Node) -> Node:
    from accel.compat.class_paths import why_needless

    if not (plugins := trainer.children.get("plugins")):
        return trainer
    kept, remaining = [], as_list(plugins)[::-1]
    while remaining:
        plugin = remaining.pop()
        name = str(plugin.children.get("class_path", plugin).value)
        if reason := why_needless(name):
            notice(f"{plugin.origin}: {name} is left out, because {reason}.")
            remaining += as_list(plugin.children.get("checkpoint_io"))  # What it wraps stays.
        else:
            kept.append(plugin)
    if kept == as_list(plugins):
        return trainer
    return replace(trainer, value=trainer.value | {"plugins": replace(plugins, value=kept or None)})


class _Dumper(yaml.SafeDumper):
    """Quotes whatever text this reader would take for something else, such as `1e-3`."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if read_scalar(text) == text else "'")


_Dumper.add_representer(str, _Dumper.represent_text)
