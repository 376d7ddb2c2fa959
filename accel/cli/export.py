"""`accel export`: a config's trained model as a .pte file, or its weights as safetensors."""

import argparse
import sys
from typing import Any

from accel.cli.check import add_quantize_argument
from accel.cli.common import add_config_arguments, print_json
from accel.errors import MisconfigurationException, check_path
from accel.notices import notice, safe_print

_CALIBRATION_BATCHES = 32
_FLAGS = {"vgf": ("quantize", "calibration_batches", "no_run"), "safetensors": ("trainable_only", "module")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--target", required=True, type=str.lower, choices=list(_FLAGS), help="Arm's Vulkan graph format, or weights"
    )
    parser.add_argument("--ckpt", metavar="PATH", help="the trained weights, or `last`; the same as ckpt_path=PATH")
    add_quantize_argument(parser)
    parser.add_argument(
        "--calibration-batches",
        type=int,
        metavar="N",
        help=f"how many training batches set the quantized ranges; default: {_CALIBRATION_BATCHES}",
    )
    parser.add_argument(
        "-o", "--output", metavar="PATH", help="default: model.pte, or for safetensors the folder model"
    )
    parser.add_argument("--trainable-only", action="store_true", help="leave out the frozen weights, as for LoRA")
    parser.add_argument("--module", metavar="NAME", help="save only this part of the model, such as `student`")
    parser.add_argument("--no-run", action="store_true", help="do not try the file on the Vulkan driver")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> int:
    for target, flags in _FLAGS.items():
        given = [flag for flag in flags if getattr(args, flag) is not None and getattr(args, flag) is not False]
        if given and target != args.target:
            raise MisconfigurationException(f"--{given[0].replace('_', '-')} goes with --target {target}.")
    if args.output is None:
        args.output = "model.pte" if args.target == "vgf" else "model"
    check_path(args.output)
    return _export_vgf(args) if args.target == "vgf" else _export_weights(args)


def _checkpoint(args: argparse.Namespace, config: Any) -> str | None:
    checkpoint = config.ckpt_path if args.ckpt is None else args.ckpt
    if checkpoint is None:
        notice("No checkpoint was given, so the model has its initial weights. Add --ckpt PATH or --ckpt last.")
    return checkpoint


def _export_weights(args: argparse.Namespace) -> int:
    from accel.checkpoint.context import context
    from accel.cli.rehearsal import rehearse
    from accel.weights import save

    with context.keeping_empty(), rehearse(args, only_weights=True) as rehearsal:
        rehearsal.set_up(_checkpoint(args, rehearsal.config))
        parts = dict(rehearsal.model.named_modules(remove_duplicate=False))
        if (name := args.module or "") not in parts:
            children = ", ".join(part for part in parts if part and "." not in part)
            raise MisconfigurationException(f"--module {name} is no part of the model, which has: {children}.")
        files = save(parts[name], args.output, args.trainable_only)
    if args.json:
        print_json({"output": args.output, "files": files})
    else:
        safe_print(f"Wrote {args.output}: {', '.join(files)}")
    return 0


def _export_vgf(args: argparse.Namespace) -> int:
    from accel.cli.rehearsal import rehearse
    from accel.export import ExportError, to_vgf
    from accel.export.vgf import check_destination, require_toolchain

    if args.calibration_batches is not None and (args.calibration_batches < 1 or not args.quantize):
        raise MisconfigurationException("--calibration-batches is at least 1, and goes with --quantize.")
    check_destination(args.output)
    require_toolchain()
    with rehearse(args) as rehearsal:
        rehearsal.set_up(_checkpoint(args, rehearsal.config))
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
