"""Builds pretrained models from their configuration alone, so that no weights are fetched or read."""

import sys
from typing import Any

import torch

from accel.errors import MisconfigurationException

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def skip_pretrained_weights(transformers: Any) -> None:
    base = transformers.PreTrainedModel
    load = base.from_pretrained.__func__

    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        name, config = pretrained_model_name_or_path, options.pop("config", None)
        if name is None:
            return load(cls, name, *args, config=config, **options)
        dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
        if not isinstance(config, transformers.PretrainedConfig):
            config, options = cls.config_class.from_pretrained(config or name, return_unused_kwargs=True, **options)
        if options.get("quantization_config") or getattr(config, "quantization_config", None):
            raise MisconfigurationException(f"{name} is quantized, and `estimate` cannot size such weights unread.")
        options = {key: value for key, value in options.items() if key not in _HUB_OPTIONS}
        dtype = (config.dtype or torch.float32) if dtype == "auto" else dtype
        transformers.logging.set_verbosity_error()  # It would list every weight as missing.
        return load(cls, None, *args, config=config, state_dict={}, dtype=dtype, **options)

    base.from_pretrained = classmethod(from_pretrained)


def read_no_weights() -> None:
    if transformers := sys.modules.get("transformers"):
        skip_pretrained_weights(transformers)
