"""`accel fit`, `validate`, `test` and `predict`."""

import argparse
import os
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accel.cli.common import add_config_arguments, as_json, config_from, print_json
from accel.errors import MisconfigurationException, check_path
from accel.notices import safe_print

if TYPE_CHECKING:
    from accel.config.loading import Config
    from accel.trainer.module import Module
    from accel.trainer.trainer import Trainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--ckpt", metavar="PATH", help="a checkpoint to start from, or `last`; the same as ckpt_path=PATH"
    )
    parser.add_argument("--print-config", action="store_true", help="print the resolved YAML and stop")
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")
    if parser.get_default("command") == "predict":
        parser.add_argument(
            "--output", type=Path, metavar="FILE.pt", help="where to save them; default: the log folder"
        )


def run(args: argparse.Namespace) -> int:
    if args.json and args.print_config:
        raise MisconfigurationException("--print-config prints YAML, so it does not go with --json.")
    # What the user's own code prints must not spoil output that a program will read.
    with redirect_stdout(sys.stderr) if args.json or args.print_config else nullcontext():
        config = config_from(args)
        if args.ckpt is not None:
            config.ckpt_path = args.ckpt
        results = None if args.print_config else _run_stage(config, args)
    if args.print_config:
        safe_print(config.to_yaml(), end="")
    elif results is not None and args.json:
        print_json(as_json(results))
    elif results is not None:
        _print_results(results)
    return 0


def _run_stage(config: "Config", args: argparse.Namespace) -> dict[str, Any] | None:
    """The results on rank 0, and None on the others."""
    from accel.cli.record import RecordConfig, seed_all_ranks
    from accel.config.faults import gathering, going_on
    from accel.notices import notice

    _check_files(config, args)
    record = RecordConfig(config)
    with config.migration():
        seed_all_ranks(config)
        with gathering():
            with going_on():
                trainer = config.build_trainer(record)
            with going_on():
                model = config.build_model()
            data = config.build_data()
        given: dict[str, Any] = {"datamodule": data, "ckpt_path": config.ckpt_path}
        given["weights_only"] = config.switches.get("weights_only")
        if args.command != "fit" and config.ckpt_path is None:
            notice("No checkpoint was given, so the model has its initial weights. Add --ckpt PATH or --ckpt last.")
        if args.command == "fit":
            trainer.fit(model, **given)
            results = _fit_results(trainer, model)
            if trainer.is_global_zero and not args.json and sys.stdout.isatty():
                _print_loss(trainer)
        elif args.command == "predict":
            keep = config.switches.get("return_predictions", True)
            predictions = trainer.predict(model, return_predictions=keep, **given)
            results = _save_predictions(predictions, trainer, args.output) if keep and trainer.is_global_zero else {}
        else:
            by_loader = getattr(trainer, args.command)(model, verbose=False, **given)
            results = {"metrics": {name: value for metrics in by_loader for name, value in metrics.items()}}
            results = results if config.switches.get("verbose", True) or args.json else {}
    if not trainer.is_global_zero:
        return None
    return {**results, "config": record.path, "checkpoint": _checkpoint(trainer, args.command)}


def _check_files(config: "Config", args: argparse.Namespace) -> None:
    from accel.checkpoint.storage import any_path

    output = getattr(args, "output", None)
    check_path(output or "")
    if config.ckpt_path is not None:
        check_path(config.ckpt_path)
        word = config.ckpt_path.lower()
        config.ckpt_path = word if word == "last" else os.path.expanduser(config.ckpt_path)
        if word != "last" and isinstance(path := any_path(config.ckpt_path), Path) and not path.exists():
            raise MisconfigurationException(
                f"ckpt_path: {config.ckpt_path!r} does not exist. Give a checkpoint's path, or `last` for the newest."
            )
        if output and output.resolve() == Path(config.ckpt_path).resolve():
            raise MisconfigurationException(f"--output {output} would overwrite the checkpoint. Name another file.")
    if output and (output.suffix != ".pt" or output.is_dir() or not output.parent.is_dir()):
        raise MisconfigurationException(
            f"--output {output} is not a .pt file in a folder that exists. For text, use --json and redirect it."
        )


def _fit_results(trainer: "Trainer", model: "Module") -> dict[str, Any]:
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    # On every rank, because a sharded model needs them all for a forward pass.
    report: dict[str, str] = getattr(model.eval(), "fit_report", dict)()
    return {"step": trainer.global_step, "metrics": metrics, "report": report}


def _print_loss(trainer: "Trainer") -> None:
    from accel.checkpoint.storage import any_path
    from accel.loggers.folder import FolderLogger
    from accel.notices import notice
    from accel.show.terminal import print_loss

    if logger := next((each for each in trainer.loggers if isinstance(each, FolderLogger)), None):
        try:
            print_loss(any_path(logger.log_dir))
        except Exception as error:  # The run is done, and its results must still be printed.
            notice(f"The loss curve could not be drawn: {type(error).__name__}: {error}")


def _checkpoint(trainer: "Trainer", command: str) -> str | Path | None:
    saver = trainer.checkpoint_callback if command == "fit" else None
    saved = getattr(saver, "best_model_path", "") or getattr(saver, "last_model_path", "")
    return saved or trainer.ckpt_path


def _save_predictions(predictions: Any, trainer: "Trainer", output: Path | None) -> dict[str, Any]:
    import torch

    from accel.checkpoint.archive import PICKLE_PROTOCOL
    from accel.checkpoint.atomic import numbered
    from accel.checkpoint.storage import any_path, writing

    names = numbered(any_path(trainer.log_dir) / "predictions.pt")
    path = output or next(path for path in names if not path.exists())
    with writing(path) as file:
        torch.save(predictions, file, pickle_protocol=PICKLE_PROTOCOL)
    return {"predictions": predictions, "output": str(path)}


def _print_results(results: dict[str, Any]) -> None:
    metrics = results.get("metrics", {})
    width = max(map(len, metrics), default=0)
    for name in sorted(metrics):
        safe_print(f"{name:<{width}}  {metrics[name]:.5g}")
    for title, text in results.get("report", {}).items():
        safe_print(f"\n{title.capitalize()}:\n{text}\n")
    if results.get("predictions"):
        safe_print(f"First batch: {results['predictions'][0]!s:.600}")
    for key, label in {"output": "Predictions", "config": "Config", "checkpoint": "Checkpoint"}.items():
        if results.get(key):
            safe_print(f"{label}: {results[key]}")
