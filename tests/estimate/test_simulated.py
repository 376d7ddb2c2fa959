"""Many devices, the search for a change that fits, and transformers' models."""

import json
from functools import cache
from pathlib import Path

import pytest

from tests.estimate.helpers import (
    SMALL_LLAMA,
    config,
    fsdp,
    in_new_process,
    model_parallel,
    real_peak,
    repaired,
    report,
)
from tests.simulation.isolated import needs_simulation

pytestmark = [pytest.mark.slow, needs_simulation]
GIB = 2**30
LONG = {"length": 256}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8}
CHECKPOINTED = fsdp(activation_checkpointing_policy=["Block"])
HYBRID = fsdp(sharding_strategy="HYBRID_SHARD", device_mesh=[2, 2])
SPLIT = model_parallel(2, data_parallel_size=1)
TOO_LARGE = {
    "activation checkpointing": (config(data=LONG), 1, "80MiB"),
    "batches of 2": (config(data=LONG, strategy="ddp", global_batch_size=64), 2, "70MiB"),
    "sharding": (config(arguments={"layers": 12}, strategy="ddp"), 4, "50MiB"),
    "sharding, from hybrid": (config(arguments={"layers": 12}, strategy=HYBRID), 4, "50MiB"),
    "4 devices, with tensor parallelism": (
        config("Split", {"layers": 12}, strategy=SPLIT, accumulate_grad_batches=2),
        2,
        "45MiB",
    ),
    "4 devices": (config(arguments={"layers": 12}, strategy=CHECKPOINTED, accumulate_grad_batches=2), 2, "45MiB"),
}


@cache
def repairs():
    return in_new_process(repaired, TOO_LARGE)


@pytest.mark.parametrize("change", TOO_LARGE)
def test_the_least_costly_change_is_named_and_fits_when_pasted(change):
    before, after = repairs()[change]
    assert (before["fits"], after["fits"]) == (False, True)
    assert before["suggestion"]["description"] == change.partition(",")[0]
    assert before["suggestion"]["peak_bytes"] == after["peak_bytes"]


def test_a_real_run_with_the_overrides_fits():
    tree, found = TOO_LARGE["activation checkpointing"][0], repairs()["activation checkpointing"][0]
    jobs = {"before": [tree], "after": [tree, *found["suggestion"]["overrides"]]}
    peaks = in_new_process(real_peak, jobs, ACCEL_SIMULATE="cuda")
    assert peaks["after"] <= found["memory_bytes"] < peaks["before"]


def test_the_bytes_sent_are_those_of_a_ring():
    trees = {name: config(strategy=name) for name in ("ddp", "fsdp")}
    found = in_new_process(report, {name: (tree, "--simulate", "xpu:16") for name, tree in trees.items()})
    once = 4 * found["ddp"]["parameters"] * 15 / 16
    assert found["ddp"]["bytes_sent_per_step"] == pytest.approx(2 * once, rel=0.02)
    assert found["fsdp"]["bytes_sent_per_step"] == pytest.approx(3 * once, rel=0.02)
    assert found["fsdp"]["memory_bytes"] == 48 * GIB


def test_from_pretrained_needs_only_the_configuration(tmp_path):
    pytest.importorskip("transformers")
    Path("config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16", **SMALL_LLAMA}))
    found = in_new_process(report, {"": (config("Llama", {"name": str(tmp_path)}), "--simulate", "hpu")})[""]
    assert found["weights_bytes"] == pytest.approx(2 * found["parameters"], rel=0.01)
    assert found["parameters"] == 2 * 2000 * 128 + 3 * (3 * 128 * 128 + 3 * 128 * 384 + 2 * 128) + 128


def test_a_70b_llama_needs_at_most_35_gib_on_each_of_64_cards():
    pytest.importorskip("transformers")
    trainer = {"precision": "bf16-mixed", "strategy": fsdp(activation_checkpointing_policy=["LlamaDecoderLayer"])}
    tree = config(
        "Llama", {"settings": LLAMA_70B}, {"batch_size": 1, "length": 1024}, accumulate_grad_batches=8, **trainer
    )
    found = in_new_process(report, {"": (tree, "--simulate", "cuda:64")})[""]
    assert found["parameters"] == 70_553_706_496
    assert 16 * found["parameters"] / 64 < found["peak_bytes"] <= 35 * GIB
