"""A run described in YAML: read, merged, checked, and ready to build."""

import inspect
import os
import secrets
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

import accel
from accel.accelerators.registry import resolve
from accel.callbacks.base import Callback
from accel.config.checking import Checker
from accel.config.merge import SECTIONS, apply_override, interpolate, merge, normalise, referenced_sections
from accel.config.objects import Call, Reference, build, write_down
from accel.config.parsing import Node, parse_yaml, read_scalar
from accel.config.textfiles import read_text
from accel.errors import MisconfigurationException, check_path, did_you_mean
from accel.notices import notice
from accel.randomness import seed_everything
from accel.trainer.arguments import refuse_unknown
from accel.trainer.datamodule import DataModule
from accel.trainer.module import Module
from accel.trainer.trainer import Trainer

SEEDS = 2**32
_ALTERNATIVES = {
    "optimizer": "Make it an argument of the model, and build it in configure_optimizers.",
    "lr_scheduler": "Make it an argument of the model, and build it in configure_optimizers.",
    "defaults": "To combine configs, name them in order: accel fit base.yaml changes.yaml.",
    "seed": "Did you mean 'seed_everything'?",
    "datamodule": "Did you mean 'data'?",
}


class Config:
    """Making one imports the classes that it names and checks their arguments. It builds and writes nothing."""

    def __init__(self, tree: Node, folders: list[Path]) -> None:
        self._tree = tree
        checker = Checker(folders)
        self.seed_everything: int | bool | None = checker.value(
            self._section("seed_everything"), int | bool | None, "seed_everything"
        )
        if not 0 <= (self.seed_everything or 0) < SEEDS:
            raise self._section("seed_everything").error(f"expected 0 to {SEEDS - 1}.", "seed_everything")
        self.ckpt_path: str | None = checker.value(self._section("ckpt_path"), str | None, "ckpt_path")

        trainer = self._section("trainer")
        if not isinstance(trainer.value, dict | None) or "class_path" in trainer.children:
            raise trainer.error("expected the Trainer's arguments, as `name: value` lines.", "trainer")
        self._trainer = checker.call(Reference("Trainer", Trainer), trainer, "trainer")
        known = inspect.signature(Trainer).parameters
        for name, node in self._trainer.node.children.items():
            try:
                refuse_unknown({} if name in known else {name: node.plain()}, known)
            except (TypeError, MisconfigurationException) as error:
                raise node.error(str(error), f"trainer.{name}") from None
        with self.migration():
            self._model = self._class_section("model", Module, checker)
            self._data = self._class_section("data", DataModule, checker)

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
        own = build(self._trainer.arguments.get("callbacks")) or []
        callbacks = [*(own if isinstance(own, list | tuple) else [own]), *more_callbacks]
        return self._trainer.build(callbacks=callbacks, **instead)

    def build_model(self) -> Module:
        if self._model is None:
            raise self._tree.error("there is no model. Add `model: {class_path: my_module.MyModel}`.")
        return self._build(self._model, Module)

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

    def to_yaml(self, *, absolute_paths: bool = False) -> str:
        """The resolved config. With `absolute_paths` it finds its inputs from any folder."""
        ckpt_path = self.ckpt_path
        if absolute_paths and ckpt_path and os.path.exists(ckpt_path):
            ckpt_path = os.path.abspath(ckpt_path)
        sections = {
            "seed_everything": self.seed_everything,
            "trainer": write_down(self._trainer.arguments, absolute_paths=False),  # Its paths are for output.
            "model": write_down(self._model, absolute_paths=absolute_paths),
            "data": write_down(self._data, absolute_paths=absolute_paths),
            "ckpt_path": write_down(ckpt_path, absolute_paths=False),
        }
        return yaml.dump(sections, Dumper=_Dumper, sort_keys=False, width=10**6)

    def _section(self, name: str) -> Node:
        return self._tree.children.get(name, Node(None, self._tree.origin))

    def _class_section(self, name: str, base: type, checker: Checker) -> Call | None:
        node = self._section(name)
        if node.value in (None, {}):
            return None
        if not isinstance(node.value, dict) or "class_path" not in node.value:
            near = [key for key in node.children if did_you_mean(str(key), ["class_path", "_target_"])]
            hint = f" Is {near[0]!r} meant to be 'class_path'?" if near else ""
            raise node.error(f"expected a class_path, such as my_module.MyClass.{hint}", name)
        return checker.value(node, base, name)

    def _build(self, call: Call, base: type) -> Any:
        with self.migration():
            built = call.build()
        if not isinstance(built, base):
            raise call.node.error(f"{call.name} gave a {type(built).__name__}, not an accel.{base.__name__}.", call.key)
        return built


