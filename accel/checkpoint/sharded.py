"""A sharded checkpoint: a folder with each rank's shards, and an ordinary checkpoint that names them."""

import os
import shutil
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from accel.checkpoint import background, folders
from accel.checkpoint.archive import safely_loadable
from accel.checkpoint.atomic import remove_abandoned, temporary_beside
from accel.checkpoint.files import as_stored, write_stored
from accel.checkpoint.remote import Remote, StorageError
from accel.checkpoint.storage import AnyPath, scratch_folder
from accel.checkpoint.trees import Keys, replaced
from accel.checkpoint.weights import is_sharded
from accel.distributed.group import Group
from accel.errors import CheckpointError
from accel.notices import warn

_MARK = "accel_shard"


def save_sharded(checkpoint: dict[str, Any], path: AnyPath, group: Group) -> None:
    """Every rank writes its part of each DTensor in the dicts, lists and tuples. The rest is rank 0's.

    torch plans who writes what, and the writing follows apart from that, so a thread can do it without collectives.
    """
    path = Path(os.path.abspath(path)) if isinstance(path, Path) else path
    shards: dict[str, Any] = {}

    def set_aside(tensor: Any, keys: Keys) -> Any:
        name = "/".join(map(str, keys))
        name = f"{name}#{len(shards)}" if name in shards else name
        shards[name] = tensor
        return {_MARK: name, "shape": list(tensor.shape), "dtype": tensor.dtype}

    meta = replaced(checkpoint, is_sharded, set_aside)
    cleanup, collector, is_first = ExitStack(), background.collector(), group.topology.rank == 0
    keep = collector.snapshot if collector else lambda value: value
    if isinstance(path, Path):
        staging = group.broadcast("naming a checkpoint's folder", temporary_beside(path))
        writer = _Writer(staging)
        if is_first:
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
    else:  # Each rank has a folder of its own, on its own host.
        tag = group.broadcast("naming a checkpoint's files", os.urandom(6).hex())
        staging = cleanup.enter_context(scratch_folder())
        writer = _Writer(staging, path, tag)

    stored: dict[str, Any] = {}
    written: list[tuple[Any, Any]] = []

    def prepare() -> None:
        folders.check_destination(path)
        if isinstance(path, Path):
            remove_abandoned(path.parent)
        stored.update(keep(as_stored(meta)))

    def plan() -> None:
        dcp.save(shards, storage_writer=writer, process_group=group.process_group)
        if collector:
            writer.pieces = keep({index: piece.detach().cpu() for index, piece in writer.pieces.items()})

    def gather() -> None:
        written.extend(group.gather_to_rank_zero("the shards' checksums", (writer.results, writer.checksums)))

    def finish() -> None:
        checksums = {name: pieces for _, rank in written for name, pieces in rank.items()}
        checksums |= writer.write_index([results for results, _ in written])
        whole = {**stored, folders.CHECKSUMS_KEY: checksums}
        if isinstance(path, Path):
            write_stored(whole, staging / folders.META)
            folders.move_into_place(staging, path)
            return
        write_stored(whole, path / folders.META)  # From here on the new files count.
        try:
            folders.remove_replaced(path, checksums)
        except OSError as error:
            warn(f"Could not delete the shards that {path} had before: {error}")

    def explained(work: Callable[[], None]) -> Callable[[], None]:
        def run() -> None:
            try:
                work()
            except (CheckpointException, OSError, RuntimeError) as error:  # The first is not an `Exception`.
                if isinstance(error, CheckpointError):
                    raise
                problem = f"Could not write {path}: {_cause(error)}. Earlier checkpoints are untouched."
                raise CheckpointError(problem) from None

        return run

    with cleanup:
        group.on_rank_zero("preparing a checkpoint's folder", explained(prepare))
        group.together("planning shards", explained(plan))
        if collector is None:
            group.together("writing shards", explained(writer.write_pieces))
            gather()
            group.on_rank_zero("finishing a checkpoint", explained(finish))
            return
        collector.later(explained(writer.write_pieces))
        collector.between(gather)
        if is_first:
            collector.later(explained(finish))
        close = cleanup.pop_all().close
        collector.later(close)
        collector.afterwards(lambda is_written: close())


def load_shards(checkpoint: dict[str, Any], path: AnyPath, live: Mapping[str, Any]) -> dict[str, Any]:
    """Each tensor is sharded like the `live` one of its name, or else like those of its shape, or else comes whole.

    A rank reads and checks only the pieces that it needs, so it may be the only one to raise.
    """
    shards: dict[str, Any] = {}
    layouts: dict[Keys, dict[Any, Any]] = {}
    for tensor in filter(is_sharded, live.values()):
        layouts.setdefault(tuple(tensor.shape), {})[tensor.device_mesh, tensor.placements] = tensor

    def make_room(mark: Any, keys: Keys) -> Any:
        shape, like = tuple(mark["shape"]), live.get(keys[-1])
        if like is None or not is_sharded(like) or like.shape != shape:
            alike = list(layouts.get(shape, {}).values())
            like = alike[0] if len(alike) == 1 else None
        if like is None:
            shards[mark[_MARK]] = torch.empty(shape, dtype=mark["dtype"], device="cpu")
        else:
            shards[mark[_MARK]] = torch.empty_like(like, dtype=mark["dtype"])
        return shards[mark[_MARK]]

    filled = dict(checkpoint)
    reader = _Reader(path, filled.pop(folders.CHECKSUMS_KEY, None))
    filled = replaced(filled, _is_mark, make_room)
    _read(shards, reader, path)
    return filled


