"""What an optimizer's `step` does before it calls its closure, which decides whether the closure must run again."""

from contextlib import ExitStack
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from accel.checkpoint.weights import is_sharded

_CLEARING = ("zero_", "_foreach_zero_", "fill_")


class WriteDetector(TorchFunctionMode):
    """Notes which tensors are changed in place until `stop`. Version counters would miss writes to `.data`."""

    def __init__(self, stack: ExitStack, parameters: list[Tensor]) -> None:
        super().__init__()
        self._parameters = parameters
        self._saw_write = self._spoilt = self._edited_gradients = False
        self.stop = stack.close
        stack.enter_context(self)

    @property
    def needs_new_gradients(self) -> bool:
        """Not where the step has only worked on those that are there, as by clipping: a new pass would undo that."""
        return self._spoilt or (self._saw_write and not self._edited_gradients)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith(("__set", "__i"))
        if self._spoilt:
            pass
        elif name == "__set__" and getattr(func.__self__, "__name__", "") == "grad":
            self._spoilt, self._edited_gradients = args[1] is None, True
        elif (out := kwargs.get("out")) is not None or in_place:
            self._note(out if out is not None else next(iter(args or kwargs.values()), None), name in _CLEARING)
        return func(*args, **kwargs)

    def _note(self, target: Any, clears: bool) -> None:
        targets = target if isinstance(target, (list, tuple)) else [target]
        weights, gradients = self._memories
        written = {id(each) if id(each) in gradients else _memory(each) for each in targets if isinstance(each, Tensor)}
        self._saw_write = True
        self._edited_gradients |= bool(written & gradients)
        self._spoilt = bool(written & weights or (clears and written & gradients))

    @cached_property
    def _memories(self) -> tuple[set[int], set[int]]:
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        return set(map(_memory, self._parameters)), {*map(id, gradients), *map(_memory, gradients)} - {0}


def _memory(tensor: Any) -> int:
    """What a tensor shares with its views and its `.data`. Where the device does not tell, all have 0."""
    try:
        return (tensor.detach().to_local() if is_sharded(tensor) else tensor).untyped_storage().data_ptr()
    except RuntimeError:
        return 0
