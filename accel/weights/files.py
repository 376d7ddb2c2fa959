"""All of this package's access to storage: finding a source's files, reading a tensor, and writing a folder."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel.checkpoint.atomic import remove_abandoned, temporary_beside
from accel.checkpoint.materialize import as_bytes
from accel.checkpoint.remote import Remote, StorageError
from accel.checkpoint.storage import AnyPath, any_path, read_range, scratch_folder
from accel.errors import CheckpointError, MisconfigurationException

MODEL, ADAPTER = "model.safetensors", "adapter_model.safetensors"
INDEX = f"{MODEL}.index.json"
KIND_KEY = "accel_kind"
_FILES_KEY = "accel_files"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_TORCH_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin")
_DTYPE_NAMES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64", "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
}  # fmt: skip
DTYPES: dict[str, torch.dtype] = {code: getattr(torch, name) for code, name in _DTYPE_NAMES.items()}


@dataclass(frozen=True, eq=False)
class Entry:
    """A tensor that is not in memory until `read` is called."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def checksum(self) -> tuple[torch.dtype, int]:
        return self.dtype, zlib.crc32(as_bytes(self.read()))


@dataclass
class Source:
    model: dict[str, Entry]
    adapter: dict[str, Entry]
    """A peft adapter's tensors, which have a file of their own."""
    kind: str | None
    """What `save` said that it wrote."""


def open_source(source: str | os.PathLike[str], revision: str | None) -> Source:
    try:
        return _open_source(source, revision)
    except StorageError as error:
        raise CheckpointError(f"Could not read the weights in {source}: {error}") from None


def _open_source(source: str | os.PathLike[str], revision: str | None) -> Source:
    path = any_path(source)
    if not path.exists():
        path = _download(source, revision)
    elif revision is not None:
        raise MisconfigurationException(f"`revision` goes with a Hugging Face name, and {path} is a path.")
    if path.suffix in _TORCH_SUFFIXES:
        raise MisconfigurationException(
            f"{path} is not in the safetensors format. Give a checkpoint to the Trainer as `ckpt_path`, or convert it "
            "with `accel export --target safetensors`."
        )
    path = path.absolute()  # The tensors may be read after the program has changed folder.
    files = _files_in(path) if path.is_dir() else _indexed(path) if path.suffix == ".json" else [path]
    found = Source({}, {}, None)
    for file in files:
        entries, metadata = _open_file(file) if isinstance(file, Path) else _open_remote(file)
        part = found.adapter if file.name == ADAPTER else found.model
        if twice := part.keys() & entries.keys():
            raise CheckpointError(f"{min(twice)} is in {file} and in another file of {source}. Remove the stale one.")
        part.update(entries)
        found.kind = metadata.get(KIND_KEY)
    return found


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise MisconfigurationException(f"Loading weights needs {name}: pip install {name}") from None


def _download(source: str | os.PathLike[str], revision: str | None) -> Path:
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source) or source.endswith((".safetensors", ".json")):
        raise MisconfigurationException(f"{source} does not exist. Name a safetensors file, a folder, or a Hub model.")
    download = _library("huggingface_hub").snapshot_download
    try:
        folder = Path(download(source, revision=revision, allow_patterns=[MODEL, INDEX, ADAPTER]))
        if (folder / INDEX).exists() and not (folder / MODEL).exists():  # The folder is named after its commit.
            download(source, revision=folder.name, allow_patterns=[file.name for file in _indexed(folder / INDEX)])
    except Exception as error:  # The client's errors have no common class.
        raise MisconfigurationException(
            f"{source} is no local path, and the Hugging Face Hub did not give a model of that name: {error}"
        ) from error
    if not any(folder.glob("*.safetensors")):
        raise MisconfigurationException(f"{source} has no {MODEL} on the Hub. Download its weights and name the file.")
    return folder


