"""How transformers and peft name, convert and describe the tensors in their files. Neither is imported unasked."""

import copy
import json
import re
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel.checkpoint.weights import plain_name
from accel.errors import MisconfigurationException
from accel.weights.files import Entry


def _is(layer: Any, module: str, name: str) -> bool:
    return isinstance(layer, getattr(sys.modules.get(module), name, ()))


def is_peft(layer: nn.Module) -> bool:
    return _is(layer, "peft.peft_model", "PeftModel")


def is_transformers(layer: nn.Module) -> bool:
    return _is(layer, "transformers.modeling_utils", "PreTrainedModel")


def models_in(module: nn.Module) -> dict[str, nn.Module]:
    """The outermost transformers and peft models, by their place."""
    if is_peft(module) or is_transformers(module):
        return {"": module}
    found = ((name, models_in(child)) for name, child in module.named_children())
    return {f"{name}.{place}".rstrip("."): model for name, models in found for place, model in models.items()}


def base_model(model: Any) -> Any:
    return model.get_base_model() if is_peft(model) else model


def base_tensors(module: nn.Module) -> list[tuple[str, Any, bool]]:
    """The state dict as it was before peft wrapped anything. The flag marks peft's trained copy of a tensor."""
    state = module.state_dict(keep_vars=True)
    if not any(type(layer).__module__.startswith("peft.") for layer in module.modules()):
        return [(plain_name(name), tensor, False) for name, tensor in state.items()]
    saved = {id(tensor) for tensor in state.values()}
    return [(plain_name(name), each, copied) for name, each, copied in _unwrapped(module, "") if id(each) in saved]


def _unwrapped(layer: Any, prefix: str, copied: bool = False) -> Iterator[tuple[str, Tensor, bool]]:
    if is_peft(layer):
        yield from _unwrapped(layer.get_base_model(), prefix, copied)
    elif _is(layer, "peft.tuners.tuners_utils", "BaseTunerLayer"):
        yield from _unwrapped(layer.get_base_layer(), prefix, copied)
    elif _is(layer, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        yield from _unwrapped(layer.original_module, prefix, copied)
        for trained in dict(layer.named_children()).get("modules_to_save", {}).values():
            yield from _unwrapped(trained, prefix, True)
    else:
        for named in (layer.named_parameters, layer.named_buffers):
            yield from ((prefix + name, each, copied) for name, each in named(recurse=False, remove_duplicate=False))
        for name, child in layer._modules.items():  # `named_children` would pass over a layer's second name.
            if child is not None:
                yield from _unwrapped(child, f"{prefix}{name}.".removesuffix("_checkpoint_wrapped_module."), copied)


def adapter_tensors(model: Any, adapter: str) -> dict[str, Tensor]:
    """An adapter's tensors, under their names in peft's file."""
    from peft import get_peft_model_state_dict

    state = model.state_dict(keep_vars=True)
    # Given the real tensors, peft would gather all the sharded ones at once.
    stand_ins = {name: torch.empty(each.shape, device="meta") for name, each in state.items()}
    real = {id(stand_ins[name]): tensor for name, tensor in state.items()}
    chosen = get_peft_model_state_dict(model, stand_ins, adapter, save_embedding_layers=False)
    if computed := [name for name, each in chosen.items() if id(each) not in real and each.is_meta]:
        raise MisconfigurationException(f"peft computes {computed[0]} as it saves. Use peft's own `save_pretrained`.")
    return {plain_name(name): real.get(id(each), each) for name, each in chosen.items()}


def adapter_config(model: Any, adapter: str) -> str:
    config, base = model.peft_config[adapter], model.get_base_model()
    settings = {**config.to_dict(), "inference_mode": True}
    settings["base_model_name_or_path"] = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    if config.task_type is None:
        settings["auto_mapping"] = {
            "base_model_class": _class(base).__name__,
            "parent_library": _class(base).__module__,
        }
    return json.dumps(settings, indent=2, sort_keys=True, default=sorted)


def model_configs(model: Any, dtype: torch.dtype) -> dict[str, str]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [_class(model).__name__], str(dtype).removeprefix("torch.")
    texts = {"config.json": config.to_json_string()}
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        texts["generation_config.json"] = model.generation_config.to_json_string()
    return texts


def _class(layer: nn.Module) -> type:
    """`fully_shard` gives a layer a class of its own making."""
    return next(kind for kind in type(layer).__mro__ if not kind.__module__.startswith("torch.distributed"))


def declared_ties(model: Any) -> dict[str, str]:
    """For each name that a transformers model's files leave out, the name that it is tied to."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {}) if is_transformers(model) else {}


def may_be_extra(model: Any, name: str) -> bool:
    """Whether this is one of the buffers that earlier releases of transformers saved."""
    declared = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    patterns = (*declared, r"rotary_emb\.inv_freq$", r"\.position_ids$", r"\.attn\.(masked_)?bias$")
    return is_transformers(model) and any(re.search(pattern, f".{name}") for pattern in patterns)


def converted(model: Any, entries: Mapping[str, Entry], names: Mapping[str, Any]) -> dict[str, Entry]:
    """A file's entries as `from_pretrained` takes them: renamed, with the model's prefix, and with experts fused."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
    except ImportError:
        raise MisconfigurationException("accel.weights needs transformers 5: pip install -U transformers") from None

    transforms = get_model_conversion_mapping(model)
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    result: dict[str, Entry] = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(entries, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name not in names:
            name, pattern = rename_source_key(key, [], [], model.base_model_prefix, names)
        if pattern is None:
            result[f"{key} (a second {name})" if name in result else name] = entries[key]
        else:
            groups.setdefault(name, []).append((key, pattern))

    def convert(name: str, shapes_only: bool) -> dict[str, Tensor]:
        converter = copy.deepcopy(next(each for each in converters if groups[name][0][1] in each.source_patterns))
        for key, pattern in groups[name]:
            entry = entries[key]
            tensor = torch.empty(entry.shape, dtype=entry.dtype, device="meta") if shapes_only else entry.read()
            converter.add_tensor(name, key, pattern, tensor)
        made = converter.convert(name, model=model, config=model.config)
        return {target: each[0] if isinstance(each, list) else each for target, each in made.items()}

    def read(name: str, target: str) -> Tensor:
        return convert(name, False)[target]

    for name, group in groups.items():
        try:
            shapes = convert(name, True)
        except (RuntimeError, ValueError, LookupError):  # Parts are missing or misshapen. They are reported as extra.
            result.update({key: entries[key] for key, _ in group})
        else:
            result.update({to: Entry(tuple(x.shape), x.dtype, partial(read, name, to)) for to, x in shapes.items()})
    return result
