"""Adding the device's figures, and what to try, to an out-of-memory error."""

import torch

from accel.strategies.base import Strategy

_WORDINGS = ("out of memory", "can't allocate memory", "resource_exhausted", "allocation failed")


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and any(wording in str(error).lower() for wording in _WORDINGS)
    return said or isinstance(error, (torch.OutOfMemoryError, MemoryError))


def explain_out_of_memory(error: BaseException, strategy: Strategy, precision: str, step: int) -> None:
    if not is_out_of_memory(error):
        return
    device = strategy.root_device
    try:
        stats = strategy.accelerator.get_device_stats(device)
        known = [name for name in ("used", "peak", "total") if stats.get(f"memory_{name}") is not None]
        figures = ", ".join(f"{name} {stats[f'memory_{name}'] / 2**30:.2f} GiB" for name in known) or "no figures"
    except Exception as failure:  # The device may be beyond answering, and the first error is the one that matters.
        figures = f"no figures ({failure})"
    accumulation = "accumulate_grad_batches" if strategy.lightning_module is not None else "several backward passes"
    ideas = [f"a smaller batch with {accumulation}, which gives the same gradient"]
    if precision in ("32-true", "64-true"):
        ideas.append("precision='bf16-mixed'")
    ideas.append("activation_checkpointing_policy" if strategy.sharded else "strategy='fsdp' on several devices")
    advice = f"Try {'; '.join(ideas)}. For a config, `accel estimate CONFIG` finds a change that fits."
    error.args = (f"{error}\n\nOut of memory on {device} at step {step}: {figures}. {advice}",)
