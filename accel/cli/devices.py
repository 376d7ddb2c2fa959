"""`accel devices`: what this machine has, each device proven by computing on it."""

import argparse
import json
import os
import sys
import time
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accel.cli.common import print_json
from accel.errors import MisconfigurationException
from accel.notices import notice, safe_print

if TYPE_CHECKING:
    import torch

    from accel.accelerators import Accelerator

Row = dict[str, Any]
_REPORT = "accel-check.json"
_SECONDS = 240  # The checks that run in this process fit into the rest of five minutes.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="only this accelerator; exit 1 if it is not available")
    parser.add_argument("--check", action="store_true", help="train on the device in every way, and write a report")
    parser.add_argument("--report", metavar="FILE", type=Path, help=f"where --check writes; default: {_REPORT}")
    parser.add_argument(
        "--time-limit", metavar="SECONDS", type=_seconds, help=f"for the processes of --check; default: {_SECONDS}"
    )
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(args: argparse.Namespace) -> int:
    from accel.accelerators import registry

    if not args.check and (args.report or args.time_limit):
        raise MisconfigurationException("--report and --time-limit belong to --check. Add that flag.")
    report, start = _writable(args.report or Path(_REPORT)) if args.check else None, time.monotonic()
    with redirect_stdout(sys.stderr):  # Drivers print as they start.
        wanted = args.name and registry.lookup(args.name)
        names = [name for name in registry.names() if not wanted or registry.lookup(name) is wanted]
        # First, because a check trains in a child process, and some cards serve one process at a time.
        checks = _check(names, args.time_limit or _SECONDS) if args.check else {}
        rows = [row for row in registry.describe() if not wanted or row["name"] in names]
        for row in rows:
            if row["available"]:
                _prove(row, registry.resolve(row["name"]))
            if args.check:
                row.update(checks.get(row["name"], {"checks": []}))
    if args.json:
        print_json(rows)
    else:
        width = max(len(row["name"]) for row in rows)
        safe_print("\n".join(f"{row['name']:<{width}}  " + f"\n{'':{width}}  ".join(_lines(row)) for row in rows))
    broken = any(card["error"] for row in rows for card in row["devices"])
    failed = any(not check["passed"] for row in rows for check in row.get("checks", []))
    status = int(failed or (args.check and broken) or (bool(wanted) and not rows[0]["available"]))
    if report:
        _write_report(report, rows, not status, time.monotonic() - start)
    return status


def _seconds(text: str) -> int:
    if not (text.isdecimal() and len(text) < 7 and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of seconds from 1 to 999999")
    return int(text)


def _writable(path: Path) -> Path:
    """Asked before the checks, which take minutes."""
    path = Path(os.path.expanduser(path)).absolute()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise MisconfigurationException(f"Cannot write the report to {path}. Pass --report with a file that can be.")
    return path


def _write_report(path: Path, rows: list[Row], passed: bool, seconds: float) -> None:
    from accel.testing.versions import settings, versions

    run = {"passed": passed, "date": time.strftime("%Y-%m-%dT%H:%M:%S%z"), "seconds": round(seconds)}
    report = {**run, "versions": versions(), "environment": settings(), "accelerators": rows}
    path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    notice(f"{'Passed' if passed else 'FAILED'} in {seconds:.0f} s. The report, with the versions, is in {path}")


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


def _check(names: list[str], seconds: int) -> dict[str, Row]:
    """Each available accelerator gets the conformance kit. The one that a run would use gets the hardware's checks."""
    from accel.accelerators import registry
    from accel.testing import apart, conformance, hardware

    available = {}
    for name in names:
        with suppress(MisconfigurationException):  # Its row gives the reason.
            available[name] = registry.resolve(name)
    foremost = type(registry.resolve("auto")) if len(available) > 1 else None
    found = {}
    with apart.time_limit(seconds):
        for name, accelerator in sorted(available.items(), key=lambda item: type(item[1]) is not foremost):
            checks = conformance.CHECKS
            if foremost in (None, type(accelerator)):  # Other processes go before this one computes on the card.
                checks = {"collectives": checks["collectives"], **hardware.CHECKS, **checks}
            results = []
            for title, check in checks.items():
                notice(f"Checking {name}: {title}")
                results += conformance.run_checks(accelerator, {title: check})
            found[name] = {"meaning": hardware.meaning(accelerator), "checks": list(map(asdict, results))}
    return found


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
        first, *others = f"{verdict}  {check['name']}: {check['detail']}".splitlines()
        lines += [first, *(f"      {line}" for line in others)]
    return lines + ([row["meaning"]] if "meaning" in row else [])
