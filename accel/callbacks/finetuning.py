"""Freezing layers before training, and releasing them on a schedule."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from accel.callbacks.base import Callback
from accel.checkpoint.weights import plain_name
from accel.errors import MisconfigurationException
from accel.notices import notice, warn
from accel.strategies.base import parameters_of

if TYPE_CHECKING:
    from accel.trainer.module import Module
    from accel.trainer.trainer import Trainer

Layers = nn.Module | Iterable[Any]
_BATCH_NORM: Any = nn.SyncBatchNorm.__base__  # The class that all kinds of batch norm share has no public name.
_STATISTICS_KEY = "accel_tracks_running_stats"


class BaseFinetuning(Callback):
    """Override `freeze_before_training` and `finetune_function`. Give the optimizer only the unfrozen parameters.

    A scheduler that keeps a value for each group, such as `LambdaLR`, does not know the added ones. Unlike in
    Lightning, a resumed run has the unfrozen layers as they were, and parameters are told apart by identity, not by
    their values.
    """

    _in_lightnings_groups: Collection[str] = ()

    def freeze_before_training(self, pl_module: "Module") -> None:
        """Called before `configure_optimizers`."""
        raise NotImplementedError(f"{type(self).__name__} does not define `freeze_before_training`.")

    def finetune_function(self, pl_module: "Module", epoch: int, optimizer: Optimizer) -> None:
        """Called for each optimizer at the start of each epoch."""
        raise NotImplementedError(f"{type(self).__name__} does not define `finetune_function`.")

    @staticmethod
    def flatten_modules(modules: Layers) -> list[nn.Module]:
        """The layers that have no children, or have parameters of their own."""
        if not isinstance(modules, nn.Module):
            return [layer for part in modules for layer in BaseFinetuning.flatten_modules(part)]
        return [each for each in modules.modules() if not list(each.children()) or list(each.parameters(recurse=False))]

    @staticmethod
    def filter_params(modules: Layers, train_bn: bool = True, requires_grad: bool = True) -> Iterator[nn.Parameter]:
        """The parameters with this `requires_grad`; those of batch norms only with `train_bn`."""
        for layer in BaseFinetuning.flatten_modules(modules):
            if train_bn or not isinstance(layer, _BATCH_NORM):
                yield from (each for each in layer.parameters(recurse=False) if each.requires_grad == requires_grad)

    @staticmethod
    def make_trainable(modules: Layers) -> None:
        """Unfreeze the parameters, and let batch norms update their statistics."""
        for layer in BaseFinetuning.flatten_modules(modules):
            _set_trainable(layer, True)

    @staticmethod
    def freeze_module(module: nn.Module) -> None:
        """Freeze one layer's own parameters and statistics, and not its children's."""
        _set_trainable(module, False)

    @staticmethod
    def freeze(modules: Layers, train_bn: bool = True) -> None:
        """Freeze these layers. With `train_bn`, their batch norms are trained."""
        for layer in BaseFinetuning.flatten_modules(modules):
            _set_trainable(layer, train_bn and isinstance(layer, _BATCH_NORM))

    @staticmethod
    def filter_on_optimizer(optimizer: Optimizer, params: Iterable[Any]) -> list[Any]:
        """Those parameters that the optimizer does not have yet."""
        held, given = set(map(id, parameters_of(optimizer))), {id(each): each for each in params}
        if known := held & given.keys():
            warn(
                f"The optimizer has {len(known)} of the unfrozen parameters already, and they stay in their groups. "
                "For a rate of their own, leave them out in configure_optimizers."
            )
        return [each for key, each in given.items() if key not in held]

    @staticmethod
    def unfreeze_and_add_param_group(
        modules: Layers,
        optimizer: Optimizer,
        lr: float | None = None,
        initial_denom_lr: float = 10.0,
        train_bn: bool = True,
    ) -> None:
        """Unfreeze these layers as a new group, at `lr` or else the first group's rate over `initial_denom_lr`.

        Without `train_bn`, their batch norms are left out of the group.
        """
        modules = modules if isinstance(modules, nn.Module) else list(modules)  # A generator can be read only once.
        BaseFinetuning.make_trainable(modules)
        found = BaseFinetuning.filter_params(modules, train_bn)
        if added := BaseFinetuning.filter_on_optimizer(optimizer, found):
            rate = optimizer.param_groups[0]["lr"] / initial_denom_lr if lr is None else float(lr)
            optimizer.add_param_group({"params": added, "lr": rate})

    def setup(self, trainer: "Trainer", pl_module: "Module", stage: str) -> None:
        self.freeze_before_training(pl_module)

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        for optimizer in trainer.optimizers:
            self.finetune_function(pl_module, trainer.current_epoch, optimizer)

    # The Trainer brings back `requires_grad` and the added groups, but not what batch norms do with their statistics.

    def on_save_checkpoint(self, trainer: "Trainer", pl_module: "Module", checkpoint: dict[str, Any]) -> None:
        checkpoint[_STATISTICS_KEY] = {name: layer.track_running_stats for name, layer in _batch_norms(pl_module)}

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "Module", checkpoint: dict[str, Any]) -> None:
        for name, layer in _batch_norms(pl_module):
            layer.track_running_stats = checkpoint.get(_STATISTICS_KEY, {}).get(name, layer.track_running_stats)
        state = checkpoint.get("callbacks", {}).get(self.state_key, {})
        if trainer.state.fn == "fit" and (by_optimizer := state.get("internal_optimizer_metadata")):
            names = [[group["params"] for group in by_optimizer[index]] for index in sorted(by_optimizer)]
            checkpoint["optimizer_parameter_names"] = names
            self._in_lightnings_groups = {name for groups in names for group in groups for name in group}

    def on_fit_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        """A file of Lightning's does not say what was unfrozen, but those layers had joined an optimizer."""
        names, self._in_lightnings_groups = self._in_lightnings_groups, ()
        held = set(map(id, parameters_of(*trainer.optimizers)))
        for name, parameter in pl_module.named_parameters():
            if name in names and id(parameter) not in held:
                _set_trainable(pl_module.get_submodule(name.rpartition(".")[0]), True)


