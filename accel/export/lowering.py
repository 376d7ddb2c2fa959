"""Drives ExecuTorch's Arm backend. Importing this file imports ExecuTorch."""

import operator
import re
import traceback
from collections.abc import Iterable
from typing import Any

import executorch.kernels.quantized  # noqa: F401 (registers the kernels that quantize inputs and outputs)
import torch
from executorch.backends.arm.quantizer import arm_quantizer
from executorch.backends.arm.vgf import VgfCompileSpec, VgfPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import fx, nn
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from accel.export.report import ExportError, Placement, reason_lines
from accel.operators.calls import tensors_in
from accel.operators.inputs import Inputs
from accel.operators.report import short_location

_MODES = {
    "8x8": ("TOSA-1.0+INT", arm_quantizer.get_symmetric_quantization_config),
    "16x8": ("TOSA-1.0+INT+int16", arm_quantizer.get_symmetric_a16w8_quantization_config),
    "8x4": ("TOSA-1.0+INT+int4", arm_quantizer.get_symmetric_a8w4_quantization_config),
}
_NO_LOWERING = "Not included in BaseTOSASupportList"


class _RecordingPartitioner(VgfPartitioner):
    """Keeps the partitioner's decisions. Its log has them too, but in a table that wraps words."""

    placements: list[Placement]

    def _create_operator_support(self, containing_program: ExportedProgram, reporter: Any) -> Any:
        self._reasons = reporter._rejected_nodes
        return super()._create_operator_support(containing_program, reporter)

    def partition(self, exported_program: ExportedProgram) -> Any:
        result = super().partition(exported_program)
        graphs = [
            module.graph for module in exported_program.graph_module.modules() if isinstance(module, fx.GraphModule)
        ]
        self.placements = [
            _place(node, self._reason(node)) for graph in graphs for node in graph.nodes if _is_users_operator(node)
        ]
        return result

    def _reason(self, node: fx.Node) -> str | None:
        if "delegation_tag" in node.meta:
            return None
        reason = " ".join(self._reasons.get(node, "The partitioner gave no reason.").split())
        reason = re.sub(r"<EdgeOpOverload: (\S+)>: schema = .*", r"\1.", reason)
        return "The Arm backend has no lowering for it in this profile." if reason.startswith(_NO_LOWERING) else reason


def lower(
    model: nn.Module, example: Inputs, quantize: str | None, calibration: Iterable[Inputs]
) -> tuple[bytes, list[Placement]]:
    """The contents of the .pte file, and where each operator runs."""
    program = torch.export.export(model, *example)
    if quantize:
        profile, make_config = _MODES[quantize]
        spec = VgfCompileSpec(profile)
        quantizer = arm_quantizer.VgfQuantizer(spec)
        quantizer.set_global(make_config(is_qat=False))
        observed = prepare_pt2e(program.module(check_guards=False), quantizer)
        for args, kwargs in calibration:
            observed(*args, **kwargs)
        program = torch.export.export(convert_pt2e(observed), *example)
    else:
        values = [node.meta.get("val") for node in program.graph.nodes]
        uses_bf16 = any(tensor.dtype == torch.bfloat16 for tensor in tensors_in(values))
        spec = VgfCompileSpec("TOSA-1.0+FP+bf16" if uses_bf16 else "TOSA-1.0+FP")

    partitioner = _RecordingPartitioner(spec)
    # The Arm backend keeps operators whole that are outside the core set which this check allows.
    config = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config)
    placements = partitioner.placements
    if all(placement.reason for placement in placements):
        reasons = reason_lines(placements) or ["  The model computes nothing."]
        raise ExportError("\n".join(["No operator was delegated, so the file would not use VGF at all:", *reasons]))
    lowered = edge.to_executorch()
    _require_cpu_kernels(lowered.executorch_program, placements)
    return lowered.buffer, placements


def explain(error: BaseException) -> str:
    """The innermost cause, with the operator that the toolchain was working on: its messages often name none."""
    culprit = line = ""
    while True:
        for frame, number in traceback.walk_tb(error.__traceback__):
            node = frame.f_locals.get("node", frame.f_locals.get("n"))
            if isinstance(node, fx.Node) and node.op == "call_function":
                maker = re.search(r"_passes[/\\](\w+)\.py", node.meta.get("stack_trace") or "")
                culprit = f"{_place(node)}, which the backend's {maker[1]} added" if maker else str(_place(node))
            elif frame.f_code.co_name == "__torch_function__" and not culprit:
                culprit = getattr(frame.f_locals.get("func"), "__name__", "") + line
            elif not _is_toolchain_file(frame.f_code.co_filename):
                line = f" at {short_location(frame.f_code.co_filename)}:{number}"
        if error.__cause__ is None:
            break
        error = error.__cause__
    cause = "\n  ".join(str(error).strip().partition("\n\n")[0].splitlines()[:8])
    return f"The export failed{f' on {culprit}' if culprit else line}: {type(error).__name__}: {cause}"


def _place(node: fx.Node, reason: str | None = None) -> Placement:
    name = getattr(node.target, "__name__", str(node.target))
    op = name.removeprefix("aten.").removeprefix("dim_order_ops.").partition(".")[0]
    module = next((path for path, _ in reversed((node.meta.get("nn_module_stack") or {}).values())), "")
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [f"{file}:{line}" for file, line in frames if not _is_toolchain_file(file)]
    return Placement(op, module, own[-1] if own else "", reason)


def _is_toolchain_file(file: str) -> bool:
    return re.search(r"^<|[/\\](torch|torchao|executorch|accel[/\\]export)[/\\]", file) is not None


def _is_users_operator(node: fx.Node) -> bool:
    is_operator = node.op == "call_function" and node.target is not operator.getitem
    return is_operator and not getattr(node.target, "__name__", "").startswith("quantized_decomposed.")


def _require_cpu_kernels(program: Any, placements: list[Placement]) -> None:
    """An operator without a CPU kernel, such as `sort`, exports quietly, and then the file does not load."""
    kernels = Runtime.get().operator_registry.operator_names
    for needed in program.execution_plan[0].operators:
        if f"{needed.name}.{needed.overload}".rstrip(".") not in kernels:
            op = needed.name.partition("::")[2]
            where = next((placement for placement in placements if placement.op == op and placement.reason), op)
            raise ExportError(
                f"{where} is not delegated, and ExecuTorch has no CPU kernel for it, so the file would not load. "
                "Use another operator, or move this one out of `forward`."
            )
