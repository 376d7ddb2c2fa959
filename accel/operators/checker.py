"""`check`: one step of a model on the CPU, under a Watcher."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from accel.operators.borrow import borrowed
from accel.operators.report import Report
from accel.operators.watch import Watcher


def check(
    model: nn.Module,
    example_inputs: Any,
    target: str = "hpu",
    *,
    precision: str = "32-true",
    quantize: str | None = None,
) -> Report:
    watcher = Watcher(target, "cpu", quantize, model)
    with borrowed(model):
        inputs = apply_to_collection(example_inputs, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))
        if target == "vgf":
            model.eval()
        with torch.autocast("cpu", torch.bfloat16, precision == "bf16-mixed"), watcher:
            if isinstance(inputs, Mapping):
                model(**inputs)
            else:
                model(*inputs) if isinstance(inputs, tuple) else model(inputs)
    return replace(watcher.report(), precision=precision)
