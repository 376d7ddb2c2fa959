"""Runs each operator without computing it, unless its arguments are real and its result is small.

So masks, token counts, step counters and the ranks' own messages keep their values. Weights, and all that is computed
from them, have none.
"""

from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from accel.errors import MisconfigurationException
from accel.estimate import costs
from accel.estimate.shapes import Layout, NeedsValues, Shapes, found_in, layout_of, nested
from accel.estimate.storage import GRADIENTS, WEIGHTS, Ledger, fake_tensor, forget_values, is_fake
from accel.estimate.values import Reads

aten = torch.ops.aten
_LARGEST_REAL_FLOATS, _LARGEST_REAL_INTEGERS = 2**18, 2**24
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_VIEWS = (aten._unsafe_view.default, aten.lift_fresh.default)
_ABOUT_LAYOUT = ("_fused_sdp_choice", "is_pinned", "is_same_size", "is_set_to", "_has_compatible_shallow_copy_type")


class FakingMode(TorchDispatchMode):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger, self.reads = ledger, Reads()
        self.loads_data = False
        """While it is set, tensors on the host are real at any size, and are not counted."""
        self.flops = self.bytes_sent = 0
        self.keeps_attention_matrix = False
        self._shapes = Shapes()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if FakeTensor in types or torch._C._get_dispatch_mode(_FAKE_MODE):  # DTensor works out its shapes in this way.
            return op(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass comes back with its plain tensors.
        with torch._C.DisableTorchFunction():
            return self._dispatch(op, args, kwargs)

    def _dispatch(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if op in (aten.detach.default, aten.add_.Tensor) and _accumulates_gradient():
            for tensor in found_in(args):
                self.ledger.count(tensor, GRADIENTS)
        if op is aten.resize_.default and prod(args[1]) > args[0].numel():
            return self._grow(args[0], layout_of(torch.empty(args[1], dtype=args[0].dtype, device="meta")))
        if op is aten._safe_softmax.default:  # Only the unfused attention calls it.
            self.keeps_attention_matrix = True
        if _is_about_layout(op):
            return op(*args, **kwargs)
        tensors = list(found_in((args, tuple(kwargs.values()))))
        is_real = not any(map(is_fake, tensors))
        places = {tensor.device.type for tensor in tensors} or {"cpu"}
        destinations = {kwargs["device"].type} if kwargs.get("device") else places
        if destinations == {"meta"} or (self.loads_data and is_real and places == destinations == {"cpu"}):
            return op(*args, **kwargs)
        if "c10d" in op.namespace:
            result = self._collective(op, args, kwargs, is_real)
        elif "sparse" in op._opname or any(tensor.layout != torch.strided for tensor in tensors):
            raise MisconfigurationException(
                f"The step has a sparse tensor ({op._opname}), whose size depends on its values. Estimate the dense "
                "form, such as nn.Embedding(sparse=False)."
            )
        else:
            result = self._compute(op, args, kwargs, tensors, is_real)
            self.flops += costs.flops(op, args, kwargs, result)
        copies_weight = op is aten._to_copy.default and isinstance(args[0], torch.nn.Parameter)
        for tensor in found_in(result):
            self.ledger.count(tensor, WEIGHTS if copies_weight else None)
        return result

    def _compute(self, op: OpOverload, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], is_real: bool) -> Any:
        if torch.Tag.data_dependent_output in op.tags:
            return self._read(op, args, kwargs, is_real)
        written = _written(op, args, kwargs)
        if op is aten.copy_.default and not is_fake(args[1]) and not args[1].is_meta and _is_small(layout_of(args[0])):
            return op(*args, **kwargs)  # Also into a fake: the reducer keeps its flags at the end of the gradients.
        if not is_real:
            nested(forget_values, written)
        if _only_updates(op):
            return op(*args, **kwargs) if is_real else args[0] if op._schema.returns else None
        if op is aten.index.Tensor and not is_real:
            args = args[0], self._without_masks(args[1])
        try:
            layouts = self._shapes.of(op, args, kwargs)
        except NeedsValues:
            return self._sized_by_values(op, args, kwargs, tensors)
        except Exception:
            if not is_real:
                raise
            return op(*args, **kwargs)  # It has no fake kernel, or the real one has the better message.
        if is_real and all(map(_is_small, found_in(layouts, Layout))):
            return op(*args, **kwargs)
        if any(slot.is_out for slot in op._schema.arguments):
            for tensor, layout in zip(found_in(written), found_in(layouts, Layout), strict=False):
                forget_values(tensor if tensor.shape == layout.shape else self._grow(tensor, layout))
            return None if not op._schema.returns else written[0] if len(written) == 1 else tuple(written)
        return nested(lambda layout: _result(layout, tensors), layouts, Layout)

    def _grow(self, tensor: Tensor, layout: Layout) -> Tensor:
        layout = layout._replace(device=tensor.device)
        is_real = not is_fake(tensor) and (self.loads_data or _is_small(layout))
        grown = tensor.resize_(layout.shape) if is_real else aten.set_.source_Tensor(tensor, fake_tensor(layout))
        if not self.loads_data:
            self.ledger.count(grown)
        return tensor

    def _read(self, op: OpOverload, args: Any, kwargs: dict[str, Any], is_real: bool) -> Any:
        if is_real:
            self.reads.real()
            return op(*args, **kwargs)
        if op is aten._local_scalar_dense.default:
            return self.reads.number(args[0])
        self.reads.fake(f"decides by {op._opname}()")
        return True

    def _without_masks(self, indices: list[Any]) -> list[Any]:
        """A real mask as positions, whose number a fake kernel can see."""
        plain: list[Any] = []
        for index in indices:
            if index is not None and index.dtype == torch.bool and index.dim() and not is_fake(index):
                self.reads.real()
                plain += index.nonzero().unbind(1)
            else:
                plain.append(index)
        return plain

    def _sized_by_values(self, op: OpOverload, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        # Where an operator has masks or lengths among its arguments, those decide the size.
        deciding = [tensor for tensor in tensors if not tensor.is_floating_point()] or tensors
        if is_unknown := any(map(is_fake, deciding)):
            self.reads.fake(f"makes a tensor whose size depends on values ({op._opname})")
        else:
            self.reads.real()
        result = op(*args, **kwargs)
        for tensor in found_in(result):
            if is_unknown or (tensor.is_floating_point() and any(map(is_fake, tensors))):
                forget_values(tensor)
        return result

    def _collective(self, op: OpOverload, args: Any, kwargs: dict[str, Any], is_real: bool) -> Any:
        if op._opname == "wait_tensor":
            return args[0]
        if is_real or "wrap" in op._opname:
            result = op(*args, **kwargs)
        elif op.namespace == "c10d":  # The fake process group would copy the input into the output.
            nested(forget_values, args[0])
            work = torch._C._distributed_c10d.FakeWork().boxed()
            result = work if len(op._schema.returns) == 1 else (args[0], work)
        else:
            result = self._compute(op, args, kwargs, list(found_in(args)), is_real)
        self.bytes_sent += costs.bytes_sent(op, args, result)
        if part := {"_allgather_base_": WEIGHTS, "_reduce_scatter_base_": GRADIENTS}.get(op._opname):  # FSDP's buffers.
            for tensor in found_in(args):
                self.ledger.count(tensor, part)
        return result


def _result(layout: Layout, arguments: list[Tensor]) -> Tensor:
    if layout.view_of is None:
        return fake_tensor(layout)
    base, offset = arguments[layout.view_of[0]], layout.view_of[1]
    forget_values(base)
    return base.as_strided(layout.shape, layout.strides, base.storage_offset() + offset)


def _accumulates_gradient() -> bool:
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


def _is_small(layout: Layout) -> bool:
    largest = _LARGEST_REAL_FLOATS if layout.dtype.is_floating_point else _LARGEST_REAL_INTEGERS
    return prod(layout.shape) * layout.dtype.itemsize <= largest


@cache
def _is_about_layout(op: OpOverload) -> bool:
    """Whether the real kernel reads no element and allocates nothing."""
    is_view = op.is_view or op in _VIEWS or torch.Tag.inplace_view in op.tags
    return is_view or op.namespace in ("profiler", "prim") or op._opname in (*_ABOUT_LAYOUT, "record_stream", "set_")


@cache
def _only_updates(op: OpOverload) -> bool:
    """Whether it works in place or, like an assertion, returns nothing."""
    schema = op._schema
    is_in_place = len(schema.returns) == 1 and schema.returns[0].alias_info is not None
    return not schema.returns or (is_in_place and not any(slot.is_out for slot in schema.arguments))


@cache
def _written_slots(op: OpOverload) -> list[tuple[int, str]]:
    slots = enumerate(op._schema.arguments)
    return [(at, slot.name) for at, slot in slots if slot.alias_info and slot.alias_info.is_write]


def _written(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [args[at] if at < len(args) else kwargs.get(name) for at, name in _written_slots(op)]
