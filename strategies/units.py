"""What accel adds around one call of `fully_shard`, which assumes that all ranks run the same code."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from accel import internals
from accel.data.batches import leaves
from accel.distributed.graph import mark
from accel.errors import MisconfigurationException
from accel.strategies.shards import Weight
from accel.strategies.widening import widen

if TYPE_CHECKING:
    from accel.strategies.sharding import Root

_ANCHOR = "accel_anchor"
_SECOND_ORDER = (
    "A backward pass with create_graph=True, as in a gradient penalty, went through {}. FSDP frees its weights after "
    "one backward pass, so there can be no second one through the first. Use strategy='ddp'; or, in a Trainer's step, "
    "leave those layers out of auto_wrap_policy."
)


class Unit:
    """Layers whose parameters are gathered together, around their forward. Mostly that is one block.

    FSDP sums a unit's gradients when backward reaches the unit's inputs, or else at the very end. That would depend on
    whether this rank's inputs require a gradient, so each call gets an extra input that always does: its anchor.
    """

    def __init__(self, root: "Root", layers: list[Any], name: str, reshard: bool, is_root: bool = False) -> None:
        """`fully_shard` has been called on the layers, and their parameters have storage."""
        self.module, self.name, self.reshard = layers[0], name, reshard
        self._root, self._is_root, self.index = root, is_root, len(root.units)
        self._anchors: list[Tensor | None] = []
        self._is_noted = False
        self.module.set_reshard_after_forward(reshard, recurse=False)
        self.module.set_force_sum_reduction_for_comms(True)  # Gaudi has no AVG.
        for layer in layers:
            gather, release = internals.take_sharding_hooks(layer)
            host = root if is_root else layer  # A step need not call its module's forward.
            for before in (self._after_gather, gather, self._before_gather):  # They run in the reverse order.
                host.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            host.register_forward_hook(self._before_reshard)
            host.register_forward_hook(release)
        self._layers = layers
        self.find_weights()

    def find_weights(self) -> None:
        self.module.reshard()
        places = [
            (layer, key, shard)
            for layer in nn.ModuleList(self._layers).modules()
            for key, shard in layer.named_parameters(recurse=False)
        ]
        with torch.inference_mode(False):
            if (wholes := internals.gather_targets(self.module)) is None:  # This takes twice the unit's size.
                self.module.unshard()
                wholes = {shard: whole for layer, key, shard in places if (whole := getattr(layer, key)) is not shard}
                self.module.reshard()
            own = {shard: (layer, key) for layer, key, shard in reversed(places) if shard in wholes}
            self.weights = [
                Weight(f"{self._root.names[layer]}.{key}".lstrip("."), shard, wholes[shard])
                for shard, (layer, key) in reversed(own.items())
            ]
        self._first = next(reversed(own.values()), None)

    @property
    def is_gathered(self) -> bool:
        return self._first is not None and getattr(self._first[0], self._first[1]) is self.weights[0].whole

    def note_values(self) -> None:
        if not self._is_noted:
            self._is_noted = True
            watches_gradients = self._root.steps_by_hand and (self._is_root or not self.reshard)
            for weight in self.weights:
                weight.note_values(watches_gradients)

    def keep_changes(self) -> None:
        if self._is_noted:
            self._is_noted = False
            with torch.no_grad():
                for weight in self.weights:
                    weight.keep_changes(self._root.in_trainer_step)

    def share_freezing(self) -> None:
        for weight in self.weights:
            weight.share_freezing()

    def forget_step(self) -> None:
        """After a step that raised, too."""
        self._anchors.clear()
        self._is_noted = False

    def serve(self) -> None:
        """Take part in a gather that another rank's forward pass needs."""
        was_gathered = self.is_gathered
        if was_gathered and self.reshard:
            self.keep_changes()
            self.module.reshard()
        self.share_freezing()
        self.module.unshard()
        if was_gathered or self._is_root or not self.reshard:
            self.note_values()
        else:
            self.module.reshard()

    def gather_again(self, is_needed: bool) -> None:
        """Take part in a gather for a backward pass."""
        stays = is_needed or self.is_gathered
        self.module.reshard()
        self.module.unshard()
        if not stays:
            self.module.reshard()

    @torch.compiler.disable
    def _before_gather(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        root = self._root
        self.share_freezing()
        if root.request is not None and not self.is_gathered:  # A layer is being computed again.
            root.request(self, False)
        elif root.schedule is not None and not self._is_root and not (self.reshard and self.is_gathered):
            root.schedule.enter(self.index)
        if not torch.is_grad_enabled() or (self._is_root and self._anchors):
            return None
        return args, {**kwargs, _ANCHOR: torch.zeros((), device=root.lockstep.device, requires_grad=True)}

    @torch.compiler.disable
    def _after_gather(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        anchor = kwargs.pop(_ANCHOR, None)
        if anchor is not None and anchor.grad_fn is not None:  # FSDP's node, which sums the gradients.
            anchor.grad_fn.register_prehook(self._before_reduction)
        # Backward takes the oldest node last, so all of a step's passes share the anchor from its start.
        self._anchors.append(self._anchors[0] if self._is_root and self._anchors else anchor)
        self.note_values()
        if self._root.narrow_dtype:
            widen(module, args)
        return args, kwargs

    @torch.compiler.disable
    def _before_reshard(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.reshard or self._root.schedule is None:
            self.keep_changes()
        if (anchor := self._anchors.pop()) is not None:
            outputs = [leaf for leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
            mark(outputs, f"{self.name} (call {self._root.calls} of {self._root.label})", anchor)
            for tensor in outputs:
                tensor.register_hook(self._before_backward)

    def _before_backward(self, gradient: Tensor) -> None:
        if torch.is_grad_enabled():
            raise MisconfigurationException(_SECOND_ORDER.format(self.name))
        if self._root.schedule is not None:  # `torch.autograd.grad` in a step. FSDP frees all weights at its end.
            self._root.settle()
        if self._root.request is not None and not self.is_gathered:
            self._root.request(self, False)

    def _before_reduction(self, gradients: Any) -> None:
        if self._root.request is not None:
            self._root.request(self, True)
        elif self._root.reduces:
            for weight in self.weights:
                weight.prepare_reduction()