def shard_readers(checkpoint: dict[str, Any], path: AnyPath) -> dict[str, Callable[[], torch.Tensor]]:
    """For each sharded entry of the state dict, a function that reads the whole of that one tensor."""
    reader = _Reader(path, checkpoint.get(folders.CHECKSUMS_KEY))

    def read(mark: Any) -> torch.Tensor:
        tensor = torch.empty(mark["shape"], dtype=mark["dtype"], device="cpu")
        _read({mark[_MARK]: tensor}, reader, path)
        return tensor

    return {name: partial(read, mark) for name, mark in checkpoint["state_dict"].items() if _is_mark(mark)}


def _is_mark(value: Any) -> bool:
    return isinstance(value, dict) and _MARK in value


def _read(shards: dict[str, Any], reader: "_Reader", path: AnyPath) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is ")
            dcp.load(shards, storage_reader=reader, no_dist=True)
    except (CheckpointException, Exception) as error:  # Damaged bytes fail in many ways inside torch and pickle.
        if isinstance(_cause(error), StorageError):
            raise CheckpointError(f"Could not read the shards in {path}: {_cause(error)}") from None
        raise CheckpointError(f"The shards in {path} are missing or damaged: {_cause(error)}") from None


def _cause(error: BaseException) -> BaseException:
    return next((cause for cause, _ in getattr(error, "failures", {}).values()), error)


class _Writer(dcp.FileSystemWriter):
    """Only notes what `dcp.save` gives it. Its own methods write that, with checksums, and send it to any `store`."""

    def __init__(self, folder: Path, store: Remote | None = None, tag: str = "") -> None:
        # To copy ahead, torch opens a stream on the thread's current card, which in a new thread is card 0.
        options: dict[str, Any] = {"per_thread_copy_ahead": 0} if background.collector() else {}
        super().__init__(folder, sync_files=store is None, **options)
        self._store, self._tag = store, tag
        self.pieces: dict[Any, torch.Tensor] = {}
        self.results: list[Any] = []
        self.checksums: dict[str, dict[int, int]] = {}

    def write_data(self, plan: Any, planner: Any) -> Any:
        self._plan, self.pieces = plan, {item.index: planner.resolve_data(item) for item in plan.items}
        return _done([])

    def finish(self, metadata: Any, results: Any) -> None:
        self._index = metadata

    def write_pieces(self) -> None:
        planner: Any = SimpleNamespace(resolve_data=lambda item: self.pieces[item.index])
        self.results, self.pieces = super().write_data(self._plan, planner).wait(), {}
        places = [result.storage_data for result in self.results]
        names = {name: self._publish(name) for name in {place.relative_path for place in places}}
        for place in places:
            checksum = folders.checksum(folders.piece_bytes(Path(self.path), place))
            place.relative_path = names[place.relative_path]
            self.checksums.setdefault(place.relative_path, {})[place.offset] = checksum

    def write_index(self, results: list[list[Any]]) -> dict[str, dict[int, int]]:
        """Takes each rank's `results`, and gives the index's checksum."""
        super().finish(self._index, results)
        return {self._publish(folders.INDEX): {0: folders.checksum(Path(self.path, folders.INDEX).read_bytes())}}

    def _publish(self, name: str) -> str:
        """Gives the name that this file has in the checkpoint."""
        if self._store is None:
            return name
        target = self._store / folders.tagged(name, self._tag)
        target.upload(Path(self.path, name))
        return target.name


class _Reader(dcp.FileSystemReader):
    """Unlike torch's own reader, it checks what it reads, runs no pickled code, and takes any pickle protocol."""

    def __init__(self, folder: AnyPath, checksums: folders.Checksums | None) -> None:
        super().__init__(str(folder))
        self._folder, self._checksums = folder, checksums
        self._index: Any = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        self._index = self._index or folders.read_index(self._folder, self._checksums)
        return self._index

    def read_data(self, plan: Any, planner: Any) -> Any:
        for item in plan.items:
            piece = folders.read_piece(self._folder, self.storage_data[item.storage_index], self._checksums)
            tensor = torch.load(safely_loadable(piece), map_location="cpu", weights_only=True)
            for dimension, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                tensor = tensor.narrow(dimension, start, length)
            planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(tensor))
        return _done(None)


def _done(result: Any) -> "torch.futures.Future[Any]":
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return future
