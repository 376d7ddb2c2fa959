"""Comparing the records of two runs, and naming the likely cause of a difference."""

from collections.abc import Collection
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from accel.testing.records import Attribute, Event, Record

_WAYS_OUT = {
    "module": "Keep the module's state in a buffer, or save it in on_save_checkpoint and restore it in "
    "on_load_checkpoint. A resume in mid-epoch does not call on_train_epoch_start again.",
    "callback": "Give the callback a state_dict and a load_state_dict.",
    "data": "Give the dataset, sampler or DataModule a state_dict and a load_state_dict, or derive its state from "
    "the epoch's number.",
    "optimizer": "Put it in the optimizer's or scheduler's state_dict.",
    "shared": "A new process starts class attributes and globals afresh: save them in on_save_checkpoint and restore "
    "them in on_load_checkpoint.",
}
_MOST_NAMES = 5


class Difference(NamedTuple):
    event: Event
    name: str | None

    def __str__(self) -> str:
        if self.name is None:
            return f"the runs take different paths at {self.event.where}"
        thing = self.name if self.event.kind in ("batch", "option") else f"the {self.event.kind} of {self.name}"
        thing = f"the metric {self.name}" if self.event.kind == "metric" else thing
        return f"{thing} differs first, at {self.event.where}"


def first_difference(expected: list[Event], found: list[Event], ignored: Collection[str]) -> Difference | None:
    """A metric is named only if nothing else differs. Those in `ignored` are passed over."""
    metric = None
    for one, other in zip_longest(expected, found):
        if one is None or other is None or one.kind != other.kind:
            return Difference(one or other, None)
        names = [name for name in one.values | other.values if one.values.get(name) != other.values.get(name)]
        if one.kind == "metric":
            metric = metric or next((Difference(one, name) for name in names if name not in ignored), None)
        elif names:
            return Difference(one, names[0])
    return metric


def metrics_that_differ(first: Record, second: Record) -> set[str]:
    pairs = [(one, other) for one, other in zip(first.events, second.events, strict=False) if one.kind == "metric"]
    return {name for one, other in pairs for name, value in one.values.items() if other.values.get(name) != value}


def _differing(one: Record, other: Record, place: tuple[int, int]) -> dict[str, Attribute]:
    if place not in one.attributes or place not in other.attributes:
        return {}
    return {name: each for name, each in one.attributes[place].items() if other.attributes[place].get(name) != each}


def _suspects(attributes: dict[str, Attribute], difference: Difference | None) -> dict[str, Attribute]:
    """A batch that differs points to the data, and any other difference away from it."""
    in_data = difference is not None and difference.event.kind == "batch"
    owners = ("data", "shared") if in_data else ("module", "callback", "optimizer", "shared")
    likely = {name: each for name, each in attributes.items() if each.owner in owners}
    names = sorted(likely or attributes, key=lambda name: ("._" in name, name.count(".")))
    return {name: attributes[name] for name in names[:_MOST_NAMES]}


def why_unrepeatable(first: Record, second: Record, difference: Difference) -> str:
    differing = _differing(first, second, (difference.event.epoch, difference.event.batch))
    generators = {name: each for name, each in differing.items() if each.is_generator}
    suspects = _suspects(generators or differing, difference)
    source = {"batch": "the data", "initial value": "the model's constructor"}.get(difference.event.kind, "the step")
    cause = f"unseeded randomness in {source}"
    cause += f": the runs differ in {', '.join(suspects)}." if suspects else "."
    cause += " Seed every generator of your own, and use neither the clock nor the order of a set."
    if difference.event.kind == "gradient" and not generators:
        cause += " Some device kernels are repeatable only with Trainer(deterministic=True)."
    return cause


def lost_attributes(first: Record, second: Record, resumed: Record) -> dict[str, Attribute]:
    """What differs at the first batch after the resume, without what differs between any two runs, such as times."""
    place = next(iter(resumed.attributes), None)
    if place is None:
        return {}
    noise = _differing(second, first, place)
    return {name: each for name, each in _differing(second, resumed, place).items() if name not in noise}


