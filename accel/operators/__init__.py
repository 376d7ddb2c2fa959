"""Will my model run there? A model's operators, judged by the Gaudi and Arm VGF support tables."""

from accel.operators.checker import check
from accel.operators.report import Finding, Report
from accel.operators.tables import Row, table

__all__ = ["Finding", "Report", "Row", "check", "table"]