def _files_in(folder: AnyPath) -> list[AnyPath]:
    adapter = [folder / ADAPTER] if (folder / ADAPTER).exists() else []
    for pattern in (MODEL, INDEX, "[!.]*.safetensors.index.json", "[!.]*.safetensors"):
        found = sorted({*folder.glob(pattern)} - {*adapter}, key=str)
        if len(found) > 1:
            raise MisconfigurationException(f"{folder} has {found[0].name} and {found[1].name}. Name the one to load.")
        if found:
            return [*(_indexed(found[0]) if found[0].suffix == ".json" else found), *adapter]
    if not adapter:
        raise MisconfigurationException(f"{folder} has no safetensors file. Name the folder that has {MODEL}.")
    return adapter


def _indexed(index: AnyPath) -> list[AnyPath]:
    try:
        names = sorted(set(json.loads(index.read_text("utf-8-sig"))["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise ValueError(f"{outside[0]} is not in its folder")
    except StorageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{index} is not an index with a `weight_map` of files: {error!r}.") from None
    return [index.with_name(name) for name in names]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    library = _library("safetensors")
    try:
        with library.safe_open(file, "pt") as opened:
            yield opened
    except (OSError, library.SafetensorError) as error:
        raise CheckpointError(f"{file} is missing, truncated or not safetensors ({error}). Copy it again.") from None


def _open_file(file: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    def stamp() -> tuple[int, int]:
        return file.stat().st_size, file.stat().st_mtime_ns

    def entry(name: str, header: Any) -> Entry:
        def read() -> Tensor:
            # Opened for each tensor, because the pages of a mapped file stay in memory as long as it is open.
            with _opened(file) as again:
                if stamp() != first_stamp:
                    raise CheckpointError(f"{file} has changed since `accel.weights.load` opened it. Load it again.")
                return again.get_tensor(name)

        if header.get_dtype() not in DTYPES:
            raise CheckpointError(f"{name} in {file} is quantized to {header.get_dtype()}. Use unquantized weights.")
        return Entry(tuple(header.get_shape()), DTYPES[header.get_dtype()], read)

    with _opened(file) as opened:
        first_stamp, names = stamp(), opened.keys()
        return {name: entry(name, opened.get_slice(name)) for name in names}, opened.metadata() or {}


def _open_remote(listed: Remote) -> tuple[dict[str, Entry], dict[str, str]]:
    """The library opens only local files. Here each tensor is one request, and nothing is written to disk."""
    file = listed.with_name(listed.name)  # Without what the listing remembers of it.

    def entry(name: str, header: dict[str, Any]) -> Entry:
        def read() -> Tensor:
            try:
                data = bytearray(file.read_range(start + begin, end - begin))
                has_changed = file.stat() != stamp or len(data) != end - begin
            except OSError as error:
                raise CheckpointError(f"Could not read {name} from {file}: {error}") from None
            if has_changed:
                raise CheckpointError(f"{file} has changed since `accel.weights.load` opened it. Load it again.")
            flat = (
                torch.frombuffer(data, dtype=found.dtype) if data else torch.empty(0, dtype=found.dtype, device="cpu")
            )
            return flat.reshape(found.shape)

        if header["dtype"] not in DTYPES:
            raise CheckpointError(f"{name} in {file} is quantized to {header['dtype']}. Use unquantized weights.")
        found, (begin, end) = Entry(tuple(header["shape"]), DTYPES[header["dtype"]], read), header["data_offsets"]
        if not 0 <= begin <= end <= stamp.st_size - start or end - begin != found.size:
            raise ValueError(f"{name} does not fit in it")
        return found

    try:
        stamp, (start, headers) = file.stat(), _header(file)
        metadata = headers.pop("__metadata__", None) or {}
        return {name: entry(name, header) for name, header in headers.items()}, metadata
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{file} is missing, truncated or not safetensors ({error}). Copy it again.") from None


def _header(file: AnyPath) -> tuple[int, Any]:
    """Where the tensors begin, and what is said of them."""
    length = int.from_bytes(read_range(file, 0, 8), "little")
    if length > 10**8:  # The format's limit.
        raise ValueError("its header is too large")
    return 8 + length, json.loads(read_range(file, 8, length))


def write_folder(
    location: str | os.PathLike[str],
    kind: str,
    tensors: Mapping[str, Mapping[str, Entry]],
    texts: Mapping[str, str],
) -> None:
    """Writes these files, reading the entries in order. Only the files of an earlier save are replaced."""
    folder, names, cleanup = any_path(location), [*tensors, *texts], ExitStack()
    metadata = {"format": "pt", KIND_KEY: kind, _FILES_KEY: json.dumps(names)}
    try:
        stale = _earlier_save(folder, kind, texts, names) - set(names)
        if isinstance(folder, Path):
            remove_abandoned(folder)
            cleanup.callback(shutil.rmtree, staging := temporary_beside(folder / MODEL), ignore_errors=True)
        else:
            staging = cleanup.enter_context(scratch_folder())
        for name in names:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            _write(staging / name, _encoded(tensors[name], metadata) if name in tensors else [texts[name].encode()])
        # What a reader opens first goes first and comes back last, so a kill cannot leave two saves' tensors mixed.
        entrances = [name for name in (ADAPTER, MODEL, INDEX) if name in (*names, *stale)]
        for name in reversed(entrances) if len(tensors) > 1 else ():
            (folder / name).unlink(missing_ok=True)
        for name in [*(name for name in names if name not in entrances), *entrances]:
            if name in names:
                _move(staging / name, folder / name)
        for name in stale:
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(
            f"Could not write the weights to {folder}: {error}. Check that it is a folder, is writable and has room."
        ) from error
    finally:
        cleanup.close()


def _move(file: Path, target: AnyPath) -> None:
    if isinstance(target, Remote):
        target.upload(file)
    else:
        target.parent.mkdir(exist_ok=True)
        os.replace(file, target)


def _earlier_save(folder: AnyPath, kind: str, texts: Mapping[str, str], names: list[str]) -> set[str]:
    """The files that an earlier save of this kind wrote. Raises if any other file is in the way."""
    own: set[str] = set()
    present = {path.name for path in folder.glob("*")} | {f"{x.parent.name}/{x.name}" for x in folder.glob("*/*")}
    for name in present:
        metadata = _metadata(folder / name) if name.endswith(".safetensors") else {}
        listed = json.loads(metadata.get(_FILES_KEY, "[]"))
        if name in listed and metadata.get(KIND_KEY) == kind:  # A copy under another name is the user's.
            own.update(present.intersection(listed))
    # from_pretrained would open these in place of the new files, or on top of them.
    for name in sorted(present.intersection([*names, MODEL, INDEX, ADAPTER]) - own):
        if name not in texts or (folder / name).read_bytes() != texts[name].encode():
            raise CheckpointError(
                f"{folder / name} is not from an earlier save of the same kind ({kind}), so accel will not replace "
                "it or write beside it. Nothing was changed. Name another folder, or move that file."
            )
    return own


def _metadata(file: AnyPath) -> dict[str, str]:
    try:
        return dict(_header(file)[1]["__metadata__"])
    except StorageError:
        raise
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def _write(file: Path, pieces: Iterable[Any]) -> None:
    with open(file, "wb") as opened:
        opened.writelines(pieces)
        opened.flush()
        os.fsync(opened.fileno())


def _encoded(entries: Mapping[str, Entry], metadata: dict[str, str]) -> Iterator[Any]:
    """A safetensors file, piece by piece. The library's writer needs all the tensors at once."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, entry in entries.items():
        header[name] = {"dtype": codes[entry.dtype], "shape": entry.shape, "data_offsets": [end, end + entry.size]}
        end += entry.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for entry in entries.values():
        yield as_bytes(entry.read())
