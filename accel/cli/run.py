"""`accel run`: a CUDA script on another accelerator, started as `python` would start it."""

import argparse
import atexit
import builtins
import os
import sys
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import accel
from accel.errors import MisconfigurationException, check_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--to", metavar="NAME", help="the accelerator (default: the best one present)")
    parser.add_argument("--log", metavar="FILE", help="keep the report of the rules that fired in this file")
    parser.add_argument("--lightning", action="store_true", help="put accel in the place of the installed Lightning")
    # One argument, because argparse would take a `--` that follows SCRIPT for itself.
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="the script and its arguments")


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise MisconfigurationException("Name the script: accel run [--to NAME] [--lightning] SCRIPT [args].")
    check_path(words[0])
    check_path(args.log or "")
    path = Path(words[0]).absolute()
    path = path / "__main__.py" if path.is_dir() else path
    try:
        source = path.read_bytes()
    except OSError as error:
        raise MisconfigurationException(f"Cannot read the script {str(path)!r}: {error.strerror}.") from None
    if path.suffix == ".ipynb":
        raise MisconfigurationException("accel run takes a Python script. In a notebook, use `with accel.migrate():`.")
    if args.log and (Path(args.log).suffix == ".py" or Path(args.log).resolve() == path.resolve()):
        raise MisconfigurationException(f"--log would overwrite the source file {args.log!r}. Name another file.")

    from accel.migration import migrate

    if args.lightning:
        accel.replace_lightning()
    # The migration ends with the interpreter, after the script's threads and its own exit handlers.
    until_exit = ExitStack()
    until_exit.enter_context(migrate(args.to, log=args.log))
    atexit.register(until_exit.close)

    script = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", str(path))
    vars(script).update(__file__=str(path), __builtins__=builtins, __loader__=loader, __cached__=None)
    sys.argv = words
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(path.resolve())
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(script))
    except (Exception, KeyboardInterrupt) as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # Without this frame.
        sys.excepthook(type(error), error, error.__traceback__)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
