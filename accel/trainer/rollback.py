"""Where a checkpoint's main entries are not the state that training goes on from.

Hooks run at the end of a run that a longer run would not have called there, and a file that is ranked by a score holds
the weights that got it. The checkpoint then has a patch, a list of paths and values, which a resumed `fit` applies.
"""

import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from accel.checkpoint.trees import MISSING, Keys, value_at
from accel.checkpoint.weights import is_sharded
from accel.strategies import Strategy
from accel.trainer.snapshots import differences, differs, restored, snapshot

Patch = list[tuple[Keys, Any]]
_MODULES_OWN = set(vars(nn.Module()))
_SHARDED_ENTRIES = ("state_dict", "optimizer_states")


class Rollback:
    """Entries of a checkpoint, as they were before some hooks ran."""

    def __init__(self, strategy: Strategy, entries: dict[Keys, Any], owners: Sequence[Any] = ()) -> None:
        """The plain attributes of `owners` are copied too."""
        self._strategy = strategy
        writes = strategy.is_global_zero or strategy.sharded
        self._saved = {path: snapshot(value) for path, value in entries.items()} if writes else {}
        self._attributes = [(owner, name, snapshot(value)) for owner in owners for name, value in _plain(owner)]
        self._names = [(owner, set(vars(owner))) for owner in owners]

    def keep_changes(self, checkpoint: dict[str, Any]) -> None:
        """Drop what the hooks have not changed, so that what the user changes later is saved as it is."""
        self._saved, self._attributes = self._changed(checkpoint), self._changed_attributes()
        self._names = []

    def patch(self, checkpoint: dict[str, Any]) -> Patch:
        return [(path, restored(value)) for path, value in self._changed(checkpoint).items()]

    @contextmanager
    def earlier_attributes(self) -> Iterator[bool]:
        """Puts them back for a block, and says whether any had changed. All ranks call this together."""
        changed = self._changed_attributes()
        live = [(owner, name, vars(owner).get(name)) for owner, name, _ in changed]
        for owner, name, old in changed:
            vars(owner)[name] = restored(old)
            if old is MISSING:
                del vars(owner)[name]
        try:
            yield self._strategy.communicator.any("what hooks changed", bool(changed))
        finally:
            for owner, name, value in live:
                vars(owner)[name] = value

    def _changed_attributes(self) -> list[tuple[Any, str, Any]]:
        new = [(owner, name, MISSING) for owner, had in self._names for name, _ in _plain(owner) if name not in had]
        return new + [entry for entry in self._attributes if differs(entry[2], vars(entry[0]).get(entry[1]))]

    def _changed(self, checkpoint: dict[str, Any]) -> dict[Keys, Any]:
        found = [
            (root, rest) for root, old in self._saved.items() for rest in differences(old, value_at(checkpoint, root))
        ]
        sharded = {
            (root, rest): None
            for root, rest in found
            if root[0] in _SHARDED_ENTRIES or is_sharded(value_at(checkpoint, root + rest))
        }
        places = [place for place in found if place not in sharded] + on_any_rank(self._strategy, list(sharded))
        return {root + rest: value_at(self._saved[root], rest) for root, rest in places}


def _plain(owner: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(owner).items() if name not in _MODULES_OWN and _is_plain(value)]


def _is_plain(value: Any) -> bool:
    """Numbers, text and tensors, and containers of those."""
    if isinstance(value, (dict, list, tuple, set)):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (numbers.Number, str)) or type(value) is Tensor


def on_any_rank(strategy: Strategy, own: list[Any]) -> list[Any]:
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
