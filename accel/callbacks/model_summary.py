"""The table of layers that a fit starts with."""

from typing import TYPE_CHECKING, Any

import torch

from accel.callbacks.base import Callback
from accel.engine.modes import keeping_modes
from accel.errors import MisconfigurationException
from accel.notices import notice, printable, warn

if TYPE_CHECKING:
    from accel.trainer.module import Module
    from accel.trainer.trainer import Trainer


class ModelSummary(Callback):
    """Lists the layers down to `max_depth` (-1 for all, 0 for none), with shapes if there is `example_input_array`.

    Unlike Lightning's, it counts no FLOPs and warns of further keywords. `RichModelSummary` is the same table.
    """

    def __init__(self, max_depth: int = 1, **summarize_kwargs: Any) -> None:
        if summarize_kwargs:
            warn(f"ModelSummary prints a plain table, so {', '.join(summarize_kwargs)} has no effect. Leave it out.")
        if not isinstance(max_depth, int) or max_depth < -1:
            raise MisconfigurationException(f"ModelSummary: `max_depth` is {max_depth!r}; use a count, or -1 for all.")
        self._max_depth = max_depth

    def on_fit_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        if not self._max_depth:
            return
        layers = {
            name: layer
            for name, layer in pl_module.named_modules()
            if name and (self._max_depth == -1 or name.count(".") < self._max_depth)
        }
        shapes = _shapes(pl_module, layers)  # On all ranks: a sharded model's forward needs them all.
        if not trainer.is_global_zero:
            return
        rows = [("Name", "Type", "Params", "Mode", *(("In", "Out") if shapes else ()))]
        for name, layer in layers.items():
            size = f"{sum(p.numel() for p in _parameters(layer)):,}"
            row = (printable(name), type(layer).__name__, size, "train" if layer.training else "eval")
            rows.append(row + (shapes.get(name, ("?", "?")) if shapes else ()))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(cell.rjust(widths[i]) if i == 2 else cell.ljust(widths[i]) for i, cell in enumerate(row)).rstrip()
            for row in rows
        ]
        parameters = _parameters(pl_module)
        total = sum(p.numel() for p in parameters)
        trainable = sum(p.numel() for p in parameters if p.requires_grad)
        megabytes = sum(p.numel() * p.element_size() for p in parameters) / 1e6
        totals = f"{total:,} parameters, {trainable:,} trainable, {total - trainable:,} frozen, {megabytes:,.2f} MB"
        notice("\n".join([*(lines if layers else ()), f"{type(pl_module).__name__}: {totals}"]))


RichModelSummary = ModelSummary


def _parameters(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [parameter for parameter in module.parameters() if not torch.nn.parameter.is_lazy(parameter)]


def _shapes(module: "Module", layers: dict[str, torch.nn.Module]) -> dict[str, tuple[str, str]]:
    """Runs the example through the model, and leaves its modes and the CPU's random state as they were."""
    example = getattr(module, "example_input_array", None)
    if example is None:
        return {}
    shapes: dict[str, tuple[str, str]] = {}

    def recorder(name: str) -> Any:
        def record(layer: torch.nn.Module, inputs: Any, output: Any) -> None:
            shapes.setdefault(name, (_shape(inputs), _shape(output)))

        return record

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(module.device, module.dtype if tensor.is_floating_point() else None)

    hooks = [
        layer.register_forward_hook(recorder(name))
        for name, layer in layers.items()
        if not isinstance(layer, torch.jit.ScriptModule)
    ]
    from lightning_utilities.core.apply_func import apply_to_collection

    try:
        example = apply_to_collection(example, torch.Tensor, placed)
        with keeping_modes(module), torch.no_grad(), torch.random.fork_rng(devices=[]):
            module.eval()
            if isinstance(example, dict):
                module(**example)
            else:
                module(*(example if isinstance(example, list | tuple) else [example]))
    except Exception as error:  # A table is no reason to lose a run.
        warn(f"The model summary lacks shapes: `example_input_array` gave {type(error).__name__}: {error}")
    finally:
        for hook in hooks:
            hook.remove()
    return shapes


def _shape(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_shape, value))
    return str(list(value.shape)) if isinstance(value, torch.Tensor) else "?"
