"""What a simulation can only assume, as checks for a real card. None of them computes in this process."""

import json
import tempfile
from pathlib import Path

import torch

from accel.accelerators import Accelerator
from accel.simulation.card import KINDS
from accel.testing import apart, probe, workloads
from accel.testing.conformance import rank_count
from accel.testing.results import Check, Skipped, require

_MEMORY_ERROR, _SLOWEST = 0.25, 1.5
# Each tensor gets pages of its own and gives them back, so that a process's resident memory follows its tensors.
_EXACT_HOST_MEMORY = {"ACCEL_KEEP_MEMORY": "0", "MALLOC_MMAP_THRESHOLD_": "65536"}


def meaning(accelerator: Accelerator) -> str:
    """What the results on this accelerator can be taken for."""
    if accelerator.simulated:
        return (
            "Simulated on the CPU: a pass shows that accel's code for this device keeps the device's rules. It shows "
            "nothing about a card, its driver, its compiler or its speed."
        )
    return (
        f"Measured on this machine's {accelerator.name()}, with the software that the report lists. It shows nothing "
        "about any other kind of device."
    )


def _check_fsdp(accelerator: Accelerator) -> str:
    if not accelerator.supports_fsdp or accelerator.distributed_strategy is None:
        raise Skipped("accel does not shard on this device")
    count = rank_count(accelerator)
    expected = probe.plain_weights(batch_size=probe.RANK_BATCH * count)
    results = apart.call(probe.trained_weights, accelerator, "fsdp", count)
    distance = max(probe.require_near(weights, expected, probe.ROUNDING, "one CPU process") for weights in results)
    alone = "; one device shards nothing" if count == 1 else ""
    return f"devices={count}, {distance:.0e} from one CPU process{alone}"


def _check_copy_stream(accelerator: Accelerator) -> str:
    if not accelerator.pins_memory:
        raise Skipped("this device has none")
    ((copies, wrong, refuses_waits),) = apart.call(workloads.copy_faults, accelerator)
    require(not wrong, f"{wrong} of {copies} batches were read before their copy had ended, or after another had begun")
    waits = ", and the host never waited" if refuses_waits else ""
    race = "; simulated work is done when it is issued, so no race can show" if accelerator.simulated else ""
    return f"{copies} batches arrived whole{waits}{race}"


def _check_compiled_step(accelerator: Accelerator) -> str:
    ((weights, backend, changes),) = apart.call(workloads.compiled_weights, accelerator)
    if backend is None:
        raise Skipped("; ".join(changes))
    distance = probe.require_near(weights, probe.plain_weights(), probe.ROUNDING, "plain AdamW on the CPU")
    traced = ["only traced, since a simulation generates no code"] * accelerator.simulated
    return "; ".join([f"with {backend}, {distance:.0e} from plain PyTorch on the CPU", *changes, *traced])


def _check_memory(accelerator: Accelerator) -> str:
    is_simulable = accelerator.name() in KINDS and torch.__version__ >= "2.10"
    target = accelerator.name() if is_simulable else "cpu"
    # The CPU's estimate holds for another device only if both run the same optimizer kernels.
    foreach = None if target == accelerator.name() else False
    (growth,) = apart.call(workloads.memory_growth, accelerator, foreach, **_EXACT_HOST_MEMORY)
    if growth is None:
        raise Skipped("this device reports no memory figures")
    (measured, is_peak), estimated = growth, _estimate(target, is_simulable, foreach)
    found = (
        f"training took {measured / 2**20:.0f} MiB {'at its peak' if is_peak else 'between its passes'}, "
        f"{measured / estimated:.2f} times the {estimated / 2**20:.0f} MiB of `accel estimate` for {target}"
    )
    require(abs(measured / estimated - 1) <= _MEMORY_ERROR, f"{found} (limit: {_MEMORY_ERROR:.0%} either way)")
    return found + "; simulated memory counts tensors only" * accelerator.simulated


def _estimate(target: str, simulated: bool, foreach: bool | None) -> int:
    config = {
        "model": {"class_path": f"{workloads.__name__}.Stack", "init_args": {"foreach": foreach}},
        "trainer": {"accelerator": target, "devices": 1, "max_epochs": 1},
    }
    # torch has room for one plug-in, which the estimate's simulated device needs.
    variables = {"ACCEL_SIMULATE": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stack.yaml").write_text(json.dumps(config))
        command = ["-m", "accel", "estimate", "stack.yaml", "--json", *["--simulate", target] * simulated]
        return json.loads(apart.run_python(command, Path(folder), variables))["peak_bytes"]


def _check_speed(accelerator: Accelerator) -> str:
    ((ours, plain),) = apart.call(workloads.step_times, accelerator, 1 if accelerator.simulated else 20)
    if accelerator.simulated:
        raise Skipped("both loops ran, but a simulation says nothing about speed")
    found = f"{ours * 1000:.2f} ms a step, {ours / plain:.2f} times the {plain * 1000:.2f} ms of a plain loop"
    require(ours <= _SLOWEST * plain, f"{found} (limit {_SLOWEST:g}). Was the machine busy with something else?")
    return found


# The compiler comes last, since it takes longest.
CHECKS: dict[str, Check] = {
    "fsdp": _check_fsdp,
    "copy stream": _check_copy_stream,
    "memory": _check_memory,
    "speed": _check_speed,
    "compiled step": _check_compiled_step,
}