class BackboneFinetuning(BaseFinetuning):
    """Freezes `pl_module.backbone`, but for its batch norms, until an epoch. Then its rate rises from a low start.

    Args:
        unfreeze_backbone_at_epoch: The epoch in which the backbone joins the optimizer, as a new group.
        lambda_func: Each later epoch multiplies the backbone's rate by `lambda_func(epoch + 1)`. By default it doubles.
        backbone_initial_ratio_lr: The backbone's first rate, as a share of the first group's.
        backbone_initial_lr: That rate itself, in place of the share.
        should_align: Keep the rate from rising past the first group's.
        initial_denom_lr: Ignored as in Lightning, with a warning if it asks for another first rate.
        train_bn: Whether the backbone's batch norms may join the new group.
        verbose: Report both rates in each epoch.
        rounding: The decimals in that report.

    Attributes:
        previous_backbone_lr: The rate that it set last, or None.
    """

    def __init__(
        self,
        unfreeze_backbone_at_epoch: int = 10,
        lambda_func: Callable[[int], float] | None = None,
        backbone_initial_ratio_lr: float = 0.1,
        backbone_initial_lr: float | None = None,
        should_align: bool = True,
        initial_denom_lr: float = 10.0,
        train_bn: bool = True,
        verbose: bool = False,
        rounding: int = 12,
    ) -> None:
        self.unfreeze_backbone_at_epoch, self.lambda_func = unfreeze_backbone_at_epoch, lambda_func or _doubling
        self.backbone_initial_ratio_lr, self.backbone_initial_lr = backbone_initial_ratio_lr, backbone_initial_lr
        self.should_align, self.initial_denom_lr, self.train_bn = should_align, initial_denom_lr, train_bn
        self.verbose, self.rounding = verbose, rounding
        self.previous_backbone_lr: float | None = None
        agrees = backbone_initial_lr is not None or math.isclose(initial_denom_lr * backbone_initial_ratio_lr, 1)
        is_unread = type(self).finetune_function is BackboneFinetuning.finetune_function
        if initial_denom_lr != 10 and is_unread and not agrees:
            warn(
                f"BackboneFinetuning does not divide by initial_denom_lr={initial_denom_lr}, and nor does Lightning's. "
                f"Pass backbone_initial_ratio_lr=1/{initial_denom_lr} for that rate."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"previous_backbone_lr": self.previous_backbone_lr}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.previous_backbone_lr = state_dict["previous_backbone_lr"]

    def freeze_before_training(self, pl_module: "Module") -> None:
        self.freeze(_backbone(pl_module))

    def finetune_function(self, pl_module: "Module", epoch: int, optimizer: Optimizer) -> None:
        if epoch < self.unfreeze_backbone_at_epoch:
            return
        head, rate = float(optimizer.param_groups[0]["lr"]), self.backbone_initial_lr
        # A run may also be resumed, with this callback added, after the epoch has passed.
        if epoch == self.unfreeze_backbone_at_epoch or self.previous_backbone_lr is None:
            rate = head * self.backbone_initial_ratio_lr if rate is None else rate
            self.unfreeze_and_add_param_group(_backbone(pl_module), optimizer, rate, train_bn=self.train_bn)
        else:
            rate = self.previous_backbone_lr * self.lambda_func(epoch + 1)
            optimizer.param_groups[-1]["lr"] = rate = min(rate, head) if self.should_align else rate
        self.previous_backbone_lr = rate
        if self.verbose:
            rates = round(rate, self.rounding), round(head, self.rounding)
            notice(f"Epoch {epoch}: the backbone learns at {rates[0]}, and the first group at {rates[1]}.")


def _doubling(epoch: int) -> float:
    return 2.0


def _backbone(module: "Module") -> nn.Module:
    if not isinstance(backbone := getattr(module, "backbone", None), nn.Module):
        raise MisconfigurationException(
            f"BackboneFinetuning needs a layer called `backbone`, which {type(module).__name__} lacks before `setup`. "
            "Set it in the constructor, or subclass BaseFinetuning."
        )
    return backbone


def _set_trainable(layer: nn.Module, trainable: bool) -> None:
    if isinstance(layer, _BATCH_NORM):
        layer.track_running_stats = trainable
    for parameter in layer.parameters(recurse=False):
        parameter.requires_grad_(trainable)


def _batch_norms(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((plain_name(name), layer) for name, layer in module.named_modules() if isinstance(layer, _BATCH_NORM))
