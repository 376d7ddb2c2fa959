"""A backward pass through sharded modules, which some ranks may have no loss for."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor

from accel.distributed.graph import marks_behind, tied
from accel.distributed.lockstep import LIMIT, Lockstep, code_of
from accel.errors import MisconfigurationException, on_all_ranks
from accel.strategies.sharding import Root
from accel.strategies.units import Unit

_BRANCH_ADVICE = (
    "Under FSDP all ranks must train the same sharded blocks in a step. Leave a layer that only some batches use out "
    "of auto_wrap_policy: it then stays with the root, which any rank may use or skip. Or use strategy='ddp'."
)
_OWN_COLLECTIVES = (
    "A rank returned None from training_step or ran other blocks, but with sync_batchnorm or sync_grads every rank "
    "must run the same backward pass. To skip a batch, return {'loss': loss, 'weight': 0}."
)
_DONE = -1


def backward(loss: Tensor | None, roots: list[Root], lockstep: Lockstep, run: Callable[[Tensor], None]) -> None:
    """All ranks call this together. The replicas' mean gradient is added to each shard's."""
    with ExitStack() as stack:
        for root in roots:
            if root.schedule is not None and loss is not None:
                loss = stack.enter_context(root.interrupted(loss))
        marks = [] if loss is None else marks_behind(loss)
        names = ["no loss"] if loss is None else [mark.what for mark in marks]
        code = code_of(names) // 2 * 2 + any(mark.anchor is None for mark in marks)
        # The highest of a number and of its complement give its range, and a rank without a loss sends neither.
        own = (-1, -1, True) if loss is None else (code, LIMIT - code, any(root.is_irregular for root in roots))
        highest, complement, is_irregular = lockstep.extremes("what their losses depend on", *own)[1]
        for root in roots:
            root.is_irregular = False
            stack.callback(root.release)
            stack.callback(root.set_reducing, False)
        if highest < 0:
            return
        if highest + complement != LIMIT:
            raise lockstep.difference("what their losses depend on", names, _BRANCH_ADVICE)
        if is_irregular and highest % 2:
            raise on_all_ranks(MisconfigurationException(_OWN_COLLECTIVES))
        requests = _Requests(roots, lockstep, stack) if is_irregular else None
        for root in roots:
            root.set_reducing(requests is None)
        if loss is not None:
            run(tied(loss, marks))
        if requests is not None:
            requests.finish()


class _Requests:
    """In place of FSDP's own order of collectives, which follows each rank's forward pass, the ranks ask each other.

    Nothing overlaps and each parameter is summed by itself, so this is slower. It takes no more memory.
    """

    def __init__(self, roots: list[Root], lockstep: Lockstep, stack: ExitStack) -> None:
        self._lockstep = lockstep
        self._units = [unit for root in roots for unit in root.units]
        for root in roots:
            root.request = self._request
            stack.callback(setattr, root, "request", None)
        for unit in self._units:
            unit.module.set_modules_to_backward_prefetch([unit.module])  # That is, none: an empty list is the default.
            stack.callback(unit.module.set_modules_to_backward_prefetch, [])

    def finish(self) -> None:
        self._serve_until(_DONE)

    def _request(self, unit: Unit, sums: bool) -> None:
        self._serve_until(2 * self._units.index(unit) + sums)

    def _serve_until(self, own: int) -> None:
        wanted = None
        while wanted != own:
            wanted = self._lockstep.extremes("a backward pass that some ranks skip", own, 0, 0)[1][0]
            if wanted == _DONE:
                return
            unit = self._units[wanted // 2]
            with torch.no_grad(), self._lockstep.group.waiting(f"the backward pass of {unit.name}"):
                if wanted % 2 == 0:
                    unit.gather_again(wanted == own)
                for weight in unit.weights if wanted % 2 else ():
                    weight.reduce_alone(self._lockstep.device_group)
