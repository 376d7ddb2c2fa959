"""Trying accel's promises on a user's program: which runs are made, and what their differences mean."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accel import Module, Trainer
from accel.testing import causes, processes, program
from accel.testing.records import Check, Job, Record, Report
from accel.utilities import MisconfigurationException, rank_zero_info

Runner = Callable[[Job], Record]


def verify(
    model: Callable[[], Module],
    data: Callable[[], Any] | None = None,
    trainer: Callable[[], Mapping[str, Any]] | None = None,
    *,
    seed: int = 0,
) -> Report:
    """Try on a short run whether a program is repeatable, resumes exactly, and can be split.

    The check on two ranks is skipped, since only `accel verify` can start them. On Linux each run is a fork of the
    caller. Elsewhere, or once the caller has used a device, the runs share its process, which hides lost class
    attributes and globals.

    Args:
        model: A function that builds the module afresh.
        data: A function that builds a DataModule or a training loader, unless the module has its own data.
        trainer: A function that gives a dict of the Trainer's arguments.
        seed: The seed that each run starts from.

    Returns:
        A report that is true if no check failed, so a test can `assert verify(...)`.
    """
    for name, factory in {"model": model, "data": data or dict, "trainer": trainer or dict}.items():
        if not callable(factory) or isinstance(factory, Module):
            raise MisconfigurationException(
                f"verify builds the program several times, so `{name}` is a function such as `lambda: ...`, "
                f"not a {type(factory).__name__}."
            )

    def arguments() -> Mapping[str, Any]:
        given = (trainer or dict)()
        if isinstance(given, Trainer) or not isinstance(given, Mapping):
            raise MisconfigurationException("verify's `trainer` returns a dict of the Trainer's arguments.")
        return given

    parts = program.Program(model, data or (lambda: None), arguments, seed, can_start_ranks=False)
    with tempfile.TemporaryDirectory(prefix="accel-verify-") as name:
        folder, notes = Path(name), []
        in_this_process = partial(program.run, parts, folder=folder)
        if processes.can_fork():
            run = partial(processes.in_fork, in_this_process, folder, processes.mirror(folder))
        else:
            run = partial(processes.in_place, in_this_process, processes.mirror(folder))
            notes.append("All runs shared this process, so class attributes and globals were not tried.")
        return check_promises(run, False, notes)


def check_promises(run: Runner, can_start_ranks: bool, notes: list[str]) -> Report:
    def announced(job: Job) -> Record:
        rank_zero_info(f"Running {job.title}")
        record = run(job)
        notes.extend(record.notes)
        return record

    job = Job("the program")
    first = announced(job)
    if first.may_have_one_epoch:
        first = announced(job := Job("the program, without cutting its stream into epochs", cuts_epochs=False))
    if first.is_misconfigured:
        raise MisconfigurationException(first.error)
    if first.error:
        return Report((Check("runs", "fail", f"the program stopped with {first.error}"),), tuple(notes))
    if not first.steps:
        raise MisconfigurationException("The program takes no optimizer step, so there is nothing to verify.")

    job = replace(job, title="it again", save_after=_stop_point(first))
    second = announced(job)
    checks = [_repeatable(first, second)]
    if checks[0].status == "fail":
        checks.append(Check("resume", "skip", "two unbroken runs differ already"))
    elif job.save_after is None:
        checks.append(Check("resume", "skip", "the run has only one optimizer step"))
    else:
        resumed = announced(replace(job, title="it from a checkpoint", save_after=None, resumes=True))
        checks.append(_resumes(first, second, resumed))
    checks += _Splits(announced, first, can_start_ranks).checks()
    return Report(tuple(checks), tuple(dict.fromkeys(notes)))


def _stop_point(record: Record) -> tuple[int, int] | None:
    """In mid-epoch: late, so that hooks have changed things, but with an epoch's end and start still to come."""
    steps = record.steps[:-1]
    steps = [step for step in steps if not step[2]] or steps
    if not steps:
        return None
    wanted = max(1, record.steps[-1][0] - 1)
    epoch = max((step[0] for step in steps if step[0] <= wanted), default=steps[0][0])
    steps = [step for step in steps if step[0] == epoch]
    return steps[(len(steps) - 1) // 2][:2]


def _failure(name: str, difference: causes.Difference, cause: str) -> Check:
    return Check(name, "fail", str(difference), difference.event.step, difference.name, cause)


def _repeatable(first: Record, second: Record) -> Check:
    if second.error:
        name = "repeatable" if second.saved_at is None else "resume"
        return Check(name, "fail", f"the second run, which saves a checkpoint, stopped with {second.error}")
    varying = causes.metrics_that_differ(first, second)
    if difference := causes.first_difference(first.events, second.events, varying):
        return _failure("repeatable", difference, causes.why_unrepeatable(first, second, difference))
    epochs, ranks = first.steps[-1][0] + 1, " on two ranks" if first.ranks == 2 else ""
    detail = f"two runs{ranks} are bit-equal over {len(first.steps)} steps in {epochs} epoch{'s' * (epochs > 1)}"
    notes = [f"These metrics differ, as timings do, and were left out: {', '.join(sorted(varying))}."]
    return Check("repeatable", "pass", detail, notes=tuple(notes if varying else ()))


def _resumes(first: Record, second: Record, resumed: Record) -> Check:
    assert second.saved_at is not None
    stop = f"stopped after {second.events[second.saved_at - 1].where} and resumed"
    lost = causes.lost_attributes(first, second, resumed)
    if resumed.error:
        cause = causes.why_not_resumed(lost, resumed, None) if lost else None
        return Check("resume", "fail", f"{stop}, the run failed with {resumed.error}", cause=cause)
    varying = causes.metrics_that_differ(first, second)
    if difference := causes.first_difference(second.events[second.saved_at :], resumed.events, varying):
        failure = _failure("resume", difference, causes.why_not_resumed(lost, resumed, difference))
        return replace(failure, detail=f"{stop}: {difference}")
    idle = [name for name, each in lost.items() if each.owner in ("module", "callback") and "._" not in name]
    notes = [f"Not restored, which changed nothing in these steps: {', '.join(idle[:8])}."]
    return Check("resume", "pass", f"{stop}, the run stays bit-equal", notes=tuple(notes if idle else ()))


class _Splits:
    """Two halves of each batch, accumulated or on two ranks, against the whole batch."""

    def __init__(self, run: Runner, first: Record, can_start_ranks: bool) -> None:
        self._run, self._first, self._can_start_ranks = run, first, can_start_ranks
        self._reseeded: Record | None = None
        self._halves: Record | None = None

    def checks(self) -> list[Check]:
        accumulate = Check("accumulate", "skip", "under manual optimization the step does its own accumulating")
        ranks = Check("ranks", "skip", "ranks cannot be started from here; `accel verify CONFIG` starts them")
        if self._first.is_manual and not self._can_start_ranks:
            return [accumulate, ranks]
        whole = self._run(Job("whole batches at fixed weights", ranks=1, batches="whole"))
        if whole.error or not causes.usable_steps(whole):
            reason = f"no gradient to compare: {whole.error or 'all are zero, missing or not finite'}"
            return [Check(name, "skip", reason) for name in ("accumulate", "ranks")]
        if not whole.is_manual:
            self._halves = self._run(Job("accumulated halves", ranks=1, batches="halves"))
            if self._halves.error:
                reason = f"the program does not take half a batch: {self._halves.error}"
                return [Check(name, "skip", reason) for name in ("accumulate", "ranks")]
            accumulate = self._compare("accumulate", "two accumulated halves", whole, self._halves)
        if self._first.ranks_read_alike:
            cause = "the dataset does not shard itself. Split it by trainer.global_rank and trainer.world_size."
            ranks = Check("ranks", "fail", "both ranks read the same batch, at step 0", 0, "batch", cause)
        elif self._can_start_ranks:
            split = self._run(Job("halves on two ranks", ranks=2, batches="halves"))
            if split.error:
                ranks = Check("ranks", "fail", f"on two ranks the program stopped with {split.error}")
            else:
                ranks = self._compare("ranks", "halves on two ranks", whole, split)
        return [accumulate, ranks]

    def _compare(self, name: str, split_as: str, whole: Record, split: Record) -> Check:
        adapted = (f"Compared with {', '.join(sorted(whole.adaptations))}.",) if whole.adaptations else ()
        found = causes.mismatches(whole, split)
        if not found:
            detail = f"{split_as} give the whole batch's gradient in {len(causes.usable_steps(whole))} steps"
            return Check(name, "pass", detail, notes=adapted)
        cause = causes.why_not_split(whole, split, self._halves)
        if self._halves and not causes.mismatches(whole, self._halves):
            cause = "the step or a hook depends on the rank or the number of ranks, since accumulating agrees."
        layer = causes.layer_that_mixes_samples(whole, self._halves) if self._halves else None
        if not causes.is_sum(whole, split) and self._is_random(whole):
            return Check(name, "skip", "the step draws random numbers that cannot be held constant")
        if cause is None and layer and not whole.is_padded:
            reason = f"the output of {layer} for a sample depends on the rest of its batch, as with batch statistics"
            return Check(name, "skip", reason)
        if cause is None and whole.is_sliced:
            reason = "the gradients differ, but the halves were sliced from finished batches and may not be valid ones"
            return Check(name, "skip", reason)
        step, tensor, error = found[0]
        detail = f"{split_as}: the gradient of {tensor} differs first, at step {step}, by {error:.1%}"
        return Check(name, "fail", detail, step, tensor, cause or _other_cause(layer), adapted)

    def _is_random(self, whole: Record) -> bool:
        if self._reseeded is None:
            self._reseeded = self._run(Job("whole batches with other seeds", ranks=1, batches="whole", step_seed=1000))
        return bool(causes.mismatches(whole, self._reseeded)) or whole.draws_privately


def _other_cause(layer: str | None) -> str:
    if layer:
        return f"the output of {layer} for a sample depends on its batch. Mask the padding."
    return (
        "the loss is not one mean over samples. It may add a sum to a mean, average over tokens or padding, "
        "compare samples with each other, or depend on the batch's index or on earlier batches."
    )
