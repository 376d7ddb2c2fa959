"""The `accel` command. A command's module is imported only when it runs, so that `accel --help` needs no torch."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

import accel
from accel.checkpoint.credentials import without_url_passwords
from accel.cli.common import without_dashes
from accel.errors import CheckpointError, MisconfigurationException, RankMismatchError, did_you_mean
from accel.notices import safe_print


class Command(NamedTuple):
    module: str
    """A module of this package with `add_arguments(parser)` and `run(args) -> int`."""
    help: str
    touches_device: bool = True
    simulates_itself: bool = False
    """Whether the command acts on `--simulate`, in place of getting that many simulated devices."""


COMMANDS = {
    "fit": Command("stages", "train the model of a config"),
    "validate": Command("stages", "measure a model on its validation data"),
    "test": Command("stages", "measure a model on its test data"),
    "predict": Command("stages", "save a model's predictions"),
    "show": Command("show", "show what a checkpoint holds, or compare runs and their curves", touches_device=False),
    "verify": Command("verify", "try whether a config is repeatable, resumes exactly and can be split"),
    "estimate": Command("estimate", "find out whether a config fits a device's memory", simulates_itself=True),
    "devices": Command("devices", "list the accelerators, and prove each by computing on it"),
    "plan": Command("plan", "show how a config would run on this machine"),
    "run": Command("run", "run a CUDA script on another accelerator"),
    "scan": Command("scan", "list the CUDA-only calls in source files", touches_device=False),
    "rules": Command("rules", "list the migration rules", touches_device=False),
    "check": Command("check", "check a model's operators against a target's table"),
    "export": Command("export", "export a model to a .pte file, or its weights to safetensors"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The result is 0 for success, 1 for a failed run or findings, and 2 for bad usage or config."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A narrow console must not cost the user a result.
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        if args.simulate and not COMMANDS[args.command].simulates_itself:
            accel.simulate(args.simulate[0], devices=args.simulate[1])
        status = args.handler(args)
        sys.stdout.flush()
        return status
    except MisconfigurationException as error:
        return _refuse(error, 2)
    except (CheckpointError, RankMismatchError) as error:
        return _refuse(error, 1)
    except KeyboardInterrupt:
        return 130


def _parse(words: list[str]) -> argparse.Namespace:
    overview = _overview()
    if words and words[0].lower() in COMMANDS:
        name = words[0].lower()
    else:
        if words and not words[0].startswith("-"):
            overview.error(f"there is no command {words[0]!r}.{did_you_mean(words[0], COMMANDS)}")
        overview.parse_args(words)
        overview.print_help(sys.stderr)
        overview.exit(2)

    command = COMMANDS[name]
    module = import_module(f"accel.cli.{command.module}")
    parser = argparse.ArgumentParser(prog=f"accel {name}", description=command.help, allow_abbrev=False)
    parser.set_defaults(command=name, handler=module.run, simulate=None)
    if command.touches_device:
        parser.add_argument(
            "--simulate", metavar="NAME[:COUNT]", type=_simulated, help="rehearse on a simulated device"
        )
    module.add_arguments(parser)
    if not parser.get_default("takes_configs"):
        return parser.parse_args(words[1:])
    # Configs and overrides may stand on both sides of a flag.
    args, unknown = parser.parse_known_intermixed_args(without_dashes(words[1:], parser))
    if unknown:
        parser.error(f"unknown option {without_url_passwords(unknown[0])}. An override is like trainer.max_epochs=3")
    return args


def _overview() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<10}{command.help}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="accel",
        usage="accel COMMAND [arguments]",
        description=f"{accel.__doc__}\n\ncommands:\n{listing}",
        epilog="Try `accel fit text`, or `accel COMMAND --help`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"accel {accel.__version__}")
    return parser


def _simulated(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\w+)(?::([1-9][0-9]{0,5}))?", text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME or NAME:COUNT, such as hpu or hpu:2")
    return match[1].lower(), int(match[2] or 1)


def _refuse(error: Exception, status: int) -> int:
    among_ranks = os.environ.get("ACCEL_RANK_PID") == str(os.getpid())
    if among_ranks and not getattr(error, "on_all_ranks", False):
        raise error  # The supervisor shows it once, and ends the other ranks.
    if not among_ranks or os.environ["RANK"] == "0":
        safe_print(without_url_passwords(f"accel: error: {error}"), file=sys.stderr)
    return status
