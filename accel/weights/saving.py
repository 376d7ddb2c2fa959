"""`accel.weights.save`: which tensors go into which file, and gathering them one at a time."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel.checkpoint.context import context
from accel.checkpoint.materialize import readers
from accel.checkpoint.storage import Options, any_path
from accel.checkpoint.weights import is_sharded, plain_name
from accel.engine.wrapped_module import unwrapped_module
from accel.errors import CheckpointError, MisconfigurationException, on_all_ranks
from accel.notices import notice
from accel.weights import libraries
from accel.weights.files import ADAPTER, DTYPES, INDEX, MODEL, Entry, write_folder


@dataclass
class _Layout:
    kind: str
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)


def save(
    module: nn.Module,
    folder: str | os.PathLike[str],
    trainable_only: bool = False,
    *,
    max_shard_size: int = 5 * 10**9,
    storage_options: Options = None,
) -> list[str]:
    """Write a module's weights as safetensors, and return the files' names. All ranks call it.

    A module that has all its weights in one transformers or peft model is saved as that model, for `from_pretrained`.
    Tensors keep the names that they have in the model, so fused experts stay fused. The tokenizer and a model's custom
    code are yours to save. If another program's weights or config are in the way, the save is refused.

    Args:
        module: A transformers model gets its config too, and a peft model its adapter's files.
        folder: A folder or a URL. No file in it is replaced but those of an earlier save.
        trainable_only: Leave out the frozen weights. What is left is for `load`, or of a peft model, the adapter for
            `PeftModel.from_pretrained`.
        max_shard_size: About the most bytes in one file.
        storage_options: fsspec's options for the URL.
    """
    if not isinstance(max_shard_size, int) or max_shard_size < 1:
        raise MisconfigurationException(f"max_shard_size is a number of bytes, such as 10**9, not {max_shard_size!r}.")
    any_path(folder, storage_options)
    if not os.fspath(folder) or os.fspath(folder).endswith(".safetensors"):
        raise MisconfigurationException(f"The weights go into a folder, as {MODEL}. {folder!r} does not name one.")
    model = _model_of(unwrapped_module(module))
    layout, read = _lay_out(model, trainable_only), readers(model)
    files: dict[str, dict[str, Entry]] = {}
    for file, tensors in layout.tensors.items():
        # The widest come first, which keeps every tensor aligned to its element's size.
        ordered = sorted(_checked(tensors).items(), key=lambda item: -item[1].dtype.itemsize)
        files[file] = {name: Entry(tuple(x.shape), x.dtype, read.get(id(x), x.detach)) for name, x in ordered}
    if MODEL in files and len(parts := _split(files[MODEL], max_shard_size)) > 1:
        index = {
            "metadata": {"total_size": sum(entry.size for entry in files.pop(MODEL).values())},
            "weight_map": {name: file for file, entries in parts.items() for name in entries},
        }
        layout.texts[INDEX] = json.dumps(index, indent=2)
        files.update(parts)
    _write_on_rank_zero(folder, layout, files, any(map(is_sharded, model.parameters())))
    return sorted([*files, *layout.texts])


def _model_of(module: nn.Module) -> nn.Module:
    """The transformers or peft model that has all of the module's weights, or else the module."""
    models = libraries.models_in(module)
    own = {id(tensor): name for name, tensor in module.state_dict(keep_vars=True).items()}
    for place, model in models.items():
        inside = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        if not place or own.keys() <= inside:
            return model
    if models:
        notice(
            f"{type(module).__name__} has weights outside `{place}`, such as {own[min(own.keys() - inside)]}, so all "
            f"are saved under its own names. For `from_pretrained`, save `module.{place}`, or export --module {place}."
        )
    return module


