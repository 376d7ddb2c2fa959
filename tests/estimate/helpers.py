"""A simulated device is permanent, so each list of commands runs in a process of its own."""

import gc
import io
import json
import os
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import torch

from accel.cli import main
from accel.config.loading import load_config
from tests.simulation.isolated import python

PROGRAMS = "tests.estimate.programs"
SMALL_LLAMA = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "vocab_size": 2000}
SMALL_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def config(model="Stack", arguments=None, data=None, **trainer):
    return {
        "seed_everything": 0,
        "trainer": {"max_steps": 3, "limit_val_batches": 1, **trainer},
        "model": {"class_path": f"{PROGRAMS}.{model}", "init_args": arguments or {}},
        "data": {"class_path": f"{PROGRAMS}.Tokens", "init_args": data or {}},
    }


def fsdp(**arguments):
    return {"class_path": "FSDPStrategy", "init_args": arguments}


def model_parallel(size, **arguments):
    return {"class_path": "ModelParallelStrategy", "init_args": {"tensor_parallel_size": size, **arguments}}


def estimate(tree, *words):
    """The command's status, stdout and stderr, from this process."""
    Path("run.yaml").write_text(json.dumps(tree))
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main(["estimate", "run.yaml", *words])
    return status, out.getvalue(), err.getvalue()


def report(tree, *words):
    status, out, err = estimate(tree, *words, "--json")
    assert status in (0, 1), err
    found = json.loads(out)
    assert found["fits"] is (status == 0)
    return found


def repaired(tree, count, memory):
    """The report, and the one that its overrides give."""
    before = report(tree, "--simulate", f"cuda:{count}", "--memory", memory)
    found = before["suggestion"] or {"devices": count, "overrides": []}
    return before, report(tree, "--simulate", f"cuda:{found['devices']}", "--memory", memory, *found["overrides"])


def real_peak(tree, *overrides):
    """Of a real `fit` on the simulated CUDA device."""
    path = Path(f"run{os.getpid()}.yaml")
    path.write_text(json.dumps(tree))
    loaded = load_config([path], overrides)
    loaded.seed()
    trainer = loaded.build_trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    gc.collect()
    torch.simcuda.reset_peak_memory_stats()
    left_over = torch.simcuda.memory_allocated()
    trainer.fit(loaded.build_model(), datamodule=loaded.build_data())
    return torch.simcuda.max_memory_allocated() - left_over


def in_new_process(function, jobs, **variables):
    """`function(*job)` for each job, by its name."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "jobs.json").write_text(json.dumps(jobs))
        run = python("-m", __name__, function.__name__, cwd=folder, USE_HUB_KERNELS="0", **variables)
        assert run.returncode == 0, run.stderr[-4000:]
        return json.loads(Path(folder, "results.json").read_text())


if __name__ == "__main__":
    jobs = json.loads(Path("jobs.json").read_text())
    results = {name: globals()[sys.argv[1]](*job) for name, job in jobs.items()}
    if os.environ.get("RANK", "0") == "0":
        Path("results.json").write_text(json.dumps(results))
