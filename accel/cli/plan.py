"""`accel plan`: how a config would run on this machine."""

import argparse
import sys
from contextlib import redirect_stdout

from accel.cli.common import add_config_arguments, config_from, print_json
from accel.notices import safe_print


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as one JSON object")


def run(args: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # Importing a user's module may print.
        plan = config_from(args).build_trainer().plan
    if args.json:
        print_json(plan.as_dict())
    else:
        safe_print(plan)
    return 0