def _lay_out(model: Any, trainable_only: bool) -> _Layout:
    def is_kept(tensor: Any) -> bool:
        return not (trainable_only and isinstance(tensor, nn.Parameter) and not tensor.requires_grad)

    live = {plain_name(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}
    tensors = {name: each for name, each, copied in libraries.base_tensors(model) if not copied}
    in_base = {id(tensor) for tensor in tensors.values()}
    if libraries.is_peft(model):
        layout = _Layout("adapter" if trainable_only else "model and adapter")
        # Weights that were unfrozen by hand have been trained too. peft loads them by their live names.
        trained = {name: each for name, each in live.items() if id(each) in in_base and is_kept(each)}
        for adapter in model.peft_config:
            prefix = "" if adapter == "default" or len(model.peft_config) == 1 else f"{adapter}/"
            own = libraries.adapter_tensors(model, adapter)
            layout.tensors[prefix + ADAPTER] = own | (trained if trainable_only else {})
            layout.texts[f"{prefix}adapter_config.json"] = libraries.adapter_config(model, adapter)
        if trainable_only:
            return layout
    else:
        tensors |= {name: each for name, each in live.items() if isinstance(each, Tensor) and id(each) not in in_base}
        layout = _Layout("model" if all(map(is_kept, tensors.values())) else "trainable weights")
    base = libraries.base_model(model)
    tied = {name for name, other in libraries.declared_ties(base).items() if tensors.get(name) is tensors.get(other)}
    layout.tensors[MODEL] = {name: each for name, each in tensors.items() if name not in tied and is_kept(each)}
    if libraries.is_transformers(base) and layout.kind != "trainable weights":  # Else it would open, partly random.
        dtypes = (each.dtype for each in tensors.values() if each.is_floating_point())
        layout.texts.update(libraries.model_configs(base, next(dtypes, torch.float32)))
    return layout


def _checked(tensors: Mapping[str, Any]) -> Mapping[str, Tensor]:
    if not tensors:
        raise MisconfigurationException("The module has no weights to save, or with trainable_only no trainable ones.")
    for name, each in tensors.items():
        is_dense = isinstance(each, Tensor) and each.layout == torch.strided and not nn.parameter.is_lazy(each)
        if not is_dense or each.dtype not in DTYPES.values():
            raise MisconfigurationException(f"Safetensors cannot hold {name}. Save a checkpoint, which can.")
    return tensors


def _split(entries: dict[str, Entry], most: int) -> dict[str, dict[str, Entry]]:
    parts: list[dict[str, Entry]] = []
    room = -1
    for name, entry in entries.items():
        if entry.size > room:
            parts.append({})
            room = most
        parts[-1][name] = entry
        room -= entry.size
    return {f"model-{number:05}-of-{len(parts):05}.safetensors": part for number, part in enumerate(parts, 1)}


def _write_on_rank_zero(folder: Any, layout: _Layout, files: dict[str, dict[str, Entry]], sharded: bool) -> None:
    rank, share = _ranks(sharded)
    share("accel.weights.save", None)  # A rank that is somewhere else is noticed here, before any gather.
    reads: Iterator[Tensor] = (entry.read() for entries in files.values() for entry in entries.values())
    failure = None
    if rank == 0:
        in_turn = {
            file: {name: replace(each, read=reads.__next__) for name, each in files[file].items()} for file in files
        }
        try:
            write_folder(folder, layout.kind, in_turn, layout.texts)
        except (CheckpointError, MisconfigurationException) as error:
            failure = error
    while sharded and next(reads, None) is not None:  # Even after a failure, since the other ranks are gathering.
        pass
    if failure := share("the end of accel.weights.save", failure):
        raise on_all_ranks(failure)


def _ranks(sharded: bool) -> tuple[int, Callable[[str, Any], Any]]:
    """This rank, and a function that gives rank 0's object to all."""
    strategy = context.strategy
    if strategy is not None and strategy.communicator.topology.world_size > 1:
        return strategy.communicator.topology.rank, strategy.communicator.broadcast
    is_alone = strategy is not None and strategy.world_size == 1 and not sharded
    if is_alone or not (dist.is_available() and dist.is_initialized()):
        return 0, lambda what, obj: obj

    def share(what: str, obj: Any) -> Any:
        dist.broadcast_object_list(box := [obj], 0)
        return box[0]

    return dist.get_rank(), share
