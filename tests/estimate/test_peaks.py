"""The estimate beside the peak of a real run on the simulated device."""

from functools import cache
from importlib.util import find_spec

import pytest

from tests.estimate.helpers import SMALL_LLAMA, config, fsdp, in_new_process, model_parallel, real_peak, report
from tests.simulation.isolated import needs_simulation

pytestmark = [pytest.mark.slow, needs_simulation]
LONG = {"length": 128}
MIXED = {"precision": "bf16-mixed"}
CASES = {
    1: {
        "weights": config(),
        "activations": config(data=LONG, gradient_clip_val=1.0),
        "mixed": config(**MIXED, accumulate_grad_batches=4),
        "loss scaler": config(arguments={"width": 64}, precision="16-mixed"),
        "unfused": config(precision="bf16-true", fused_optimizers=False),
        "convolution": config("Convolves", data=LONG | {"workers": 1}),
        "manual": config("Manual"),
        "validation": config("Validates", data={"held_out": 512}, max_steps=-1, max_epochs=1, limit_train_batches=3),
    },
    2: {
        "ddp": config(strategy="ddp"),
        "ddp, global batch": config(strategy="ddp", global_batch_size=64, **MIXED),
        "fsdp": config(strategy="fsdp"),
        "fsdp, empty": config("Empty", strategy="fsdp", gradient_clip_val=1.0),
        "fsdp, checkpointed": config(
            data={"length": 32},
            strategy=fsdp(activation_checkpointing_policy=["Block"]),
            accumulate_grad_batches=3,
            **MIXED,
        ),
        "fsdp, offloaded": config(strategy=fsdp(cpu_offload=True)),
        "tensor parallel": config("Split", strategy=model_parallel(2), gradient_clip_val=1.0),
    },
}
if find_spec("transformers"):
    CASES[2]["fsdp, llama"] = config("Llama", {"settings": SMALL_LLAMA}, strategy="fsdp", **MIXED)


@cache
def peaks(count):
    estimates = {name: (tree, "--simulate", f"cuda:{count}") for name, tree in CASES[count].items()}
    runs = {name: (tree, f"trainer.devices={count}") for name, tree in CASES[count].items()}
    return in_new_process(report, estimates), in_new_process(real_peak, runs, ACCEL_SIMULATE=f"cuda:{count}")


@pytest.mark.parametrize(("count", "name"), [(count, name) for count in CASES for name in CASES[count]])
def test_the_estimate_is_within_a_tenth_of_the_real_peak(count, name):
    estimates, real = peaks(count)
    assert estimates[name]["peak_bytes"] == pytest.approx(real[name], rel=0.1)
