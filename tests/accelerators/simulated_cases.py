"""The checks of `test_on_simulated_devices.py`: one process for each device, since a simulation is permanent."""

import json
import os
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch

import accel
from accel.accelerators import MPSAccelerator, find_usable_cuda_devices, registry
from accel.engine.fusion import fuse
from accel.errors import MisconfigurationException
from tests.accelerators.substitution import PRECISIONS, Awkward, assert_matches_unfused, assert_resumes, fit, weights

FACTS = {  # What `parse_devices(-1)` gives, the backend, the fastest precision, and the precisions that it lacks.
    "cuda": ([0, 1, 2], "nccl", "bf16-mixed", set()),
    "xpu": ([0, 1, 2], "xccl", "bf16-mixed", set()),
    "hpu": ([0, 1, 2], "hccl", "bf16-mixed", {"64-true", "16-mixed", "16-true"}),
    "mps": (1, None, "32-true", {"64-true"}),
}


def first_device(name):
    accelerator = registry.resolve(name)
    return accelerator, accelerator.get_parallel_devices(accelerator.parse_devices(1))[0]


def detection(name):
    assert registry.resolve("auto").name() == name
    assert name == "hpu" or registry.resolve("gpu").name() == name
    accelerator, device = first_device(name)
    assert accelerator.parse_devices("auto") == FACTS[name][0]
    with pytest.raises(MisconfigurationException, match=f"{name} device"):
        accelerator.parse_devices([3])
    assert not getattr(torch, device.type).is_initialized()


def facts(name):
    _, backend, precision, lacks = FACTS[name]
    accelerator, device = first_device(name)
    assert backend is None or accelerator.distributed_backend(device) == backend
    assert accelerator.fastest_precision(device) == precision
    assert accelerator.enable_tf32(device) is (name in ("cuda", "xpu"))
    (row,) = (row for row in registry.describe() if row["name"] == name)
    assert row["available"] and row["simulated"] and len(row["devices"]) == row["count"]
    assert set(PRECISIONS) - set(row["precisions"]) == lacks


def stats(name):
    accelerator, device = first_device(name)
    accelerator.setup_device(device)
    before = accelerator.get_device_stats(device)["memory_used"]
    block = torch.zeros(2**18, device=device)
    during = accelerator.get_device_stats(device)
    assert during["memory_used"] - before == block.nbytes
    assert during["memory_total"] > during.get("memory_peak", during["memory_used"]) >= during["memory_used"]
    assert ("memory_peak" in during) is (name != "mps") and len(during) > 3


def substitution(name, optimizer, precision):
    options = {"eps": 1e-4} if precision == "16-true" else {}
    options = {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1} if optimizer == "SGD" else options
    trainer = assert_matches_unfused(name, precision, optimizer, **options)
    used = [change.used for change in trainer.plan.changes if change.subject == "optimizer"]
    if name != "hpu":
        assert used == [f"{optimizer}(fused=True)"] and trainer.optimizers[0].param_groups[0]["fused"]
    elif optimizer == "SGD" and trainer.plan.precision == "bf16-true":
        assert used == []
    else:
        bridge = sys.modules["habana_frameworks.torch.hpex.optimizers"]
        assert used == [f"Fused{optimizer}"] and isinstance(trainer.optimizers[0], getattr(bridge, used[0]))


def resume(name, optimizer):
    here, cpu = {"accelerator": name}, {"accelerator": "cpu", "fused_optimizers": False}
    for first, second in ((here, here), (here, cpu), (cpu, here)):
        assert_resumes(first, second, optimizer, atol=0 if first is second else 2e-6)


def usable_devices(name):
    assert find_usable_cuda_devices() == [0, 1, 2] and find_usable_cuda_devices(2) == [0, 1]
    with pytest.raises(MisconfigurationException, match=r"usable ones are \[0, 1, 2\]"):
        find_usable_cuda_devices(4)


def older_cards(name):
    accelerator, device = first_device(name)
    module = accelerator.device_module()
    with pytest.MonkeyPatch.context() as patch:
        if name == "cuda":
            for capability, fastest in (((7, 5), "16-mixed"), ((6, 1), "32-true")):
                patch.setattr(module, "get_device_capability", lambda device, capability=capability: capability)
                assert accel.Trainer(devices=1, precision="auto").plan.precision == fastest
                assert accel.Trainer(devices=1, precision="bf16").plan.precision == "32-true"
                assert not accelerator.enable_tf32(device)
            return
        card = module.get_device_properties(device)
        patch.setattr(module, "get_device_properties", lambda device: card)
        card.has_fp64 = False
        assert [accel.Trainer(devices=1, precision=p).plan.precision for p in (16, 64)] == ["bf16-mixed", "32-true"]
        assert not accelerator.fuses_adam(device)
        card.has_bfloat16_conversions = card.has_subgroup_matrix_multiply_accumulate = False
        assert {accel.Trainer(devices=1, precision=p).plan.precision for p in (16, "bf16", "auto")} == {"32-true"}
        assert not accelerator.enable_tf32(device)


