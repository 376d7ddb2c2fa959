"""`accel estimate`: the memory that a config's training step needs on each device."""

import argparse
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import TYPE_CHECKING

from accel.cli.common import add_config_arguments, config_from, print_json
from accel.notices import safe_print

if TYPE_CHECKING:
    from accel.config.loading import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--memory", metavar="SIZE", type=_bytes, help="of one device, as in 40GiB; default: the card's")
    parser.add_argument("--json", action="store_true", help="print the estimate as one JSON object")


def run(args: argparse.Namespace) -> int:
    from accel.estimate.report import estimate

    sys.dont_write_bytecode = True
    with redirect_stdout(sys.stderr):  # Importing a user's module may print.
        report = estimate(partial(_load, args.configs), args.simulate, args.memory)
    if args.json:
        print_json(report.as_dict())
    else:
        safe_print(report)
    return 0 if report.fits else 1


def _load(words: list[str], overrides: Sequence[str]) -> "Config":
    return config_from(argparse.Namespace(configs=[*words, *overrides]))


def _bytes(text: str) -> int:
    """GiB counts in powers of 1024 and GB in powers of 1000. A bare number is bytes."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) ?(?:([kmgt])(i?)b|b?)", text.strip().lower())
    size = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not size:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size above zero, such as 40GiB, 80GB or 512MiB")
    return size
