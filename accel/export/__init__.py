"""Exports a trained model for Arm's VGF, through ExecuTorch. It needs the `vgf` extra."""

from accel.export.report import ExportError, ExportReport, Placement
from accel.export.vgf import to_vgf

__all__ = ["ExportError", "ExportReport", "Placement", "to_vgf"]
