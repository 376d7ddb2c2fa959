"""Keeps `from_pretrained` and `accel.weights.load` from fetching or reading weights, whose values do not matter."""

import sys
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import torch

from accel.checkpoint.empty import slots
from accel.errors import MisconfigurationException
from accel.weights import loading
from accel.weights.files import Entry

_MODULE = "transformers.modeling_utils"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def skip_pretrained_weights() -> None:
    vars(loading).update(open_source=lambda source, revision: None, _match=_match_everything)
    if _MODULE in sys.modules:
        _patch(sys.modules[_MODULE])
    else:  # The import takes seconds, and may stand inside the module's `__init__`.
        sys.meta_path.insert(0, _PatchingFinder())


def _match_everything(module: torch.nn.Module, source: None) -> Any:
    """As if the source had each weight of the module. Buffers that have values keep them."""
    match = loading._Match()
    for slot in slots(module):
        if slot.is_empty or isinstance(slot.tensor, torch.nn.Parameter):
            shape, dtype = tuple(slot.tensor.shape), slot.tensor.dtype
            entry = Entry(shape, dtype, partial(torch.zeros, shape, dtype=dtype, device="cpu"))
            match.entries[id(slot.tensor)] = slot.names[0], entry
    return match


class _PatchingFinder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                _patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec


def _patch(modeling: Any) -> None:
    base = modeling.PreTrainedModel
    load = base.from_pretrained.__func__

    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        name, config = pretrained_model_name_or_path, options.pop("config", None)
        if name is None:
            return load(cls, name, *args, config=config, **options)
        dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
        quantizes = options.get("quantization_config")
        if not isinstance(config, sys.modules["transformers"].PretrainedConfig):
            config, options = cls.config_class.from_pretrained(config or name, return_unused_kwargs=True, **options)
        if quantizes or getattr(config, "quantization_config", None):
            raise MisconfigurationException(
                f"{name} is quantized, and its size cannot be told without its weights. Estimate the unquantized model."
            )
        options = {key: value for key, value in options.items() if key not in _HUB_OPTIONS}
        dtype = (config.dtype or torch.float32) if dtype == "auto" else dtype
        return load(cls, None, *args, config=config, state_dict={}, dtype=dtype, **options)

    base.from_pretrained = classmethod(from_pretrained)
