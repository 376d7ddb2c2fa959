"""`accel rules`: the migration rules for one target."""

import argparse

from accel.cli.common import print_json
from accel.notices import safe_print


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--to", metavar="NAME", help="the accelerator, present or not (default: the best one present)")
    parser.add_argument("--json", action="store_true", help="print a list of {call, status, effect}")


def run(args: argparse.Namespace) -> int:
    from accel.migration.rules import table
    from accel.migration.target import Target

    target = Target.described_by(args.to)
    rules = sorted(table(target).values(), key=lambda rule: rule.call)
    rows = [{"call": rule.call, "status": rule.status(target.name), "effect": rule.effect} for rule in rules]
    if args.json:
        print_json(rows)
        return 0
    call_width, status_width = (max(len(row[key]) for row in rows) for key in ("call", "status"))
    for row in rows:
        safe_print(f"{row['call']:{call_width}}  {row['status']:{status_width}}  {row['effect']}")
    return 0
