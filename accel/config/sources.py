"""From files, shipped names and overrides to one resolved tree."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from accel.config import hydra_runtime, layout
from accel.config.faults import going_on
from accel.config.merge import IN_OWN_FILES, Flag, KeyPath, apply_override, interpolate, merge, normalise, references
from accel.config.parsing import Node, parse_yaml
from accel.config.textfiles import read_text
from accel.errors import MisconfigurationException, check_path, did_you_mean
from accel.notices import notice

_STAGES = ("fit", "validate", "test", "predict")


def read_tree(sources: Sequence[str | Path], overrides: Sequence[str], stage: str) -> tuple[Node, list[Path]]:
    """accel's sections, and the folders to import from. A `Flag` among `sources` applies in its place."""
    if all(isinstance(source, Flag) for source in sources):
        if not any(isinstance(word, Flag) for word in (*sources, *overrides)):
            raise MisconfigurationException(f"Name a config: a YAML file, or one of {', '.join(_shipped())}.")
        paths = []
    else:
        paths = [_locate(str(source), Path()) for source in sources if not isinstance(source, Flag)]
    layers, chosen = [], []
    for path in paths:
        node = _parse(path)
        if "defaults" in node.value and isinstance(node.value["defaults"].value, list):
            from accel.config.composition import compose

            node, choices = compose(path, node.value["defaults"], overrides)
            chosen += choices
        layers.append(_layer(node, path, stage))
    remaining = iter(layers)
    steps: list[Node | str] = [source if isinstance(source, Flag) else next(remaining) for source in sources]
    steps += [override for override in overrides if override not in chosen]
    if fallback := _fallback(paths, layers):
        paths.insert(0, fallback)
        steps.insert(0, _layer(_parse(fallback), fallback, stage))

    tree = Node({}, str(paths[-1]) if paths else "command line")
    referred: set[KeyPath] = set()
    for step in steps:
        with going_on():
            tree = merge(tree, step) if isinstance(step, Node) else _with_files(apply_override(tree, step), Path())
            referred |= references(step) if isinstance(step, Node) else set()
    referred |= references(tree)
    is_hydras = "hydra" in tree.value or _has_target(tree)
    added = {word.lstrip("+").partition("=")[0].partition(".")[0] for word in overrides if word.startswith("+")}
    keys = layout.accels_keys(tree, referred, is_hydras, added.union(*(layer.value for layer in layers)))

    own = [path for path in reversed(paths) if path not in _shipped().values()]
    roots = [root for path in own if is_hydras for root in hydra_runtime.project_root(path)]
    hydra_runtime.register_resolvers()
    # Hydra resolves a value only when it is read, so a project's own keys may hold what only its script can resolve.
    wanted = keys if is_hydras else list(tree.value)
    if "hydra" in tree.value or any(path[0] == "hydra" for path in referred):
        tree = hydra_runtime.with_hydra_section(tree, paths[-1] if paths else Path("config"))
    folders = [*(path.resolve().parent for path in own), Path.cwd(), *roots]
    return layout.settle(interpolate(tree, wanted), keys), list(dict.fromkeys(folders))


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


def _parse(path: Path) -> Node:
    node = parse_yaml(read_text(path, max_megabytes=1), str(path))
    if node.value is None:
        notice(f"{path} is empty.")
    elif not isinstance(node.value, dict):
        raise node.error("a config is a mapping with the keys seed_everything, trainer, model and data.")
    return replace(node, value=node.value or {})


def _layer(node: Node, path: Path, stage: str) -> Node:
    """LightningCLI's files may hold a whole config below the name of each command."""
    by_stage = {key: child for key, child in node.value.items() if key in _STAGES}
    if by_stage and set(node.value) <= {*_STAGES, "subcommand"}:
        if not isinstance(by_stage.get(stage, node).value, dict) or stage not in by_stage:
            raise node.error(f"there is no config below `{stage}:`.")
        node = by_stage[stage]
    return _with_files(normalise(node), path.parent)


def _with_files(tree: Node, folder: Path) -> Node:
    """A section may be the name of a file that holds it."""
    for key in IN_OWN_FILES:
        section = tree.children.get(key)
        name = section and section.children.get("_file_")
        if section and name:
            rest = replace(section, value={k: child for k, child in section.value.items() if k != "_file_"})
            tree = replace(tree, value=tree.value | {key: rest})
            try:
                content = _parse(folder / os.path.expanduser(name.value))
            except MisconfigurationException as error:
                raise name.error(str(error), key) from None
            tree = merge(tree, Node({key: normalise(content, (key,))}, tree.origin))
    return tree


def _fallback(paths: list[Path], layers: list[Node]) -> Path | None:
    """The config to read first, where no file has a model."""
    named = [
        (path, layer.value["fallback"]) for path, layer in zip(paths, layers, strict=True) if "fallback" in layer.value
    ]
    if not named or any("class_path" in layer.value["model"].children for layer in layers if "model" in layer.value):
        return None
    path, name = named[-1]
    try:
        return _locate(str(name.plain()), path.parent)
    except MisconfigurationException as error:
        raise name.error(str(error), "fallback") from None


def _has_target(node: Node) -> bool:
    return node.is_target or any(map(_has_target, node.children.values()))
