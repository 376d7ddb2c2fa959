"""A config with a `defaults:` list, composed by Hydra. accel reads each file, so that values keep their lines."""

import os
import re
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from accel.config.merge import Flag
from accel.config.parsing import Node, parse_yaml, read_scalar
from accel.config.textfiles import read_text
from accel.errors import MisconfigurationException

# Hydra's logging and sweeps have no part in one run, and their plug-ins need not be installed.
_UNUSED = ("job_logging", "hydra_logging", "launcher", "sweeper", "callbacks")
_UNUSED_GROUP = re.compile(rf"(override +|optional +)*/?(hydra/)?({'|'.join(_UNUSED)})")
_PACKAGE = re.compile(r"\A(?:[ \t]*(?:#.*)?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")


def compose(path: Path, defaults: Node, overrides: Sequence[str]) -> tuple[Node, list[str]]:
    """The composed config with its `hydra` section, and the overrides that chose from its groups."""
    try:
        import hydra
        from hydra.core.global_hydra import GlobalHydra
    except ImportError as error:
        problem = f"a `defaults` list needs Hydra: pip install hydra-core ({error})."
        raise defaults.error(problem) from None
    from omegaconf import OmegaConf

    files = _Files(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # What Hydra and OmegaConf deprecate in each other.
            with hydra.initialize_config_dir(str(path.absolute().parent), job_name=path.stem, version_base=None):
                loader = GlobalHydra.instance().config_loader()
                source = next(type(source) for source in loader.get_sources() if source.scheme() == "file")
                with files.read_by(source):
                    groups = {_group(word) for word in overrides if _is_group(_group(word), loader)}
                    while True:
                        choices = [word for word in overrides if _group(word) in groups]
                        composed = hydra.compose(files.primary, choices, return_hydra_config=True)
                        # A group on `hydra.searchpath` is known only now.
                        if not (more := set(map(_group, overrides)) & set(composed.hydra.runtime.choices) - groups):
                            break
                        groups |= more
    except MisconfigurationException:
        raise
    except Exception as error:  # Hydra's and OmegaConf's errors share no base.
        problem = " ".join(str(error).partition("Config search path:")[0].split())
        raise defaults.error(f"Hydra cannot compose the config: {problem}") from None
    plain: Any = OmegaConf.to_container(composed, enum_to_str=True)
    plain["hydra"] = {key: value for key, value in plain["hydra"].items() if key in ("run", "job", "runtime", "mode")}
    return files.restore(plain, str(path)), choices


def _group(override: str) -> str | None:
    key, equals, value = override.partition("=")
    if isinstance(override, Flag) or "." in key.partition("@")[0] or (equals and read_scalar(value) in (None, False)):
        return None
    return key.lstrip("+~").partition("@")[0]


def _is_group(name: str | None, loader: Any) -> bool:
    return bool(name and ("/" in name or loader.get_group_options(name)))


class _Files:
    """Hands Hydra a token for each value, and puts the value back in the place that composing gave the token."""

    def __init__(self, path: Path) -> None:
        self._path, self.primary = path.absolute(), f"{path.stem}.yaml"  # Hydra knows no other ending.
        self._nodes: dict[str, Node] = {}

    def read_by(self, source_class: Any) -> AbstractContextManager[Any]:
        return patch.multiple(
            source_class,
            is_config=lambda source, config_path: self._file(source, config_path).is_file(),
            load_config=lambda source, config_path: self._load(source, config_path),
        )

    def _file(self, source: Any, name: str) -> Path:
        path = Path(source.path, name if name.endswith(".yaml") else f"{name}.yaml")
        return self._path if path == self._path.with_name(self.primary) else path

    def _load(self, source: Any, name: str) -> Any:
        from hydra.plugins.config_source import ConfigLoadError, ConfigResult
        from omegaconf import OmegaConf

        path = self._file(source, name)
        if not path.exists():
            raise ConfigLoadError(f"{path} does not exist.")
        text = read_text(path, max_megabytes=1)
        node = parse_yaml(text, os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path))
        content = self._content(node, name.startswith("hydra/"))
        package = _PACKAGE.match(text)
        header = {"package": package[1] if package else None}
        return ConfigResult(source.provider, f"file://{source.path}", OmegaConf.create(content), header)

    def restore(self, value: Any, origin: str) -> Node:
        if not isinstance(value, dict | list):
            return self._nodes.get(value) or Node(value, origin)
        node = Node(value, origin)
        children = {key: self.restore(child, origin) for key, child in node.children.items()}
        first = children.get("_target_") or next(iter(children.values()), node)
        return replace(node.with_children(children), origin=first.origin)

    def _content(self, node: Node, is_hydras: bool) -> Any:
        if not isinstance(node.value, dict):
            return {} if node.value is None else self._tokens(node)
        content = {}
        for key, child in node.value.items():
            if key == "defaults" and isinstance(child.value, list):
                content[key] = [_entry(entry) for entry in child.value if not _is_unused(entry, is_hydras)]
            elif key == "hydra" and isinstance(child.value, dict):
                content[key] = self._content(child, True)
            elif not (is_hydras and key in _UNUSED):
                content[key] = child.plain() if is_hydras or key == "defaults" else self._tokens(child)
        return content

    def _tokens(self, node: Node) -> Any:
        if isinstance(node.value, dict | list):
            return node.with_children({key: self._tokens(child) for key, child in node.children.items()}).value
        if node.value is None:
            return None
        is_hydras_to_read = isinstance(node.value, str) and (node.value == "???" or "${" in node.value)
        token = node.value if is_hydras_to_read else f"\0{len(self._nodes)}"
        self._nodes.setdefault(token, node)
        return token


def _entry(node: Node) -> Any:
    """An entry of a defaults list. It names files, so `050` is text."""
    if node.children or node.value is None:
        return node.with_children({key: _entry(child) for key, child in node.children.items()}).value
    return node.text or node.value


def _is_unused(entry: Node, is_hydras: bool) -> bool:
    return any(_UNUSED_GROUP.fullmatch(str(key)) and (is_hydras or "hydra/" in key) for key in entry.children)