def load_config(sources: Sequence[str | Path], overrides: Sequence[str] = ()) -> Config:
    """Merge files or shipped configs in order, then `key=value` overrides."""
    if not sources:
        raise MisconfigurationException(f"Name a config: a YAML file, or one of {', '.join(_shipped())}.")
    paths = [_locate(str(source), Path()) for source in sources]
    layers = [_read(path) for path in paths]
    fallbacks = [
        (path, layer.value["fallback"]) for path, layer in zip(paths, layers, strict=True) if "fallback" in layer.value
    ]
    has_model = any("class_path" in layer.value["model"].children for layer in layers if "model" in layer.value)
    if fallbacks and not has_model:
        path, name = fallbacks[-1]
        try:
            paths.insert(0, _locate(str(name.plain()), path.parent))
        except MisconfigurationException as error:
            raise name.error(str(error), "fallback") from None
        layers.insert(0, _read(paths[0]))

    tree = Node({}, str(paths[-1]))
    variables: set[Any] = set()
    for layer in layers:
        tree = merge(tree, layer)
        variables |= referenced_sections(layer)
    for override in overrides:
        tree = apply_override(tree, override)
    _refuse_unknown_sections(tree, variables | referenced_sections(tree))

    folders = [path.resolve().parent for path in reversed(paths) if path not in _shipped().values()]
    return Config(interpolate(tree), list(dict.fromkeys([*folders, Path.cwd()])))


def _shipped() -> dict[str, Path]:
    from accel import configs

    return {path.stem: path for path in sorted(Path(configs.__file__).parent.glob("*.yaml"))}


def _locate(source: str, folder: Path) -> Path:
    check_path(source)
    path = folder / os.path.expanduser(source)
    shipped = _shipped()
    name = source.lower().removesuffix(".yaml")
    # A folder or a data file that happens to be called `text` does not hide the shipped config; `./text` names it.
    if source.lower() in shipped or (name in shipped and not os.path.exists(path)):
        return shipped[name]
    if os.path.exists(path):
        return path
    beside = [str(file) for file in path.parent.glob("*.y*ml")] if os.path.isdir(path.parent) else []
    raise MisconfigurationException(
        f"{source} is neither a file nor a shipped config ({', '.join(shipped)})."
        f"{did_you_mean(source, [*shipped, *beside])}"
    )


def _read(path: Path) -> Node:
    node = parse_yaml(read_text(path, max_megabytes=1), str(path))
    if node.value is None:
        notice(f"{path} is empty.")
    elif not isinstance(node.value, dict):
        raise node.error("a config is a mapping with the keys seed_everything, trainer, model and data.")
    return normalise(replace(node, value=node.value or {}))


def _refuse_unknown_sections(tree: Node, variables: set[Any]) -> None:
    for key, node in tree.children.items():
        if key in SECTIONS or key in variables or str(key).startswith("_"):
            continue
        owners = [name for name in SECTIONS if name in tree.children and key in tree.children[name].children]
        if key in inspect.signature(Trainer).parameters:
            owners.append("trainer")
        hint = _ALTERNATIVES.get(key) or (f"Did you mean '{owners[0]}.{key}'?" if owners else "")
        hint = hint or did_you_mean(str(key).lower(), SECTIONS).strip() or f"The keys are {', '.join(SECTIONS)}."
        raise node.error(f"unknown key {key!r}. {hint}")


class _Dumper(yaml.SafeDumper):
    """Quotes whatever text this reader would take for something else, such as `1e-3`."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if read_scalar(text) == text else "'")


_Dumper.add_representer(str, _Dumper.represent_text)
