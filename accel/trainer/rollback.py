"""Where a checkpoint's main entries are not the state that training goes on from.

Hooks run at the end of a run that a longer run would not have called there, and a file that is ranked by a score holds
the weights that got it. The checkpoint then has a patch, a list of paths and values, which a resumed `fit` applies.
"""

import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from accel.checkpoint.weights import is_sharded, plain_parameters, plain_state_dict
from accel.strategies import Strategy
from accel.trainer.snapshots import (
    MISSING,
    Path,
    TensorCopy,
    differences,
    differs,
    is_copyable,
    restored,
    snapshot,
    value_at,
)

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState

Patch = list[tuple[Path, Any]]
_MODULES_OWN = set(vars(nn.Module()))
_SHARDED_ENTRIES = ("state_dict", "optimizer_states")
_HOOKS_AROUND_A_SCORE = (
    *(f"on_validation_{name}" for name in ("model_eval", "start", "epoch_start", "batch_start", "epoch_end", "end")),
    *("on_validation_model_train", "on_train_epoch_end"),
)


class Rollback:
    """Entries of a checkpoint, as they were before some hooks ran."""

    def __init__(self, strategy: Strategy, entries: dict[Path, Any], owners: Sequence[Any] = ()) -> None:
        """The plain attributes of `owners` are copied too."""
        self._strategy = strategy
        writes = strategy.is_global_zero or strategy.sharded
        self._saved = {path: snapshot(value) for path, value in entries.items()} if writes else {}
        self._attributes = [
            (owner, name, snapshot(value))
            for owner in owners
            for name, value in vars(owner).items()
            if name not in _MODULES_OWN and _is_plain(value)
        ]

    def keep_changes(self, checkpoint: dict[str, Any]) -> None:
        """Drop what the hooks have not changed, so that what the user changes later is saved as it is."""
        self._saved, self._attributes = self._changed(checkpoint), self._changed_attributes()

    def patch(self, checkpoint: dict[str, Any]) -> Patch:
        return [(path, restored(value)) for path, value in self._changed(checkpoint).items()]

    @contextmanager
    def earlier_attributes(self) -> Iterator[bool]:
        """Puts them back for a block, and says whether any had changed. All ranks call this together."""
        changed = self._changed_attributes()
        live = [(owner, name, vars(owner).get(name)) for owner, name, _ in changed]
        for owner, name, old in changed:
            vars(owner)[name] = restored(old)
        try:
            yield self._strategy.communicator.any("what hooks changed", bool(changed))
        finally:
            for owner, name, value in live:
                vars(owner)[name] = value

    def _changed_attributes(self) -> list[tuple[Any, str, Any]]:
        return [(owner, name, old) for owner, name, old in self._attributes if differs(old, vars(owner).get(name))]

    def _changed(self, checkpoint: dict[str, Any]) -> dict[Path, Any]:
        found = [
            (root, rest) for root, old in self._saved.items() for rest in differences(old, value_at(checkpoint, root))
        ]
        sharded = {
            (root, rest): None
            for root, rest in found
            if root[0] in _SHARDED_ENTRIES or is_sharded(value_at(checkpoint, root + rest))
        }
        places = [place for place in found if place not in sharded] + _on_any_rank(self._strategy, list(sharded))
        return {root + rest: value_at(self._saved[root], rest) for root, rest in places}


class ScoredWeights:
    """The weights that the latest validation scored, where hooks may have swapped others in or changed them since."""

    def __init__(self, run: "RunState") -> None:
        self._run, self._strategy = run, run.strategy
        self._copies: dict[str, TensorCopy] = {}
        self._buffers_before: dict[str, TensorCopy] | None = None
        self._wanted = False

    @contextmanager
    def validating(self) -> Iterator[None]:
        run = self._run
        ranks_files = any(getattr(saver, "monitor", None) for saver in run.trainer.checkpoint_callbacks)
        writes = self._strategy.is_global_zero or self._strategy.sharded
        self.forget()
        if not (ranks_files and writes and run.hooks.of_users(*_HOOKS_AROUND_A_SCORE)):
            yield
            return
        parameters = plain_parameters(run.module)
        self._buffers_before = {name: TensorCopy(each) for name, each in self._tensors() if name not in parameters}
        yield
        self._buffers_before = None
        # A buffer that validation itself has set, such as a threshold, belongs with the score.
        self._copies.update({name: TensorCopy(each) for name, each in self._tensors() if name not in self._copies})

    def after_step(self) -> None:
        """Called after each validation step. The first one has seen the weights that are scored."""
        if (before := self._buffers_before) is not None:
            self._buffers_before = None
            swapped = (
                entry for entry in self._tensors() if not (entry[0] in before and before[entry[0]].equals(entry[1]))
            )
            self._copies = {name: TensorCopy(tensor) for name, tensor in swapped}

    def forget(self) -> None:
        self._copies = {}

    @contextmanager
    def in_files(self, wanted: bool) -> Iterator[None]:
        """Checkpoints that are written in this block hold the scored weights."""
        self._wanted = wanted
        try:
            yield
        finally:
            self._wanted = False

    def replacements(self, state_dict: dict[str, Any]) -> dict[str, Tensor]:
        """All ranks call this together."""
        if not self._wanted:
            return {}
        changed = [
            name for name, old in self._copies.items() if name in state_dict and not old.equals(state_dict[name])
        ]
        return {name: self._copies[name].tensor() for name in _on_any_rank(self._strategy, changed)}

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        return (entry for entry in plain_state_dict(self._run.module).items() if is_copyable(entry[1]))


def _is_plain(value: Any) -> bool:
    """Numbers, text and tensors, and containers of those."""
    if isinstance(value, (dict, list, tuple, set)):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (numbers.Number, str)) or type(value) is Tensor


def _on_any_rank(strategy: Strategy, own: list[Any]) -> list[Any]:
    """A change may have touched only some ranks' shards of a tensor, and all must then save theirs."""
    if not strategy.sharded:
        return own
    return list(
        dict.fromkeys(item for part in strategy.communicator.gather("what hooks changed", own) for item in part)
    )


def apply_patch(checkpoint: dict[str, Any], patch: Patch) -> None:
    for path, value in patch:
        if (parent := value_at(checkpoint, path[:-1])) is not MISSING:  # An `on_save_checkpoint` may have dropped it.
            parent[path[-1]] = value
