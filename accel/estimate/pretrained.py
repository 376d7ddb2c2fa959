"""Keeps `from_pretrained` and `accel.weights.load` from fetching or reading weights, whose values do not matter."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import torch

from accel.checkpoint.context import context
from accel.errors import MisconfigurationException

_MODULE = "transformers.modeling_utils"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def skip_pretrained_weights() -> None:
    context.needs_values = False
    if _MODULE in sys.modules:
        _patch(sys.modules[_MODULE])
    else:  # The import takes seconds, and may stand inside the module's `__init__`.
        sys.meta_path.insert(0, _PatchingFinder())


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
