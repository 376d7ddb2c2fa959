"""`to_vgf`: lower a model, try the file, and only then put it in place."""

import io
import logging
import os
import shutil
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from accel.checkpoint.atomic import local_path, temporary_beside
from accel.errors import MisconfigurationException
from accel.export.report import ExportError, ExportReport
from accel.export.runner import NoDriver, run_file
from accel.notices import notice
from accel.operators.borrow import borrowed
from accel.operators.inputs import Inputs, cpu_copy, forward_inputs
from accel.operators.tables import check_target


def to_vgf(
    model: nn.Module,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    calibration: Iterable[Any] | None = None,
    run: bool = True,
) -> ExportReport:
    """Write the model's `forward`, in evaluation mode, to the .pte file `path`.

    The file takes the shapes of `example_inputs`. `quantize` is "8x8", "16x8" or "8x4", and takes its ranges from
    `calibration`, more inputs of those shapes, or else from the example. With `run`, the file is compared with the
    model where there is a Vulkan driver. The model is left as it was, and so is `path` if the export fails.
    """
    check_target("vgf", quantize)
    path = check_destination(path)
    if calibration is not None and not quantize:
        raise MisconfigurationException("Only a quantized export is calibrated: pass quantize='8x8', '16x8' or '8x4'.")
    require_toolchain()
    with borrowed(model), torch.no_grad():
        model.eval()
        example = forward_inputs(model, cpu_copy(example_inputs))
        batches = _calibration_inputs(model, example, calibration) if quantize else []
        # The file starts from the buffers as they are now, so this pass must not change them.
        with borrowed(model):
            args, kwargs = cpu_copy(example)
            expected = [leaf.clone() for leaf in tree_leaves(model(*args, **kwargs)) if isinstance(leaf, Tensor)]
        with _toolchain_environment():
            from accel.export.lowering import explain, lower

            try:
                contents, placements = lower(model, example, quantize, cpu_copy(batches))
            except ExportError:
                raise
            except Exception as error:
                raise ExportError(explain(error)) from error

    report = ExportReport(
        path=str(path),
        quantize=quantize,
        inputs=_shapes(example),
        delegated=[placement for placement in placements if not placement.reason],
        on_cpu=[placement for placement in placements if placement.reason],
        calibration_batches=len(batches),
        ran=False,
        not_run_reason="the run was turned off.",
    )
    draft = temporary_beside(path)
    try:
        draft.write_bytes(contents)
        if run:
            report = _compare(draft, example, expected, report)
        draft.replace(path)
    except OSError as error:
        raise ExportError(f"Could not write {path}: {error}") from error
    finally:
        draft.unlink(missing_ok=True)
    return report


def check_destination(path: str | os.PathLike[str]) -> Path:
    path = local_path(path)
    if path.suffix.lower() != ".pte" or path.is_dir():  # This also keeps a slip from replacing a checkpoint.
        raise MisconfigurationException(f"The output must be a file whose name ends in .pte, and {path} is not.")
    if not path.parent.is_dir():
        raise MisconfigurationException(f"The folder {path.parent} does not exist. Create it, or write elsewhere.")
    return path


def require_toolchain() -> None:
    if find_spec("executorch") is None or _converter() is None:
        raise MisconfigurationException(
            "VGF export needs ExecuTorch and Arm's model converter. In accel's clone, run: "
            'pip install ".[vgf]" -c constraints.txt'
        )


def _converter() -> str | None:
    # pip puts it beside the interpreter, which is not on PATH unless the environment is activated.
    beside_python = shutil.which("model-converter", path=sysconfig.get_path("scripts"))
    return os.environ.get("MODEL_CONVERTER_PATH") or beside_python or shutil.which("model-converter")


def _calibration_inputs(model: nn.Module, example: Inputs, calibration: Iterable[Any] | None) -> list[Inputs]:
    if calibration is None:
        return [example]
    offered = [forward_inputs(model, cpu_copy(inputs)) for inputs in calibration]
    fitting = [inputs for inputs in offered if _shapes(inputs) == _shapes(example)]
    if not fitting:
        raise MisconfigurationException(
            f"None of the {len(offered)} calibration batches has the example's shapes, {', '.join(_shapes(example))}. "
            "Pass a list of inputs like the example, or no calibration to use the example itself."
        )
    if len(fitting) < len(offered):
        notice(f"Calibrating on {len(fitting)} of {len(offered)} batches: the rest differ in shape from the example.")
    return fitting


def _shapes(inputs: Inputs) -> list[str]:
    return [
        f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}" if isinstance(leaf, Tensor) else repr(leaf)
        for leaf in tree_leaves(tuple(inputs))
    ]


@contextmanager
def _toolchain_environment() -> Iterator[None]:
    """Finds the converter, and hides the pages of warnings and graphs that even a good export prints."""
    with ExitStack() as undo:
        if not os.environ.get("MODEL_CONVERTER_PATH"):
            os.environ["MODEL_CONVERTER_PATH"] = str(_converter())
            undo.callback(os.environ.pop, "MODEL_CONVERTER_PATH")
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # ExecuTorch configures the root logger as it is imported.
        undo.callback(setattr, logging.root, "handlers", list(logging.root.handlers))
        undo.callback(logging.root.setLevel, logging.root.level)
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        undo.enter_context(redirect_stdout(io.StringIO()))
        undo.enter_context(redirect_stderr(io.StringIO()))
        yield


def _compare(file: Path, example: Inputs, expected: list[Tensor], report: ExportReport) -> ExportReport:
    try:
        (outputs,) = run_file(file, [tree_leaves(tuple(example))])
    except NoDriver as reason:
        return replace(report, not_run_reason=str(reason))
    # Inputs that the model changes in place come back first.
    actual = [output for output in outputs if isinstance(output, Tensor)][-len(expected) :]
    if [output.shape for output in actual] != [output.shape for output in expected]:
        raise ExportError(f"The exported file gives {_shapes(Inputs(tuple(actual), {}))}, which the model does not.")
    ours, theirs = (torch.cat([tensor.double().flatten() for tensor in side]) for side in (expected, actual))
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())  # Equal infinities would differ by NaN.
    difference = (ours - theirs).abs().masked_fill(same, 0).max().item()
    scale = ours.nan_to_num(0, 0, 0).abs().max().item()
    return replace(report, ran=True, not_run_reason=None, max_difference=difference, max_output=scale)