def unknown_backend(name):
    """With no accelerator class of its own, the device is just a backend that torch knows."""
    expected, model = Awkward("AdamW"), Awkward("AdamW")
    fit(expected, accelerator="cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MPSAccelerator, "device_type", name)
        plan = fit(model).plan
    assert (plan.accelerator, plan.devices) == ("simmps", ("simmps:0",))
    torch.testing.assert_close(weights(model), weights(expected), atol=2e-6, rtol=0)


def chosen_cards(name):
    accelerator = registry.resolve(name)
    assert accelerator.get_parallel_devices([2, 1]) == [torch.device("hpu")] * 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HLS_MODULE_ID", "0")
        accelerator.select_device([2, 1], local_rank=0)
        assert os.environ["HLS_MODULE_ID"] == "2"
        patch.setenv("HABANA_VISIBLE_MODULES", "4,5,6")
        accelerator.select_device([2, 1], local_rank=1)
        assert os.environ["HLS_MODULE_ID"] == "5"


def habana_leftovers(name):
    """Groups and options that Habana's kernels lack, an empty group, hooks, a closure and small gradients."""
    accelerator, device = first_device(name)
    kinds = {
        torch.optim.AdamW: [{"amsgrad": True}, {"maximize": True}, {"lr": torch.tensor(0.1)}],
        torch.optim.SGD: [{"momentum": 0.9, "dampening": 0.5}, {"maximize": True}, {"momentum": 0.5}],
    }

    def run(cls, prepare):
        generator, calls = torch.Generator().manual_seed(0), []
        weights = [torch.randn(4, generator=generator).to(device).requires_grad_() for _ in range(5)]
        stock = cls([{"params": weights[:1]}, {"params": weights[1:2]}], lr=0.1)
        stock.register_step_post_hook(lambda *_: calls.append(1))
        optimizer = prepare(stock)
        for weight, options in zip(weights[2:], kinds[cls], strict=True):
            optimizer.add_param_group({"params": [weight], **options})

        def closure():
            for weight in weights[:1] + weights[2:]:
                weight.grad = (1e-5 * (1 + torch.rand(4, generator=generator))).to(device)
            return 7

        for _ in range(4):
            assert optimizer.step(closure) == 7
            accelerator.mark_step()
            optimizer.load_state_dict(optimizer.state_dict())
            stock.param_groups[0]["lr"] /= 2
        assert len(calls) == 4
        return torch.stack(weights).detach().cpu(), type(optimizer).__name__

    for cls in kinds:
        actual, used = run(cls, lambda stock: fuse(stock, [], accelerator, device)[0])
        assert used == f"Fused{cls.__name__}"
        torch.testing.assert_close(actual, run(cls, lambda stock: stock)[0], atol=3e-5, rtol=0)
    weight = torch.ones(1, device=device, requires_grad=True)
    lazy = torch.nn.LazyLinear(2, device=device).parameters()
    for stock in (torch.optim.Adam([weight]), torch.optim.AdamW([weight], amsgrad=True), torch.optim.AdamW(lazy)):
        assert fuse(stock, [], accelerator, device) == (stock, None)


def cases(name):
    own = {
        "cuda": [usable_devices, older_cards],
        "xpu": [older_cards],
        "hpu": [chosen_cards, habana_leftovers],
        "mps": [unknown_backend],
    }
    found = {check.__name__: check for check in (detection, facts, stats, *own[name])}
    for optimizer in ("AdamW", "SGD" if name == "hpu" else "Adam"):
        found[f"resume {optimizer}"] = partial(resume, optimizer=optimizer)
        for precision in PRECISIONS:
            found[f"{optimizer} {precision}"] = partial(substitution, optimizer=optimizer, precision=precision)
    return found


def main(name):
    accel.simulate(name, devices=1 if name == "mps" else 3)
    warnings.filterwarnings("error", message=".*lr_scheduler.step.*")
    failures = {}
    for case, check in cases(name).items():
        try:
            check(name)
            failures[case] = None
        except (Exception, pytest.fail.Exception):
            failures[case] = traceback.format_exc()
    Path("failures.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    main(sys.argv[1])
