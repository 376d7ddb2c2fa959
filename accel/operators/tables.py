"""The vendors' operator tables, read from the CSV files beside this one."""

import csv
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from accel.errors import MisconfigurationException, did_you_mean

VENDORS = {"hpu": "Gaudi", "vgf": "VGF"}
QUANTIZATION_MODES = ("8x8", "16x8", "8x4")


@dataclass(frozen=True)
class Row:
    """One row of a vendor's table."""

    api: str
    """The operator, as the vendor writes it."""
    dtypes: tuple[str, ...]
    """The dtypes that it is listed for."""
    profiles: tuple[str, ...] = ()
    """The profiles that it is listed for: "FP", "INT" or both. Only VGF rows have any."""
    quantization: tuple[str, ...] = ()
    """The quantization modes that it is listed for. Only VGF rows have any."""

    @property
    def names(self) -> tuple[str, ...]:
        """The full Python names in `api`, which may also hold an operator's sign: "torch.add / +"."""
        return tuple(name for name in self.api.split(" / ") if name.startswith("torch"))

    @property
    def op(self) -> str:
        """The last part of the first of `names`."""
        return self.names[0].rpartition(".")[2]


def table(target: str) -> list[Row]:
    """One entry for each row of the table of `target`, "hpu" or "vgf", in the vendor's order."""
    check_target(target)
    with files(__package__).joinpath(f"{target}.csv").open(encoding="utf-8") as file:
        return [
            Row(line.pop("api"), **{column: tuple(cell.split()) for column, cell in line.items()})
            for line in csv.DictReader(file)
        ]


def check_target(target: str, quantize: str | None = None) -> None:
    if not isinstance(target, str) or target not in VENDORS:
        hint = did_you_mean(str(target).lower(), VENDORS)
        raise MisconfigurationException(f"There is no operator table for {target!r}: use 'hpu' or 'vgf'.{hint}")
    if quantize is not None and target != "vgf":
        raise MisconfigurationException("Only the vgf target is quantized. For hpu, choose a precision instead.")
    if quantize is not None and quantize not in QUANTIZATION_MODES:
        raise MisconfigurationException(
            f"quantize={quantize!r} is not a VGF mode: use {', '.join(QUANTIZATION_MODES)}, or none for floating point."
        )


def rows_named(target: str, op: str) -> list[tuple[str, Row]]:
    """The (namespace, row) of each row for `op`, in any namespace."""
    return _index(target).get(op, [])


def split_name(name: str) -> tuple[str, str]:
    """(namespace, operator). `linalg.norm` and `fft.fft` keep their prefix: `torch.norm` is another operator."""
    if name.startswith(("torch.linalg.", "torch.fft.")):
        return "torch", name.removeprefix("torch.")
    namespace, _, op = name.rpartition(".")
    return namespace, op


@cache
def _index(target: str) -> dict[str, list[tuple[str, Row]]]:
    index: dict[str, list[tuple[str, Row]]] = {}
    for row in table(target):
        for namespace, op in map(split_name, row.names):
            index.setdefault(op, []).append((namespace, row))
    return index
