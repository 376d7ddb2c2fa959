import logging
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from accel.accelerators import CPUAccelerator
from accel.errors import MisconfigurationException
from accel.strategies import DDPStrategy, register
from accel.testing import check_accelerator
from accel.testing.conformance import CHECKS, run_checks


class Alone(CPUAccelerator):
    """Having no collectives, it is checked without a new process."""

    distributed_strategy = None


class TakesAnything(Alone):
    @staticmethod
    def parse_devices(devices):
        return 1 if devices in (0, True) else CPUAccelerator.parse_devices(devices)


class CountsInGigabytes(Alone):
    def get_device_stats(self, device):
        return {"memory_used": 1.5}


class UsesMoreThanItHas(Alone):
    def get_device_stats(self, device):
        return {"memory_used": 2, "memory_total": 1}


class IgnoresAutocast(Alone):
    def autocast(self, device, dtype):
        return nullcontext()


class DropsWeightDecay(Alone):
    def substitute_optimizer(self, optimizer):
        for group in optimizer.param_groups:
            group["weight_decay"] = 0.0


class Unties(Alone):
    def move_module(self, module, device):
        module.head.weight = torch.nn.Parameter(module.head.weight.detach().clone())


class SeedsFromTheClock(Alone):
    def manual_seed(self, seed, device):
        torch.seed()


class IgnoresTheSeed(Alone):
    def manual_seed(self, seed, device):
        torch.manual_seed(0)


class RestoresAnotherState(Alone):
    def set_rng_state(self, state, device):
        torch.manual_seed(0)


class UnsavableState(Alone):
    def get_rng_state(self, device):
        return (index for index in range(3))


class Absent(Alone):
    @staticmethod
    def is_available():
        return False


@register("forgetful")
class Forgetful(DDPStrategy):
    def setup_environment(self):
        super().setup_environment()
        dist.all_reduce = lambda tensor, *args, _real=dist.all_reduce, **kwargs: _real(tensor.clone(), *args, **kwargs)


class KeepsItsGradients(CPUAccelerator):
    distributed_strategy = "forgetful"


class HasNoSuchBackend(CPUAccelerator):
    def distributed_backend(self, device):
        return "pigeon"


def failures(accelerator):
    return {result.name: result.detail for result in run_checks(accelerator) if not result.passed}


@pytest.mark.filterwarnings("ignore:.*is a generator")
@pytest.mark.parametrize(
    ("broken", "expected", "detail"),
    [
        (TakesAnything, {"parsing"}, "accepts devices in [0, True]"),
        (CountsInGigabytes, {"stats"}, "not a number of bytes"),
        (UsesMoreThanItHas, {"stats"}, "memory_used is above memory_total"),
        (IgnoresAutocast, {"precision 16-mixed", "precision bf16-mixed"}, "computed in"),
        (DropsWeightDecay, {"agreement", "precision 32-true", "precision 64-true"}, "the weights differ"),
        (SeedsFromTheClock, {"rng", "checkpoint"}, "manual_seed does not repeat"),
        (IgnoresTheSeed, {"rng"}, "two seeds give the same"),
        (RestoresAnotherState, {"rng"}, "set_rng_state does not go back"),
        (UnsavableState, {"rng", "checkpoint"}, "pickle"),
        (Absent, {"availability"}, "is not available"),
    ],
)
def test_a_fault_fails_its_checks_and_no_other(broken, expected, detail):
    found = failures(broken)
    assert set(found) == expected
    assert detail in " ".join(found.values())


def test_untied_weights_fail_every_precision_and_are_named():
    found = failures(Unties())
    assert {name for name in CHECKS if name.startswith("precision")} < set(found)
    assert "untied" in found["agreement"]


@pytest.mark.slow
@pytest.mark.parametrize(("broken", "detail"), [(KeepsItsGradients, "check_replicas"), (HasNoSuchBackend, "pigeon")])
def test_broken_collectives_fail(broken, detail):
    found = failures(broken)
    assert list(found) == ["collectives"]
    assert detail in found["collectives"].lower()


@pytest.mark.slow
def test_a_class_that_other_processes_cannot_load_is_not_passed_off_as_its_parent(capsys):
    class Local(HasNoSuchBackend):
        pass

    check_accelerator(Local)
    assert "Skipped the collectives check: a new process cannot load it" in capsys.readouterr().err


def test_the_error_lists_each_failure():
    with pytest.raises(AssertionError, match=r"2 of 12 .*\n- precision 16-mixed: .*\n- precision bf16-mixed: "):
        check_accelerator(IgnoresAutocast())


def test_an_unknown_name_is_refused():
    with pytest.raises(MisconfigurationException, match="Did you mean 'cpu'"):
        check_accelerator("cpuu")


def test_the_kit_leaves_no_trace(capsys):
    before = torch.get_rng_state(), dict(os.environ), logging.getLogger("accel").level
    assert not failures(Alone)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (dict(os.environ), logging.getLogger("accel").level) == before[1:]
    assert not list(Path().iterdir())
    assert tuple(capsys.readouterr()) == ("", "")


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < (2, 10), reason="simulation needs torch 2.10")
@pytest.mark.parametrize("simulation", ["cuda:2", "xpu:2", "mps", "cuda:1"])
def test_simulated_hardware_passes(simulation):
    program = f"import accel.testing; accel.simulate({simulation!r}); accel.testing.check_accelerator('auto')"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert re.findall(r"Skipped the (\w+)", process.stderr) == ["collectives"] * (simulation == "mps")
