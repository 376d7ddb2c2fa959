"""Lets XLA partition a scatter over shards of unequal length, as those of a ragged batch are.

XLA pads such indices with a 32-bit constant, and aborts the process if they have 64 bits. Most scatters are the
backward pass of a lookup, such as an embedding, `gather` or `max`, so the user cannot choose their dtype.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

# The position of the indices among each operator's arguments.
_INDICES_AT = {
    **dict.fromkeys(("embedding_dense_backward", "index_put", "index_put_", "_index_put_impl_"), 1),
    **dict.fromkeys(("scatter.src", "scatter_.src", "scatter.value", "scatter_.value"), 2),
    **dict.fromkeys(("scatter_add", "scatter_add_", "scatter_reduce.two", "scatter_reduce_.two"), 2),
    **dict.fromkeys(("index_add", "index_add_"), 2),
}
_KEY = "AutogradXLA"  # Above torch_xla's own layers, and also reached in a backward pass and under `no_grad`.


@functools.cache
def narrow_scatter_indices() -> torch.library.Library:
    """Holds for the rest of the process, as SPMD does: the cache keeps the library alive."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, position in _INDICES_AT.items():
            kernel = torch.library.get_kernel(f"aten::{name}", _KEY)
            library.impl(name, functools.partial(_run, kernel, position), _KEY, with_keyset=True)
    return library


def _run(kernel: Any, position: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
    return kernel.call_boxed(keys, *args[:position], _narrowed(args[position]), *args[position + 1 :], **kwargs)


def _narrowed(index: Any) -> Any:
    if isinstance(index, (list, tuple)):
        return [_narrowed(each) for each in index]
    return index.int() if isinstance(index, Tensor) and index.dtype == torch.int64 else index
