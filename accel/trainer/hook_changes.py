"""What hooks change and no state dict holds: modes, frozen layers, `hparams` and the Trainer's settings.

A resumed run calls `on_fit_start` and `on_train_start` again. What they did in the first run is in the checkpoint
already, so it is taken back. What they do only now, such as setting a new learning rate, stays.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from accel.callbacks import Callback
from accel.checkpoint.weights import plain_name, plain_state_dict
from accel.errors import CheckpointError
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
_SAVED_AS = {"setting": "settings", "hparam": "hparams", "data_hparam": "data_hparams"}

Key = tuple[str, str]
"""A kind ("switch", "callback", "optimizers" or one of `_SAVED_AS`) and a name."""
Option = tuple[int, int, str]
"""An optimizer's place, a group's place in it, and the name of one of its options."""

_left_by_hooks = WeakIdKeyDictionary()
"""For a module, a datamodule or a Trainer: what earlier fits changed in it, with the values before and after."""


class _Place(NamedTuple):
    owner: Any
    value: Any
    assign: Callable[[Any], None]


class HookChanges:
    """Made before the first of the start hooks."""

    def __init__(self, run: "RunState", saved: dict[str, Any], callback_states: dict[str, Any]) -> None:
        self._run, self._saved = run, saved
        self._initial = {key: _as_built(key, place) for key, place in _places(run)}
        self._hooks = sorted(getattr(hook, "__qualname__", "") for hook in run.hooks.of_users(*_START_HOOKS))
        self._set_at_start: set[Key] = {tuple(part) for part in saved.get("set_at_start", ())}
        self._repeated = set(self._set_at_start)
        self._callback_states = {
            k: snapshot(v) for k, v in callback_states.items() if ("callback", k) in self._repeated
        }
        self._options_set: dict[Option, tuple[Any, Any]] = {}
        """What `on_train_start` did to the optimizers' options: the values before and after."""
        self._left_at_start: dict[Key, Any] = {}
        """The `hparams` and settings as the start hooks set them."""
        self._first_classes = self._classes()
        self._same_hooks = saved.get("start_hooks") == self._hooks
        self.weights_were_put_back = False
        self._restore_values(early=True)  # Loaders may be built from the `hparams`.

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
        states = {key: snapshot(_state_if_ready(callback)) for key, callback in callbacks.items()}
        values, layout, options = self._values(), self._optimizer_layout(), self._options()
        tensors = plain_state_dict(run.module) if self._same_hooks else {}
        weights = {key: TensorCopy(tensor) for key, tensor in tensors.items() if is_copyable(tensor)}

        run.hooks.call(name)

        changed = dict(self._values().items() - values.items())
        self._set_at_start |= changed.keys()
        self._left_at_start |= {key: value for key, value in changed.items() if key[0] in _SAVED_AS}
        now = self._options()
        if layout != self._optimizer_layout() or differs(options, now):
            self._set_at_start.add(("optimizers", name))
        if name == "on_train_start":
            self._options_set = {k: (old, now[k]) for k, old in options.items() if k in now and differs(old, now[k])}
        for key, callback in callbacks.items():
            live = _state_if_ready(callback)
            if key in self._callback_states and live is not None and differs(self._callback_states[key], live):
                callback.load_state_dict(_placed_like(restored(self._callback_states[key]), live))
                self._callback_states[key] = snapshot(callback.state_dict())  # The callback now owns the last copy.
            elif differs(states[key], live):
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

    def _optimizer_layout(self) -> list[Any]:
        trainer = self._run.trainer
        sizes = [(id(each), [len(group["params"]) for group in each.param_groups]) for each in trainer.optimizers]
        return [sizes, [(id(c.scheduler), getattr(c.scheduler, "last_epoch", 0)) for c in trainer.lr_scheduler_configs]]

    def _options(self) -> dict[Option, Any]:
        return {
            (index, number, name): value.item() if isinstance(value, Tensor) else value
            for index, optimizer in enumerate(self._run.trainer.optimizers)
            for number, group in enumerate(optimizer.param_groups)
            for name, value in group.items()
            if _is_simple(value) or (isinstance(value, Tensor) and value.numel() == 1)
        }

    def _classes(self) -> list[str]:
        trainer = self._run.trainer
        return [
            type(each).__name__ for each in (*trainer.optimizers, *(c.scheduler for c in trainer.lr_scheduler_configs))
        ]

    def _values(self) -> dict[Key, Any]:
        return {key: place.value for key, place in _places(self._run)}

    def state_dict(self) -> dict[str, Any]:
        changed = {
            key: value
            for key, value in self._values().items()
            if key in self._set_at_start or key not in self._initial or value != self._initial[key]
        }
        pairs = {
            entry: {key[1]: (self._initial.get(key), value) for key, value in changed.items() if key[0] == kind}
            for kind, entry in _SAVED_AS.items()
        }
        return {
            "switched": {name: value for (kind, name), value in changed.items() if kind == "switch"},
            **pairs,
            "start_hooks": self._hooks,
            "set_at_start": sorted(self._set_at_start),
            "left_at_start": [(*key, value) for key, value in self._left_at_start.items()],
            "options_set_at_start": [(*key, *pair) for key, pair in self._options_set.items()],
            "classes_from_hooks": classes if (classes := self._classes()) != self._first_classes else None,
        }

    def check_classes(self) -> None:
        """Called before the optimizers are loaded. One scheduler takes another's state without a word."""
        if (saved := self._saved.get("classes_from_hooks")) and saved != (live := self._classes()):
            raise CheckpointError(
                f"{self._run.loaded_from} has the state of {', '.join(saved)}, which a hook had put in place, but this "
                f"run starts with {', '.join(live)}. Build the same in configure_optimizers or on_train_start, where "
                "`self.current_epoch` is the saved one."
            )

    def restore(self) -> set[str]:
        """Called after the start hooks. Returns the settings that came back; an argument that has changed wins."""
        switched = self._saved.get("switched", {})
        for (_, name), place in _switches(self._run):
            if name in switched:
                place.assign(switched[name])
        if self.optimizers_set_at_start:
            self._set_new_options()
        return {name for kind, name in self._restore_values(early=False) if kind == "setting"}

    def _restore_values(self, early: bool) -> set[Key]:
        """Returns those that came back. `early`, before the start hooks, only `hparams` that those did not set do."""
        kept = set()
        left = {tuple(entry[:2]): entry[2] for entry in self._saved.get("left_at_start", ())}
        for key, place in _settings(self._run):
            kind, name = key
            saved = self._saved.get(_SAVED_AS[kind], {})
            if name not in saved or (early and (kind == "setting" or key in left)):
                continue
            (first, last), initial = saved[name], self._initial.get(key)
            # A start hook may work a value out from this run's arguments, such as the number of steps.
            is_new = key in left and self._left_at_start.get(key, left[key]) != left[key]
            # A module from `load_from_checkpoint` has been built with the changed `hparams`.
            if (initial == first and not is_new) or (initial == last != first and kind != "setting"):
                place.assign(last)
                kept.add(key)
        return kept

    def _set_new_options(self) -> None:
        """The optimizers have been loaded over what `on_train_start` did. Where that was not as before, it stays."""
        earlier = {tuple(entry[:3]): entry[3:] for entry in self._saved.get("options_set_at_start", ())}
        for (index, number, name), pair in self._options_set.items():
            if not _same_change(pair, earlier.get((index, number, name))):
                group = self._run.trainer.optimizers[index].param_groups[number]
                group[name] = group[name].fill_(pair[1]) if isinstance(group[name], Tensor) else pair[1]
                notice(f"on_train_start sets {name} to {pair[1]}, which it did not in the saved run, so that stays.")

    def remember(self) -> None:
        """Called when the run ends, so that another `fit` of these objects knows what they were built with."""
        places = list(_places(self._run))
        left: dict[int, dict[Key, Any]] = {id(place.owner): {} for _, place in places}
        for key, place in places:
            _left_by_hooks[place.owner] = own = left[id(place.owner)]
            if self._initial.get(key, place.value) != place.value:
                own[key] = self._initial[key], place.value


