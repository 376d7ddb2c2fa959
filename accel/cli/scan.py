"""`accel scan`: the CUDA-only calls in source files."""

import argparse
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from accel.cli.common import print_json
from accel.errors import MisconfigurationException
from accel.notices import safe_print


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", type=Path, help="Python files, notebooks or folders")
    parser.add_argument("--to", metavar="NAME", help="the accelerator, present or not (default: the best one present)")
    parser.add_argument("--json", action="store_true", help="print {target, files, findings, skipped}")


def run(args: argparse.Namespace) -> int:
    for path in args.paths:
        if not path.exists():
            raise MisconfigurationException(f"There is no file or folder {str(path)!r}.")

    from accel.migration.rules import BLOCKING, VERDICTS
    from accel.migration.scan import NOTE, scan
    from accel.migration.target import Target
    from accel.notices import notice, printable

    target = Target.described_by(args.to)
    result = scan(args.paths, target)
    counts = Counter(finding.verdict for finding in result.findings)
    for skipped in result.skipped:
        notice(printable(f"Skipped {skipped['file']}: {skipped['reason']}"))
    if args.json:
        print_json({"target": target.name, **asdict(result)})
    else:
        for found in result.findings:
            place = (
                f"{found.file}:{found.line}" if found.cell is None else f"{found.file}:cell {found.cell}:{found.line}"
            )
            effect = found.effect.removesuffix(found.fix).strip() + (f" Fix: {found.fix}" if found.fix else "")
            safe_print(printable(f"{place}: {found.verdict}: {found.call}: {effect}"))
        totals = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS)
        totals += f", {counts[NOTE]} noted" if counts[NOTE] else ""
        safe_print(f"To {target.name}: {totals}. Files read: {result.files}. Skipped: {len(result.skipped)}.")
    return 1 if counts[BLOCKING] else 0
