"""What a `fit` needs in order to go on exactly where it stopped, on this number of ranks or another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from accel.callbacks import Callback, EarlyStopping
from accel.engine.accumulation import Window
from accel.notices import notice
from accel.strategies.base import parameters_of
from accel.trainer import saving
from accel.trainer.calls import overrides
from accel.trainer.hook_changes import HookChanges
from accel.trainer.restoring import Saved, restore_optimizers
from accel.trainer.rollback import Rollback
from accel.trainer.schedulers import Schedulers

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState


@dataclass
class ResumePoint:
    """What checkpoints hold in place of the live state, while the loop does something that a resumed run does anew."""

    own: dict[str, Any]
    rollback: Rollback | None
    progress: dict[str, Any] | None = None
    lacks_weights: bool = False


class Resuming:
    def __init__(self, run: "RunState", saved: Saved | None, window: Window, schedulers: Schedulers) -> None:
        self._run, self._saved, self._window, self._schedulers = run, saved, window, schedulers
        self.is_fresh = saved is None
        own = saved.own(run.strategy.communicator.topology.replica) if saved else {}
        self.changes = HookChanges(run, own, saved.callbacks if saved else {})
        self.point: ResumePoint | None = None
        self._saves_inside: dict[tuple[str, ...], bool] = {}
        self._unguarded: tuple[str, ...] = ()

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of a checkpoint. All ranks call this together."""
        run = self._run
        return {
            "rng": run.engine.generators.state_dict(),
            **run.data.state_dict(),
            **run.metrics.epoch_state_dict(),
            **self._window.state_dict(parameters_of(*run.trainer.optimizers)),
            **self._schedulers.state_dict(),
            **self.changes.state_dict(),
        }

    def restore_before_train_start(self) -> None:
        if self._saved and not self.changes.optimizers_set_at_start:
            self.changes.check_classes()
            restore_optimizers(self._run, self._saved.optimization)

    def restore_after_train_start(self) -> None:
        run, saved, self._saved = self._run, self._saved, None
        if saved and (self.changes.optimizers_set_at_start or self.changes.weights_were_put_back):
            self.changes.check_classes()
            restore_optimizers(run, saved.optimization)
        if not saved or not saved.ranks:
            return
        trainer, topology = run.trainer, run.strategy.communicator.topology
        own, shares = saved.own(topology.replica), saved.ranks[topology.replica :: topology.replicas]
        size = None if "accumulate_grad_batches" in self.changes.restore() else trainer.accumulate_grad_batches
        run.data.load_state_dict(own, len(saved.ranks))
        run.metrics.load_epoch_state_dicts(shares)
        self._window.load_state_dict(saved.ranks, saved.sharded_gradients, parameters_of(*trainer.optimizers), size)
        self._schedulers.load_state_dict(own)
        run.engine.generators.load_state_dict(own["rng"])
        if topology.replica >= len(saved.ranks):
            run.engine.generators.branch_off()

    @contextmanager
    def before_hooks(self, *names: str) -> Iterator[None]:
        """A run that is saved from inside these hooks calls them again, so its file has the state from before them."""
        run, outer = self._run, self.point
        if names not in self._saves_inside:
            self._saves_inside[names] = run.hooks.mention({"save_checkpoint"}, *names)
        if outer is None and self._saves_inside[names]:
            self.point = ResumePoint(self.state_dict(), saving.rollback_of_hooks(run, list(names), always=True)[0])
        self._unguarded = names if self.point is None and run.hooks.of_users(*names) else ()
        yield
        self.point, self._unguarded = outer, ()

    def note_saving(self) -> None:
        """A hook may save through code that could not be looked into. From its second time on, that is known."""
        if self._unguarded:
            self._saves_inside[self._unguarded] = True
            notice(
                "This checkpoint is saved from inside a hook that a resumed run calls again, so what that hook had "
                "changed by then would be changed twice. Later ones are not affected."
            )

    @contextmanager
    def validating(self) -> Iterator[None]:
        """A run that is saved in this block validates again. The random generators end as they began."""
        run, outer = self._run, self.point
        counting = list(filter(_counts_validations, run.trainer.callbacks))
        self.point = point = outer or ResumePoint(self.state_dict(), saving.rollback_of_callbacks(run, counting))
        yield
        run.engine.generators.load_state_dict(point.own["rng"])
        self.point = outer

    def mark_the_end(self, coming_hooks: list[str], mid_epoch: bool) -> None:
        """A longer run would not have called these hooks here, so a resumed one must not see what they do."""
        if self.point is None:
            rollback, lacks_weights = saving.rollback_of_hooks(self._run, coming_hooks)
            progress = self._run.progress.state_dict() if mid_epoch else None
            self.point = ResumePoint(self.state_dict(), rollback, progress, lacks_weights)

    def finish(self) -> None:
        """Called after the last hook of a run that ended well."""
        if self.point and self.point.rollback:
            self.point.rollback.keep_changes(saving.main_entries(self._run))

    def forget_rollback(self) -> None:
        """The weights are no longer those that this run left."""
        if self.point:
            self.point.rollback = None


def _counts_validations(callback: Callback) -> bool:
    """Whether a validation that is broken off, and run again after a resume, could count twice in its state."""
    names = ("on_validation_batch_start", "on_validation_batch_end")
    return isinstance(callback, EarlyStopping) or any(overrides(callback, name, Callback) for name in names)
