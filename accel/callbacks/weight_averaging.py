"""Running averages of the weights, which are validated, saved and kept in place of the trained ones."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import swa_utils

from accel.callbacks.base import Callback
from accel.checkpoint.frozen import FROZEN_KEY
from accel.checkpoint.weights import (
    is_sharded,
    laid_out_like,
    load_weights,
    local_part,
    plain_name,
    sharded_like,
    whole,
)
from accel.errors import MisconfigurationException
from accel.internals import persistent_buffers
from accel.notices import warn

if TYPE_CHECKING:
    from accel.trainer.module import Module
    from accel.trainer.trainer import Trainer


class _Average:
    """One tensor for each parameter and saved buffer. Of a sharded one, it holds this rank's shard."""

    def __init__(self, module: nn.Module, device: torch.device | None, step: int) -> None:
        self.module, self._device = module, device
        self.count, self.step, self.epoch = 0, step, -1
        self._loaded: dict[str, Tensor] = {}
        """A checkpoint's values, which wait until the module is on its device."""
        self.trained: dict[str, Tensor] = {}
        """The module's own values, while it has the average in their place."""
        self.is_final = False
        """Whether the module has taken the average for good."""
        self._values: dict[str, Tensor] = {}

    def load(self, tensors: dict[str, Tensor], count: int) -> None:
        self._loaded, self._values, self.count = dict(tensors), {}, count

    def live(self) -> dict[str, Tensor]:
        saved = {id(each) for layer in self.module.modules() for each in persistent_buffers(layer).values()}
        buffers = ((name, each) for name, each in self.module.named_buffers() if id(each) in saved)
        named = (*self.module.named_parameters(), *buffers)
        return {plain_name(name): each for name, each in named if not nn.parameter.is_lazy(each)}

    def entries(self) -> list[tuple[str, Tensor, Tensor]]:
        """Each tensor's name, average and self. One that is new, or has another shape now, starts from its value."""
        found = []
        for name, tensor in self.live().items():
            if name not in self._values or self._values[name].shape != local_part(tensor).shape:
                start = self._loaded.pop(name, tensor)
                start = start if _layout(start) == _layout(tensor) else whole(start)
                start = sharded_like(tensor, start) if start.shape == tensor.shape else tensor
                # In 16 bits, a step of a thousandth is lost to rounding.
                dtype = torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype
                self._values[name] = local_part(start).to(self._device or tensor.device, dtype, copy=True)
            found.append((name, self._values[name], tensor))
        return found

    def update(self, function: Callable[..., None], use_buffers: bool) -> None:
        groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        untrained = []
        for _, average, tensor in self.entries():
            current = local_part(tensor).to(average)
            if not self.count or not (use_buffers or isinstance(tensor, nn.Parameter)):
                average.copy_(current)
                continue
            if not tensor.requires_grad:
                untrained.append((average, current, average == current))
            groups[average.device, average.dtype][0].append(average)
            groups[average.device, average.dtype][1].append(current)
        for (device, _), (averages, currents) in groups.items():
            function(averages, currents, torch.full((), self.count, device=device))
        for average, current, same in untrained:  # Rounding would wear a constant down, and turn an index 5 into 4.
            torch.where(same, current, average, out=average)
        self.count += 1

    def swap_in(self, keep_trained: bool) -> None:
        for name, average, tensor in self.entries() if self.count else ():
            if keep_trained:
                self.trained[name] = local_part(tensor).to(average.device, copy=True)
            local_part(tensor).copy_(average)

    def swap_out(self) -> None:
        trained, self.trained = self.trained, {}
        for name, tensor in self.live().items() if trained else ():
            if name in trained and trained[name].shape == local_part(tensor).shape:
                local_part(tensor).copy_(trained[name])

    def tensors(self) -> dict[str, Tensor]:
        if self._loaded and not self._values:
            return dict(self._loaded)
        return {name: laid_out_like(tensor, average) for name, average, tensor in self.entries()} if self.count else {}