def undo_earlier_fits(run: "RunState") -> None:
    """A checkpoint lists what had changed by then, and these objects may have gone on to a later point."""
    for key, place in _places(run):
        if (first := _as_built(key, place)) is not place.value:
            place.assign(first)


def _as_built(key: Key, place: _Place) -> Any:
    """The value from before earlier fits' hooks changed it, unless the user has set another since."""
    before, after = _left_by_hooks.get(place.owner, {}).get(key, (place.value, place.value))
    return before if after == place.value else place.value


def _places(run: "RunState") -> Iterator[tuple[Key, _Place]]:
    return chain(_switches(run), _settings(run))


def _switches(run: "RunState") -> Iterator[tuple[Key, _Place]]:
    module = run.module
    for switch, parts in (("training", module.named_modules()), ("requires_grad", module.named_parameters())):
        for name, part in parts:
            yield ("switch", plain_name(name)), _Place(module, getattr(part, switch), partial(setattr, part, switch))


def _settings(run: "RunState") -> Iterator[tuple[Key, _Place]]:
    """The Trainer's settings, and the `hparams`."""
    module, trainer = run.module, run.trainer
    for name in _SETTINGS:
        yield ("setting", name), _Place(trainer, getattr(trainer, name), partial(setattr, trainer, name))
    for kind, owner in (("hparam", module), ("data_hparam", trainer.datamodule)):
        hparams = {} if owner is None else owner.hparams
        for name, value in list(hparams.items()):
            if _is_simple(value):
                yield (kind, name), _Place(owner, value, partial(hparams.__setitem__, name))


def _is_simple(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_simple, value))
    return value is None or (isinstance(value, (int, float, str)) and value == value)


def _same_change(one: Any, other: Any) -> bool:
    """Whether two changes set the same value, or multiply by the same factor."""
    if other is None or one[1] == other[1]:
        return other is not None
    is_scaling = all(isinstance(each, float) and each for each in (*one, *other))
    return is_scaling and math.isclose(one[1] * other[0], other[1] * one[0])


def _state_if_ready(callback: Callback) -> Any:
    """A callback's state may be made by the start hook that is yet to run."""
    try:
        return callback.state_dict()
    except (AttributeError, LookupError, TypeError, AssertionError):
        return None


def _placed_like(state: Any, live: Any) -> Any:
    """The hook may have moved the callback's tensors to the device."""
    if isinstance(state, Tensor) and isinstance(live, Tensor):
        return state.to(live.device)
    if isinstance(state, dict) and isinstance(live, dict):
        state.update({key: _placed_like(value, live.get(key)) for key, value in state.items()})
    elif isinstance(state, list) and isinstance(live, list) and len(state) == len(live):
        state[:] = map(_placed_like, state, live)
    return state
