import dataclasses

import pytest
import torch

import accel
from accel.accelerators import Accelerator
from accel.utilities import MisconfigurationException
from tests.toys import Regression, assert_same_weights, fitted, loader, plain_fit, trainer


class Chip(Accelerator):
    """Only the six methods."""

    def setup_device(self, device):
        pass

    def get_device_stats(self, device):
        return {}

    @staticmethod
    def parse_devices(devices):
        return int(devices)

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("cpu")] * devices

    @staticmethod
    def auto_device_count():
        return 1

    @staticmethod
    def is_available():
        return True


def chip(substitutes=None, **facts):
    def substitute(self, dtype, device):
        return (substitutes[dtype], "it lacks that") if dtype in (substitutes or {}) else None

    return type("Chip", (Chip,), {"dtype_substitute": substitute, **facts})()


def no_scaler(self, device):
    return "it has no float64"


@pytest.mark.parametrize(
    ("hardware", "asked", "used", "changes"),
    [
        (chip(), None, "32-true", 0),
        (chip(), " BF16 ", "bf16-mixed", 0),
        (chip(), 16, "16-mixed", 0),
        (chip(fastest_precision=lambda self, device: "bf16-mixed"), "auto", "bf16-mixed", 1),
        (chip({torch.float16: torch.bfloat16}), 16, "bf16-mixed", 1),
        (chip({torch.float16: torch.bfloat16}), "16-true", "bf16-true", 1),
        (chip({torch.float64: torch.float32}), 64, "32-true", 1),
        (chip({torch.bfloat16: torch.float16}), "bf16", "16-mixed", 1),
        (chip({torch.float16: torch.bfloat16, torch.bfloat16: torch.float32}), 16, "32-true", 2),
        (chip(loss_scaling_obstacle=no_scaler), 16, "bf16-mixed", 1),
        (chip({torch.bfloat16: torch.float16}, loss_scaling_obstacle=no_scaler), "bf16", "32-true", 2),
    ],
)
def test_precision(hardware, asked, used, changes):
    plan = trainer(accelerator=hardware, precision=asked).plan
    assert (plan.precision, len(plan.changes), plan.loss_scaling) == (used, changes, used == "16-mixed")
    assert all(change.reason in str(plan) for change in plan.changes)


@pytest.mark.parametrize(
    ("own", "devices", "asked", "used"),
    [
        ("ddp", 1, "auto", "single_device"),
        ("ddp", 2, "auto", "ddp"),
        ("ddp", 2, "DDP_find_unused_parameters_true", "ddp"),
        ("ddp", 2, "fsdp", "fsdp"),
        ("ccl", 2, "auto", "ccl"),
        ("ccl", 2, "ddp", "ccl"),
        ("hccl", 2, "ddp", "hccl"),
        (None, 1, "auto", "single_device"),
    ],
)
def test_strategy(own, devices, asked, used):
    plan = trainer(accelerator=chip(distributed_strategy=own), devices=devices, strategy=asked).plan
    assert (plan.strategy, len(plan.devices)) == (used, devices)
    assert (plan.backend is None) == (used == "single_device")


@pytest.mark.parametrize(
    ("own", "arguments", "message"),
    [
        ("ddp", {"strategy": "hccl"}, "Gaudi"),
        ("hccl", {"strategy": "ccl"}, "Intel GPUs"),
        ("hccl", {"strategy": accel.strategies.DDPStrategy()}, "strategy='hccl'"),
        (None, {}, "no collectives"),
        (None, {"strategy": "fsdp"}, "does not shard"),
        ("ddp", {"strategy": "single_device"}, "devices=1"),
        ("ddp", {"strategy": "ddp_spawn"}, "Use 'ddp'"),
        ("ddp", {"strategy": "fsdb"}, "Did you mean 'fsdp'"),
        ("ddp", {"precision": "bf16-mixd"}, "Did you mean 'bf16-mixed'"),
        ("ddp", {"num_nodes": 0}, "num_nodes"),
    ],
)
def test_what_cannot_work_is_refused(own, arguments, message):
    with pytest.raises(MisconfigurationException, match=message):
        trainer(accelerator=chip(distributed_strategy=own), devices=2, **arguments)


def test_six_methods_are_enough_to_train():
    assert_same_weights(fitted(Regression(), loader(), accelerator=Chip()), plain_fit(Regression(), loader()))


def test_a_registered_strategy_is_used_by_name():
    @accel.strategies.register("doubling")
    class Doubling(accel.strategies.SingleDeviceStrategy):
        def batch_to_device(self, batch):
            return [2 * tensor for tensor in batch]

    model = fitted(Regression(), loader(), strategy="doubling")
    assert model.trainer.plan.strategy == "doubling"
    assert_same_weights(model, plain_fit(Regression(), [[2 * tensor for tensor in batch] for batch in loader()]))


def test_each_substitution_is_said_once_and_stands_in_the_frozen_plan(capsys):
    hardware = chip({torch.float16: torch.bfloat16, torch.float64: torch.float32})
    run, model = trainer(accelerator=hardware, precision=16), Regression()
    run.fit(model, [[tensor.double() for tensor in batch] for batch in loader()])
    run.predict(model, [torch.ones(1, 4, dtype=torch.float64)])
    said = capsys.readouterr().err
    assert [said.count(str(change)) for change in run.plan.changes] == [1, 1]
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.plan.precision = "32-true"
