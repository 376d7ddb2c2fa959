"""What hooks change and no state dict holds: modes, frozen layers and the Trainer's settings.

A resumed run calls `on_fit_start` and `on_train_start` again. What they did in the first run is in the checkpoint
already, so it is taken back. What they do only now, such as setting a new learning rate, stays.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from accel.checkpoint.weights import plain_name, plain_state_dict
from accel.notices import notice
from accel.trainer.snapshots import TensorCopy, differs, is_copyable, restored, snapshot

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState

_SETTINGS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "val_check_interval", "check_val_every_n_epoch"),
    *("limit_train_batches", "limit_val_batches", "reload_dataloaders_every_n_epochs", "log_every_n_steps"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
)
_START_HOOKS = ("on_fit_start", "on_train_start")


class HookChanges:
    """Made before the first of the start hooks."""

    def __init__(self, run: "RunState", saved: dict[str, Any]) -> None:
        self._run, self._saved = run, saved
        self._initial = self._values()
        self._hooks = sorted(getattr(hook, "__qualname__", "") for hook in run.hooks.of_users(*_START_HOOKS))
        self._set_at_start: set[tuple[str, str]] = {tuple(part) for part in saved.get("set_at_start", ())}
        """Pairs of a kind ("switch", "setting", "callback" or "optimizers") and a name."""
        self._repeated = set(self._set_at_start)
        self._same_hooks = saved.get("start_hooks") == self._hooks
        self.weights_were_put_back = False

    @property
    def optimizers_set_at_start(self) -> bool:
        """Whether `on_train_start` changed the optimizers in the saved run, which are then loaded after it."""
        return ("optimizers", "on_train_start") in self._repeated

    def call_start_hook(self, name: str) -> None:
        run = self._run
        owners = [getattr(hook, "__self__", None) for hook in run.hooks.of_users(name)]
        if not owners:
            return run.hooks.call(name)
        callbacks = {each.state_key: each for each in run.trainer.callbacks if any(each is owner for owner in owners)}
        states = {key: snapshot(callback.state_dict()) for key, callback in callbacks.items()}
        values, options = self._values(), snapshot(self._optimizer_options())
        tensors = plain_state_dict(run.module) if self._same_hooks else {}
        weights = {key: TensorCopy(tensor) for key, tensor in tensors.items() if is_copyable(tensor)}

        run.hooks.call(name)

        self._set_at_start |= {key for key, _ in self._values().items() - values.items()}
        if differs(options, self._optimizer_options()):
            self._set_at_start.add(("optimizers", name))
        for key, callback in callbacks.items():
            if ("callback", key) in self._repeated:
                callback.load_state_dict(restored(states[key]))
            elif differs(states[key], callback.state_dict()):
                self._set_at_start.add(("callback", key))
        self._put_back(weights, name)

    def _put_back(self, weights: dict[str, TensorCopy], hook: str) -> None:
        live = plain_state_dict(self._run.module) if weights else {}
        if changed := [name for name, old in weights.items() if name in live and not old.equals(live[name])]:
            for name in changed:
                weights[name].copy_to(live[name])
            more = f" and {len(changed) - 1} more" if changed[1:] else ""
            notice(
                f"{hook} changed {changed[0]}{more}. The saved run had called it too, so the checkpoint's values stay."
            )
        if weights:
            self.weights_were_put_back |= self._run.strategy.communicator.any(
                "what a start hook changed", bool(changed)
            )

    def _optimizer_options(self) -> list[Any]:
        trainer = self._run.trainer
        groups = [
            {**group, "params": len(group["params"])} for each in trainer.optimizers for group in each.param_groups
        ]
        schedules = [getattr(config.scheduler, "last_epoch", None) for config in trainer.lr_scheduler_configs]
        return [list(map(id, trainer.optimizers)), groups, schedules]

    def _values(self) -> dict[tuple[str, str], Any]:
        values = {("switch", name): getattr(owner, switch) for name, owner, switch in _switches(self._run.module)}
        return values | {("setting", name): getattr(self._run.trainer, name) for name in _SETTINGS}

    def state_dict(self) -> dict[str, Any]:
        changed = {
            key: value
            for key, value in self._values().items()
            if key in self._set_at_start or value != self._initial.get(key)
        }
        settings = {key[1]: (self._initial[key], value) for key, value in changed.items() if key[0] == "setting"}
        return {
            "switched": {name: value for (kind, name), value in changed.items() if kind == "switch"},
            "settings": settings,
            "start_hooks": self._hooks,
            "set_at_start": sorted(self._set_at_start),
        }

    def restore(self) -> set[str]:
        """Called after the start hooks. Returns the settings that came back; an argument that has changed wins."""
        switched, settings = self._saved.get("switched", {}), self._saved.get("settings", {})
        for name, owner, switch in _switches(self._run.module):
            if name in switched:
                setattr(owner, switch, switched[name])
        kept = {name for name, (argument, _) in settings.items() if argument == self._initial["setting", name]}
        for name in kept:
            setattr(self._run.trainer, name, settings[name][1])
        return kept


def _switches(module: nn.Module) -> Iterator[tuple[str, Any, str]]:
    for name, layer in module.named_modules():
        yield plain_name(name), layer, "training"
    for name, parameter in module.named_parameters():
        yield plain_name(name), parameter, "requires_grad"
