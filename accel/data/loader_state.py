"""What a loader carries from one epoch to the next: its generators, and what its samplers keep for themselves."""

import copy
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler

from accel.data.batches import fingerprint
from accel.data.generators import attributes_of, generators_in, get_state, is_generator, parts_of, set_state
from accel.data.packing import Attribute, assign, is_too_large, sample, try_to_pack
from accel.data.samplers import comes_from, is_stateful, samplers_of
from accel.notices import warn


class LoaderState:
    """Takes and restores snapshots of plain values.

    Samplers, iterable datasets and whatever has a `set_epoch` decide the order. Their attributes are saved only once
    they have changed, which keeps a checkpoint small and lets a new run's arguments win.
    """

    def __init__(self, loader: Any, asked: bool = False) -> None:
        """With `asked`, the loader or its dataset is saved through its own `state_dict`."""
        self._loader, self._asked = None if isinstance(loader, (list, tuple)) else loader, asked
        self._first: dict[str, tuple[Any, list[Any], Any]] = {}
        """Each attribute as it was at first: the object, its items if it is a list, and its packed form."""
        self._too_large: dict[str, Any] = {}
        """A sample of each array that is not copied."""
        for attribute in self._attributes(parts_of(self._loader)):
            path, value, _ = attribute
            if is_too_large(attribute):
                self._too_large[path] = sample(value)
            else:
                items = list(value) if isinstance(value, list) else []
                self._first[path] = value, items, try_to_pack(attribute, value, items)
        self._changed: set[str] = set()

    def generators(self) -> dict[str, Any]:
        return generators_in(parts_of(self._loader))

    def snapshot(self) -> dict[str, Any]:
        parts, attributes, lost = parts_of(self._loader), {}, []
        for attribute in self._attributes(parts):
            path, value, _ = attribute
            if is_too_large(attribute):
                lost += [path] if self._too_large.setdefault(path, mark := sample(value)) != mark else []
                continue
            first, items, packed_first = self._first.get(path, (None, [], None))
            packed = try_to_pack(attribute, first, items)
            if packed is not None and (packed != packed_first or path in self._changed):
                self._changed.add(path)
                attributes[path] = packed, value is first
        for path in lost:
            self._leave_out(path, attributes)
        return {
            "generators": {path: get_state(generator) for path, generator in generators_in(parts).items()},
            "samplers": {path: copy.deepcopy(each.state_dict()) for path, each in self._stateful(parts).items()},
            "epochs": {path: part.epoch for path, part in parts.items() if _counts_epochs(part)},
            "attributes": attributes,
        }

    def _leave_out(self, lost: str, attributes: dict[str, Any]) -> None:
        """Labels that came back in their shuffled order, without their features, would belong to other samples."""
        warn(
            f"{lost} changes as it is read and is too large to save, so a resumed run will have its samples in another "
            "order. Shuffle a list of indices in its place."
        )
        for path, (packed, _) in list(attributes.items()):
            if path.rpartition(".")[0] == lost.rpartition(".")[0] and packed[0] != "atom":
                self._changed.discard(path)
                del attributes[path]

    def completed(self, earlier: Any) -> Any:
        """An earlier snapshot, with the first values of the attributes that have changed only since."""
        if not isinstance(earlier, dict):
            return earlier
        firsts = {path: (first[2], True) for path, first in self._first.items() if path in self._changed and first[2]}
        return {**earlier, "attributes": firsts | earlier["attributes"]}

    def for_other_ranks(self, snapshot: dict[str, Any]) -> dict[str, Any]:
        """The part that ranks share in order to deal. A dataset's generators stay each rank's own."""
        of_order = generators_in(parts_of(self._loader, without=getattr(self._loader, "dataset", None)))
        shared = {id(each) for path, each in of_order.items() if not path.startswith("loader.collate_fn")}
        paths = [path for path, generator in self.generators().items() if id(generator) in shared]
        return {"generators": {path: snapshot["generators"][path] for path in paths}, "samplers": snapshot["samplers"]}

    def restore(self, snapshot: Any, in_mid_epoch: bool = False) -> None:
        """In mid-epoch a sampler loads its state only if it differs, since loading may also act on the next epoch."""
        if isinstance(snapshot, list):
            return self._restore_format_1(snapshot)
        parts = parts_of(self._loader)
        for path, epoch in snapshot.get("epochs", {}).items():
            if _counts_epochs(part := parts.get(path)) and part.epoch != epoch:  # type: ignore[union-attr]
                parts[path].set_epoch(epoch)
        parts = parts_of(self._loader)  # `set_epoch` may have made a generator.
        for path, sampler in self._stateful(parts).items():
            saved = snapshot["samplers"].get(path)
            if saved is not None and not (in_mid_epoch and fingerprint(saved) == fingerprint(sampler.state_dict())):
                sampler.load_state_dict(copy.deepcopy(saved))
        owners = self._owners(parts)
        for path, (packed, in_place) in snapshot.get("attributes", {}).items():
            owner, _, name = path.rpartition(".")
            if owner in owners:
                self._changed.add(path)
                assign(owners[owner], name, packed, in_place, self._first.get(path, (None, []))[1])
        for path, generator in generators_in(parts).items():
            if path in snapshot["generators"]:
                set_state(generator, snapshot["generators"][path])

    def _restore_format_1(self, states: list[Any]) -> None:
        samplers = samplers_of(self._loader)
        owned = [value for owner in (self._loader, *samplers) for value in attributes_of(owner).values()]
        found = {id(each): each for each in (*filter(is_generator, owned), *filter(is_stateful, samplers))}
        for each, state in zip(found.values(), states, strict=False):
            if is_generator(each):
                set_state(each, state)
            else:
                each.load_state_dict(copy.deepcopy(state))

    def _samplers(self, parts: dict[str, Any]) -> set[int]:
        loaders = [self._loader, *(part for part in parts.values() if isinstance(part, DataLoader))]
        return {id(sampler) for loader in loaders for sampler in samplers_of(loader)}

    def _stateful(self, parts: dict[str, Any]) -> dict[str, Any]:
        samplers = self._samplers(parts)
        return {path: part for path, part in parts.items() if id(part) in samplers and is_stateful(part)}

    def _owners(self, parts: dict[str, Any]) -> dict[str, Any]:
        samplers = self._samplers(parts)

        def decides_order(part: Any) -> bool:
            if id(part) in samplers:
                return not is_stateful(part)
            if isinstance(part, nn.Module) or comes_from(part, "datasets", "torchdata"):
                return False
            chosen = part is self._loader or isinstance(part, (Sampler, IterableDataset)) or _has_set_epoch(part)
            return chosen and not (self._asked and is_stateful(part))

        return {path: part for path, part in parts.items() if decides_order(part)}

    def _attributes(self, parts: dict[str, Any]) -> Iterator[Attribute]:
        """A sampler that is itself a list has that as its attribute, without a name."""
        dataset, samplers = getattr(self._loader, "dataset", self), self._samplers(parts)
        for path, owner in self._owners(parts).items():
            for name, value in (attributes_of(owner) | ({"": owner} if isinstance(owner, list) else {})).items():
                if value is not dataset:
                    yield Attribute(f"{path}.{name}", value, id(owner) in samplers or isinstance(owner, Sampler))


def _has_set_epoch(part: Any) -> bool:
    return hasattr(type(part), "set_epoch")


def _counts_epochs(part: Any) -> bool:
    return _has_set_epoch(part) and type(getattr(part, "epoch", None)) is int
