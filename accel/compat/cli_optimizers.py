"""LightningCLI's top-level `optimizer` and `lr_scheduler`, which take the place of `configure_optimizers`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler


class ReduceLROnPlateau(lr_scheduler.ReduceLROnPlateau):
    """torch's scheduler, with the name of the metric that it watches."""

    def __init__(self, optimizer: Optimizer, monitor: str, **kwargs: Any) -> None:
        super().__init__(optimizer, **kwargs)
        self.monitor = monitor


@dataclass
class ConfiguredOptimizers:
    """A module's `configure_optimizers`. It reads the parameters when called, so after they are placed or sharded."""

    module: nn.Module
    optimizer: Callable[[Any], Optimizer]
    scheduler: Callable[[Optimizer], Any] | None

    def __call__(self) -> Any:
        optimizer = self.optimizer(self.module.parameters())
        if self.scheduler is None:
            return optimizer
        scheduler = self.scheduler(optimizer)
        entry = {"scheduler": scheduler, "monitor": getattr(scheduler, "monitor", None)}
        return {"optimizer": optimizer, "lr_scheduler": entry}

    @property
    def __code__(self) -> Any:
        """What `is_overridden` compares."""
        return type(self).__call__.__code__
