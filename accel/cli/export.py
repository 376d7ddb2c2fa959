"""`accel export`: a config's trained model as a .pte file."""

import argparse
import sys

from accel.cli.check import add_quantize_argument
from accel.cli.common import add_config_arguments, print_json
from accel.errors import MisconfigurationException, check_path
from accel.notices import safe_print

_CALIBRATION_BATCHES = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--target", required=True, type=str.lower, choices=["vgf"], help="Arm's Vulkan graph format")
    parser.add_argument("--ckpt", metavar="PATH", help="the trained weights, or `last`; the same as ckpt_path=PATH")
    add_quantize_argument(parser)
    parser.add_argument(
        "--calibration-batches",
        type=int,
        metavar="N",
        help=f"how many training batches set the quantized ranges; default: {_CALIBRATION_BATCHES}",
    )
    parser.add_argument("-o", "--output", default="model.pte", metavar="FILE.pte", help="default: model.pte")
    parser.add_argument("--no-run", action="store_true", help="do not try the file on the Vulkan driver")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> int:
    from accel.cli.rehearsal import rehearse
    from accel.export import ExportError, to_vgf
    from accel.export.vgf import check_destination, require_toolchain
    from accel.notices import notice

    if args.calibration_batches is not None and (args.calibration_batches < 1 or not args.quantize):
        raise MisconfigurationException("--calibration-batches is at least 1, and goes with --quantize.")
    check_path(args.output)
    check_destination(args.output)
    require_toolchain()
    with rehearse(args) as rehearsal:
        checkpoint = rehearsal.config.ckpt_path if args.ckpt is None else args.ckpt
        if checkpoint is None:
            notice("No checkpoint was given, so the model has its initial weights. Add --ckpt PATH or --ckpt last.")
        rehearsal.set_up(checkpoint)
        batches = rehearsal.batches((args.calibration_batches or _CALIBRATION_BATCHES) if args.quantize else 1)
        try:
            report = to_vgf(
                rehearsal.model,
                batches[0],
                args.output,
                quantize=args.quantize,
                calibration=batches if args.quantize else None,
                run=not args.no_run,
            )
        except ExportError as error:
            safe_print(f"accel: error: {error}", file=sys.stderr)
            return 1
    if args.json:
        print_json(report.as_dict())
    else:
        safe_print(report)
    return 0
