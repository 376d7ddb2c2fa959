"""`accel check`: a config's model against a target's operator table."""

import argparse

from accel.cli.common import add_config_arguments, print_json
from accel.notices import safe_print


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--target",
        required=True,
        type=str.lower,
        choices=["hpu", "vgf"],
        help="hpu judges the training step at trainer.precision; vgf judges inference",
    )
    add_quantize_argument(parser)
    parser.add_argument("--json", action="store_true", help="print every finding, as one JSON object")


def add_quantize_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quantize",
        type=str.lower,
        choices=["8x8", "16x8", "8x4"],
        help="for vgf: the bits of the activations and of the weights; default: floating point",
    )


def run(args: argparse.Namespace) -> int:
    from accel.cli.rehearsal import rehearse
    from accel.operators import check
    from accel.operators.tables import check_target

    check_target(args.target, args.quantize)
    with rehearse(args, "trainer.logger=false") as rehearsal:
        precision = rehearsal.config.trainer_arguments.get("precision") if args.target == "hpu" else None
        rehearsal.set_up()
        (batch,) = rehearsal.batches(1)
        report = check(rehearsal.model, batch, args.target, precision=precision, quantize=args.quantize)
    if args.json:
        print_json(report.as_dict())
    else:
        safe_print(report)
    return 0 if report.ok else 1
