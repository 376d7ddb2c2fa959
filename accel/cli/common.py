"""What the commands share: reading configs from the command line, and printing JSON."""

import argparse
import json
import os
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accel.config.loading import Config


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "configs",
        nargs="+",
        metavar="CONFIG",
        help="YAML files or shipped names (text, digits, ddp), merged in order, then overrides such as model.lr=3e-4",
    )
    parser.set_defaults(takes_configs=True)


def config_from(args: argparse.Namespace) -> "Config":
    from accel.config.loading import load_config

    overrides = [word for word in args.configs if _is_override(word)]
    return load_config([word for word in args.configs if word not in overrides], overrides)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def _is_override(word: str) -> bool:
    # Sweeps name their folders `lr=0.1/`, so an equals sign alone does not decide.
    return re.match(r"[^=/\\]*=", word) is not None and not os.path.isfile(word)
