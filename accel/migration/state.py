"""The migration in force, and the translations that all rules share."""

import os
from functools import cache
from typing import Any

import torch

from accel.migration.report import Firing, Report, user_line
from accel.migration.rules import MATCHED, Rule, table
from accel.migration.target import Target, short


class Migration:
    active: "Migration | None" = None
    """One for the whole process, as the patches are."""

    def __init__(self, target: Target) -> None:
        self.target, self.accelerator = target, target.accelerator
        self.rules = table(target)
        self.report = Report(target.name)
        self.pid = os.getpid()
        self.index: int | None = None
        """What the script passed to `set_device`."""
        self._sent_to: list[int] = []
        """The indices that the script has sent tensors to, the earliest first."""
        self.memory: dict[str, Any] = {}
        """What one rule leaves for another, such as the last seed."""

    def note(self, call: str, outcome: str = "") -> None:
        """Count a firing, at the user's line. Without `outcome`, what happened is the rule's effect."""
        if torch.compiler.is_compiling():
            return
        rule = self.rules.get(call) or Rule(call, MATCHED, "")
        self.report.add(Firing(*user_line(), call, rule.verdict, outcome or rule.effect))

    def translate(self, device: Any) -> torch.device | None:
        """What a CUDA device, in any spelling, becomes. None for anything else."""
        if isinstance(device, torch.device):
            return self.target.device(device.index) if device.type == "cuda" else None
        if isinstance(device, str):
            kind, colon, index = device.partition(":")
            if kind != "cuda" or (colon and not index.isdecimal()):  # torch has the message for a malformed one.
                return None
            return self.target.device(int(index) if colon else None)
        return self.target.device(device) if isinstance(device, int) and not isinstance(device, bool) else None

    def send_to(self, device: Any) -> torch.device | None:
        """`translate` for a device that tensors go to, which theirs must equal from now on."""
        real = self.translate(device)
        if real is not None and not torch.compiler.is_compiling():
            if isinstance(device, str):
                device = int(device[5:]) if ":" in device else None
            index = device.index if isinstance(device, torch.device) else device
            if index is None:
                index = self._own_index() if self._sent_to else self.current_index()
            if index not in self._sent_to:
                self._sent_to.append(index)
        return real

    def as_cuda(self, device: torch.device) -> torch.device:
        """What the script is told of a tensor on `device`."""
        if device.type != self.target.type:
            return device
        index = self._own_index() if self.target.has_one_card or device.index is None else device.index
        return torch.device("cuda", index) if torch.compiler.is_dynamo_compiling() else _cuda_device(index)

    def is_same_card(self, first: torch.device, second: torch.device) -> bool:
        """Whether two devices that torch holds different, one of them CUDA's, are one to the script."""
        kinds = {first.type, second.type}
        if "cuda" not in kinds or "cpu" in kinds or not kinds <= {"cuda", self.target.type}:
            return False
        return self._card(first) == self._card(second)

    def _card(self, device: torch.device) -> int:
        own = self._own_index()
        if not self.target.has_one_card:
            return (own if device.index is None else device.index) % len(self.target.devices)
        # Another rank's device stays another, since scripts tell ranks apart by it.
        return own if device.type != "cuda" or device.index is None or device.index in self._sent_to else device.index

    def _own_index(self) -> int:
        if self.index is not None:
            return self.index
        return self._sent_to[0] if self._sent_to and self.target.has_one_card else 0

    def device(self, device: Any = None) -> torch.device:
        """The device meant by the optional `device` argument of a torch.cuda function."""
        if device is not None:
            device = self.translate(device) or torch.device(device)
            if device.type != self.target.type:
                raise ValueError(f"Expected a cuda device, but got: {device}")
        return self.target.device(self.current_index()) if device is None or device.index is None else device

    def current_index(self) -> int:
        if self.target.devices[0].index is not None and self.target.has("current_device"):
            return self.target.driver.current_device()
        if self.index is None and self.target.is_hpu and (module := os.environ.get("HLS_MODULE_ID")):
            visible = os.environ.get("HABANA_VISIBLE_MODULES", "").replace(" ", "").split(",")
            return visible.index(module) if module in visible else int(module)
        return self.index or 0

    def is_target(self, device: Any) -> bool:
        if isinstance(device, torch.device):
            return device.type == self.target.type
        return isinstance(device, str) and device.partition(":")[0] == self.target.type

    def substitute(self, dtype: Any, on_device: bool = True) -> torch.dtype | None:
        """What replaces `dtype`, if anything.

        A 16-bit dtype is replaced on the host too, since `.half().cuda()` would otherwise round twice. float64 on the
        host is how scripts keep sums exact, and stays.
        """
        dtype = torch.float64 if dtype is float else dtype
        if isinstance(dtype, torch.dtype) and (on_device or dtype != torch.float64):
            return self.target.dtypes.get(dtype)
        return None


@cache
def _cuda_device(index: int) -> torch.device:
    return torch.device("cuda", index)


def is_from_a_tensor(device: Any) -> bool:
    """Whether the script only hands back what `as_cuda` told it, as in `device=x.device`."""
    if torch.compiler.is_compiling() or not isinstance(device, torch.device) or device.index is None:
        return False
    return device is _cuda_device(device.index)


def current() -> Migration:
    if Migration.active is None:
        raise RuntimeError("This stand-in for a CUDA library works only under `accel run` or `with accel.migrate()`.")
    return Migration.active


def arrow(asked: Any, used: Any) -> str:
    if isinstance(used, torch.dtype):
        return f"{short(torch.float64 if asked is float else asked)} -> {short(used)}"
    return f"{f'cuda:{asked}' if isinstance(asked, int) else asked} -> {used}"