class WeightAveraging(Callback):
    """Averages the weights during `fit`. Validation and checkpoints get the average, and so does the module at the end.

    The average is one more copy of the weights, and validation needs a second. Under FSDP each rank averages its own
    shards. A full checkpoint has the trained weights too, and resumes exactly.

    Unlike in Lightning, the trained weights stand in until the first update, `save_weights_only` and `test` with a
    `ckpt_path` get the average, frozen weights and constant buffers do not drift, and 16-bit weights are averaged in
    float32.

    Args:
        device: Where the average is kept, and during validation the trained weights. "cpu" keeps both off the
            accelerator. By default beside the weights.
        use_buffers: With False, buffers are copied and not averaged.
        avg_fn: As for torch's `AveragedModel`; under FSDP it is given shards. Without this or `multi_avg_fn`, all
            updates count alike.
        multi_avg_fn: Likewise, for lists of tensors.
    """

    _average: _Average | None = None

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        *,
        avg_fn: Callable[..., Tensor] | None = None,
        multi_avg_fn: Callable[..., None] | None = None,
    ) -> None:
        if avg_fn is not None and multi_avg_fn is not None:
            raise MisconfigurationException(f"{type(self).__name__} takes avg_fn or multi_avg_fn. Drop one.")
        self._device = None if device is None else torch.device(device)
        self._use_buffers, self._avg_fn, self._multi_avg_fn = use_buffers, avg_fn, multi_avg_fn

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Whether to add the weights to the average now; by default after each optimizer step. All ranks must agree.

        It is asked after each step with `step_idx`, and after each epoch with `epoch_idx`. Both count from 0.
        """
        return step_idx is not None

    def setup(self, trainer: "Trainer", pl_module: "Module", stage: str) -> None:
        if sum(isinstance(callback, WeightAveraging) for callback in trainer.callbacks) > 1:
            raise MisconfigurationException("The module can take only one average. Keep one WeightAveraging callback.")
        if stage == "fit":
            self._average = _Average(pl_module, self._device, trainer.global_step)
        elif self._average and self._average.module is not pl_module:
            self._average = None

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "Module", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        average, step = self._average, trainer.global_step
        if average and step > average.step and self.should_update(step_idx=step - 1):
            average.update(self._blend, self._use_buffers)
            average.step = step

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        average, epoch = self._average, trainer.current_epoch
        if average and epoch > average.epoch and self.should_update(epoch_idx=epoch):
            average.update(self._blend, self._use_buffers)
            average.epoch = epoch

    def _blend(self, averages: list[Tensor], currents: list[Tensor], count: Tensor) -> None:
        if self._multi_avg_fn:
            return self._multi_avg_fn(averages, currents, count)
        function = self._avg_fn or swa_utils.get_swa_avg_fn()
        for average, current in zip(averages, currents, strict=True):
            average.copy_(function(average, current, count))

    def on_validation_epoch_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._swap_in(trainer, keep_trained=True)

    def on_validation_epoch_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        if self._average:
            self._average.swap_out()

    def on_exception(self, trainer: "Trainer", pl_module: "Module", exception: BaseException) -> None:
        if self._average:
            self._average.swap_out()

    def on_train_end(self, trainer: "Trainer", pl_module: "Module") -> None:
        self._swap_in(trainer, keep_trained=False)
        if self._average:
            self._average.is_final = True

    def _swap_in(self, trainer: "Trainer", keep_trained: bool) -> None:
        if self._average and trainer.state.fn == "fit":
            self._average.swap_in(keep_trained)
            trainer.strategy.sync_buffers()  # Each rank has averaged its own batch statistics; files hold rank 0's.

    def weights_to_save(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """By their keys in `state_dict`: the averages, and the trained weights if they are out of the module."""
        average = self._average
        if not average or not average.count or average.is_final:
            return {}, {}
        own = {id(tensor): (name, value) for name, value, tensor in average.entries()}
        averaged, trained = {}, {}
        for key, tensor in average.module.state_dict(keep_vars=True).items():
            if id(tensor) in own:
                name, value = own[id(tensor)]
                averaged[plain_name(key)] = laid_out_like(tensor, value.to(tensor.dtype))
                if name in average.trained:
                    trained[plain_name(key)] = laid_out_like(tensor, average.trained[name])
        return averaged, trained

    def state_dict(self) -> dict[str, Any]:
        if not (average := self._average):
            return {}
        counters = {"latest_update_step": average.step, "latest_update_epoch": average.epoch}
        return {**counters, "n_averaged": average.count, "average": average.tensors()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (average := self._average) and "average" in state_dict:
            average.step, average.epoch = state_dict["latest_update_step"], state_dict["latest_update_epoch"]
            average.load(state_dict["average"], state_dict["n_averaged"])

    def on_save_checkpoint(self, trainer: "Trainer", pl_module: "Module", checkpoint: dict[str, Any]) -> None:
        if not self._average:
            return
        for name in checkpoint.get(FROZEN_KEY, ()):
            checkpoint["callbacks"].get(self.state_key, {}).get("average", {}).pop(name, None)
        if not trainer.strategy.sharded:  # Where Lightning looks for them.
            checkpoint["current_model_state"] = dict(checkpoint["state_dict"])
            checkpoint["averaging_state"] = {"n_averaged": torch.tensor(self._average.count)}

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "Module", checkpoint: dict[str, Any]) -> None:
        if not (average := self._average):
            return
        if trainer.state.fn != "fit":
            self._average = None  # It belongs to other weights.
        elif "accel" not in checkpoint and "current_model_state" in checkpoint:
            average.load(checkpoint["state_dict"], int(checkpoint["averaging_state"]["n_averaged"]))
            load_weights(pl_module, checkpoint["current_model_state"], pl_module.strict_loading, trainer.ckpt_path)
        elif self.state_key not in checkpoint.get("callbacks", {}):
            warn(f"The checkpoint was saved without {type(self).__name__}, so the average starts here.")


class EMAWeightAveraging(WeightAveraging):
    """An exponential moving average of the weights.

    Args:
        device: As for `WeightAveraging`.
        use_buffers: As for `WeightAveraging`.
        decay: The share of the average that each update keeps.
        update_every_n_steps: The optimizer steps between two updates; 0 for none by steps.
        update_starting_at_step: The step from which those updates are made.
        update_starting_at_epoch: From this epoch on, also update at each epoch's end. It does not delay the others.
    """

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        decay: float = 0.999,
        update_every_n_steps: int = 1,
        update_starting_at_step: int | None = None,
        update_starting_at_epoch: int | None = None,
    ) -> None:
        if isinstance(decay, bool) or not isinstance(decay, (int, float)) or not 0 <= decay <= 1:
            raise MisconfigurationException(f"EMAWeightAveraging's decay is a number from 0 to 1, not {decay!r}.")
        super().__init__(device, use_buffers, avg_fn=partial(_decayed, decay))
        self.update_every_n_steps = update_every_n_steps
        self.update_starting_at_step, self.update_starting_at_epoch = update_starting_at_step, update_starting_at_epoch

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        every, first_epoch = self.update_every_n_steps, self.update_starting_at_epoch
        if epoch_idx is not None and first_epoch is not None and epoch_idx >= first_epoch:
            return True
        has_begun = step_idx is not None and step_idx >= (self.update_starting_at_step or 0)
        return has_begun and every > 0 and (step_idx or 0) % every == 0


def _decayed(decay: float, average: Tensor, current: Tensor, count: Tensor) -> Tensor:
    return decay * average + (1 - decay) * current


def _layout(tensor: Any) -> Any:
    return is_sharded(tensor) and (tensor.device_mesh, tensor.placements)