def why_not_resumed(lost: dict[str, Attribute], resumed: Record, difference: Difference | None) -> str:
    suspects = _suspects(lost, difference)
    if not suspects:
        if difference is not None and difference.event.kind == "batch":
            return f"state of the data that a checkpoint lacks, perhaps in a loader's workers. {_WAYS_OUT['data']}"
        return "state that a checkpoint lacks and verify cannot see, such as a closure's variable or an open iterator."
    after = next(iter(resumed.attributes.values()))
    lines = []
    for name, each in suspects.items():
        now = after[name].value if name in after else "missing"
        lines.append(
            name if "#" in each.value and name in after else f"{name} (was {each.value.split(' #')[0]}, now {now})"
        )
    ways = dict.fromkeys(_WAYS_OUT[each.owner] for each in suspects.values())
    return "\n".join([f"the resume lost {', '.join(lines)}.", *ways])


# Runs at fixed weights.


class Mismatch(NamedTuple):
    step: int
    name: str
    error: float


def tolerance(record: Record) -> float:
    return max(1e-3, 8 * record.epsilon)


def _joined(gradients: dict[str, Tensor], like: dict[str, Tensor]) -> Tensor:
    return torch.cat([gradients.get(name, torch.zeros_like(each)) for name, each in like.items()]).double()


def usable_steps(record: Record) -> list[int]:
    """Any split would agree with a gradient of zero, and none with one that is not finite."""
    norms = {step: _joined(each, each).norm() for step, each in record.gradients.items() if each}
    return [step for step, norm in norms.items() if 0 < norm < torch.inf]


def mismatches(whole: Record, split: Record) -> list[Mismatch]:
    """For each step that differs by more than rounding, its first such tensor."""
    found = []
    for step in usable_steps(whole):
        expected, given = whole.gradients[step], split.gradients.get(step, {})
        # A gradient that is zero in theory is all rounding, so each is also measured against the whole model's.
        floor = 0.01 * _joined(expected, expected).norm()
        for name, each in expected.items():
            error = float((given.get(name, 0) - each).norm() / (each.norm() + floor))
            if not error <= tolerance(whole):
                found.append(Mismatch(step, name, error))
                break
    # Rounding can tip one ReLU or maximum the other way, which shows as a small error in a single step.
    is_fluke = len(found) == 1 and found[0].error < 5 * tolerance(whole) and len(usable_steps(whole)) > 2
    return [] if is_fluke else found


def layer_that_mixes_samples(whole: Record, halves: Record) -> str | None:
    for key, expected in whole.activations.items():
        given = halves.activations.get(key)
        if given is not None and (given - expected).norm() > tolerance(whole) * expected.norm() + 1e-5:
            return key.partition(" ")[0]
    return None


def is_sum(whole: Record, split: Record) -> bool:
    """The mean of two halves' sums is half the whole's sum. So is its gradient, unless the step clips that."""
    steps = usable_steps(whole)
    if len(split.losses) == 2 * len(whole.losses) > 0:
        losses, sums = torch.tensor(whole.losses), torch.tensor(split.losses).view(-1, 2).sum(1)
        if torch.allclose(losses, sums, rtol=0.02) and losses.any():
            return True
    pairs = [(whole.gradients[step], split.gradients.get(step, {})) for step in steps]
    ratios = [float(_joined(one, one).norm() / _joined(other, one).norm()) for one, other in pairs]
    return all(1.6 < ratio < 2.4 for ratio in ratios)


def is_misweighted(whole: Record, halves: Record) -> bool:
    """Whether other weights for the two halves would give the whole batch's gradient."""
    for step in usable_steps(whole):
        like = whole.gradients[step]
        if step not in halves.first_half or step not in halves.gradients:
            return False
        target = _joined(like, like)[:, None]
        basis = torch.stack([_joined(halves.first_half[step], like), _joined(halves.gradients[step], like)], 1)
        if not basis.isfinite().all():  # A half without a single scored token has a mean of 0 / 0.
            continue
        fitted = basis @ torch.linalg.lstsq(basis, target, driver="gelsd").solution
        if (fitted - target).norm() > tolerance(whole) * target.norm():
            return False
    return True


def why_not_split(whole: Record, split: Record, halves: Record | None) -> str | None:
    """None if the difference is of no known kind."""
    if is_sum(whole, split):
        return "the loss is a sum over the batch, or is divided by a constant. Return the batch's mean."
    if halves is not None and is_misweighted(whole, halves):
        if whole.returns_weight:
            return 'the returned "weight" is not the count that the loss is a mean over. Return that count.'
        return (
            "the loss is a mean over tokens, or weighted targets, whose count differs between batches, and has no "
            '"weight". Return {"loss": loss, "weight": count}.'
        )
    return None
