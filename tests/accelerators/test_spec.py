import random

import numpy as np
import pytest

from accel.accelerators.spec import parse_indices
from accel.errors import MisconfigurationException

ALL = [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (1, [0]),
        (3, [0, 1, 2]),
        ("3", [0, 1, 2]),
        (" 3\r\n", [0, 1, 2]),
        (np.int64(2), [0, 1]),
        ([1, 3], [1, 3]),
        ((3, 1), [3, 1]),
        (range(1, 3), [1, 2]),
        (["1", "3"], [1, 3]),
        ([0], [0]),
        ("1,3", [1, 3]),
        ("1, 3, ", [1, 3]),
        ("[1, 3]", [1, 3]),
        ("[2]", [2]),
        ("2,", [2]),
        ("0,", [0]),
        (-1, ALL),
        ("-1", ALL),
        ("auto", ALL),
        (" Auto", ALL),
    ],
    ids=repr,
)
def test_accepted(spec, expected):
    assert parse_indices(spec, 4, "cuda") == expected


REFUSED = {
    "at least 1": [0, "0", -2],
    "names no device": [[], (), "[]"],
    "not an integer": [
        True,
        False,
        [True],
        1.5,
        2.0,
        "1.5",
        [0.5],
        None,
        "",
        ",",
        "1,,2",
        "1 2",
        "1_0",
        b"1",
        {0},
        [[0]],
    ],
    "negative": [[-1], "0,-1"],
    "twice": [[1, 1], "1,1", [1, "1"]],
    "not there": [5, "5", [4], "0,4", 10**30],
}


@pytest.mark.parametrize(
    ("reason", "spec"), [(reason, s) for reason, specs in REFUSED.items() for s in specs], ids=repr
)
def test_refused_saying_why_and_what_is_there(reason, spec):
    with pytest.raises(MisconfigurationException, match=rf"{reason}.*4 cuda devices, with indices 0 to 3"):
        parse_indices(spec, 4, "cuda")


@pytest.mark.parametrize("spec", [1, -1, "auto", [0]], ids=repr)
def test_nothing_can_be_chosen_from_no_devices(spec):
    with pytest.raises(MisconfigurationException, match="no xpu device"):
        parse_indices(spec, 0, "xpu")


@pytest.mark.parametrize("spec", ["9" * 10_000, range(10**12), "0," * 1_000_000], ids=["digits", "range", "commas"])
def test_a_huge_spec_gets_a_short_refusal(spec):
    with pytest.raises(MisconfigurationException) as error:
        parse_indices(spec, 4, "cuda")
    assert len(str(error.value)) < 300


def test_every_spelling_of_some_indices_means_the_same():
    generator = random.Random(0)
    for _ in range(300):
        available = generator.randint(1, 12)
        indices = generator.sample(range(available), generator.randint(1, available))
        for spelling in (indices, tuple(indices), str(indices), "".join(f"{index}, " for index in indices)):
            assert parse_indices(spelling, available, "cuda") == indices


def test_any_text_gives_distinct_real_devices_or_a_refusal():
    generator, accepted = random.Random(0), 0
    for _ in range(3000):
        text = "".join(generator.choices("0123349,,- .[]a²", k=generator.randint(0, 5)))
        try:
            indices = parse_indices(text, 4, "cuda")
        except MisconfigurationException:
            continue
        accepted += 1
        assert indices and len(set(indices)) == len(indices) and set(indices) <= set(ALL)
    assert accepted > 100
