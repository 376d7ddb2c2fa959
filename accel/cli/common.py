"""What the commands share: reading configs from the command line, and printing JSON."""

import argparse
import json
import math
import os
import re
from typing import TYPE_CHECKING, Any

from accel.errors import MisconfigurationException

if TYPE_CHECKING:
    from accel.config.loading import Config


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "configs",
        nargs="*",
        metavar="CONFIG",
        help="YAML files or shipped names (text, digits, ddp), merged in order, then overrides such as model.lr=3e-4. "
        "LightningCLI's flags work too: --config FILE, --model CLASS, --trainer.max_epochs=3",
    )
    parser.set_defaults(takes_configs=True)


def config_from(args: argparse.Namespace) -> "Config":
    from accel.config.loading import load_config
    from accel.config.merge import Flag

    if not args.configs:
        raise MisconfigurationException("Name a CONFIG: a YAML file, or a shipped one such as `text`.")
    # As in LightningCLI, a `--config` wins over the flags before it. Any other file gives way to all overrides.
    named = [place for place, word in enumerate(args.configs) if isinstance(word, Flag) and word.startswith("config=")]
    sources: list[str] = []
    overrides: list[str] = []
    for place, word in enumerate(args.configs):
        if place in named:
            sources.append(word.removeprefix("config="))
        elif isinstance(word, Flag):
            (sources if named and place < named[-1] else overrides).append(word)
        else:
            (overrides if _is_override(word) else sources).append(word)
    stage = getattr(args, "command", "fit")
    return load_config(sources, overrides, stage if stage in ("validate", "test", "predict") else "fit")


def without_dashes(words: list[str], parser: argparse.ArgumentParser) -> list[str]:
    """`words`, with each of LightningCLI's flags and its value as one word that argparse takes for a positional."""
    from accel.config.merge import SECTIONS, Flag

    result, remaining = [], iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        key = "config" if flag == "-c" else flag.removeprefix("--")
        if flag == "--print_config":
            result.append("--print-config")
        elif flag in ("-c", "--config") or (flag.startswith("--") and ("." in key or key in SECTIONS)):
            if not equals and (value := next(remaining, "--")).startswith("--"):
                parser.error(f"{flag} needs a value, as in {flag}=VALUE")
            result.append(Flag(f"{key}={value}"))
        else:
            result.append(word)
    return result


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if hasattr(value, "items"):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None  # JSON has no NaN.
    return value if isinstance(value, int | str | None) else str(value)


def _is_override(word: str) -> bool:
    # Sweeps name their folders `lr=0.1/`, so an equals sign alone does not decide.
    is_value = re.match(r"[^=/\\]*=", word) is not None
    is_hydras = re.fullmatch(r"~\w[\w./@]*|[+~]*\w[\w/@]*=.*", word) and not word.endswith((".yaml", ".yml", ".json"))
    return bool(is_value or is_hydras) and not os.path.isfile(word)
