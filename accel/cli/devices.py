"""`accel devices`: what this machine has, each device proven by computing on it."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from accel.cli.common import print_json
from accel.errors import MisconfigurationException
from accel.notices import safe_print

if TYPE_CHECKING:
    import torch

    from accel.accelerators import Accelerator

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="only this accelerator; exit 1 if it is not available")
    parser.add_argument("--check", action="store_true", help="also run the conformance checks, which train on each one")
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(args: argparse.Namespace) -> int:
    from accel.accelerators import registry

    with redirect_stdout(sys.stderr):  # Drivers print as they start.
        wanted = args.name and registry.lookup(args.name)
        names = [name for name in registry.names() if not wanted or registry.lookup(name) is wanted]
        # First, because a check trains in a child process, and some cards serve one process at a time.
        checks = {name: _conformance(name) for name in names if args.check}
        rows = [row for row in registry.describe() if not wanted or row["name"] in names]
        for row in rows:
            if row["available"]:
                _prove(row, registry.resolve(row["name"]))
            if args.check:
                row["checks"] = checks.get(row["name"], [])
    if args.json:
        print_json(rows)
    else:
        width = max(len(row["name"]) for row in rows)
        safe_print("\n".join(f"{row['name']:<{width}}  " + f"\n{'':{width}}  ".join(_lines(row)) for row in rows))
    broken = any(card["error"] for row in rows for card in row["devices"])
    failed = any(not check["passed"] for row in rows for check in row.get("checks", []))
    return int(failed or (args.check and broken) or (bool(wanted) and not rows[0]["available"]))


def _prove(row: Row, accelerator: "Accelerator") -> None:
    devices = accelerator.get_parallel_devices(accelerator.parse_devices(accelerator.default_device_count()))
    errors = {str(device): _computing_error(accelerator, device) for device in dict.fromkeys(devices)}
    for card in row["devices"]:
        card["error"] = errors[card["device"]]
    if all(errors.values()):
        row.update(available=False, reason=f"It is detected, but does not compute: {next(iter(errors.values()))}")


def _computing_error(accelerator: "Accelerator", device: "torch.device") -> str | None:
    import torch

    matrix = torch.arange(16.0).reshape(4, 4) % 5  # Small enough to be exact in any precision that a device may use.
    try:
        accelerator.setup_device(device)
        there = matrix.to(device)
        product = there @ there + 1
        accelerator.mark_step()
        answer = product.cpu()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None if torch.equal(answer, matrix @ matrix + 1) else "a matrix product gave the wrong answer"


def _conformance(name: str) -> list[Row]:
    from accel.accelerators import registry
    from accel.notices import notice
    from accel.testing.conformance import run_checks

    try:
        registry.resolve(name)
    except MisconfigurationException:
        return []  # Its row gives the reason.
    notice(f"Checking {name}...")
    return [asdict(result) for result in run_checks(name)]


def _lines(row: Row) -> list[str]:
    if not row["available"]:
        return [f"not available. {row['reason']}"]
    lines = [f"{row['count']} available{' (simulated)' if row['simulated'] else ''}"]
    for card in row["devices"]:
        memory = f", {card['memory_total'] / 2**30:.1f} GiB" if card["memory_total"] else ""
        proof = f"FAILS to compute: {card['error']}" if card["error"] else "computes correctly"
        lines.append(f"{card['device']}: {card['name']}{memory}; {proof}")
    lines.append(f"precisions: {', '.join(row['precisions'])}")
    for check in row.get("checks", []):
        verdict = "skip" if check["skipped"] else "pass" if check["passed"] else "FAIL"
        lines.append(f"{verdict}  {check['name']}: {check['detail']}")
    return lines
