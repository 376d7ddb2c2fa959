"""The command on the CPU, which needs no simulated device."""

import shlex
from pathlib import Path

import pytest

from accel.cli import main
from tests.estimate import programs
from tests.estimate.helpers import config, estimate, report

WIDTH, LAYERS, TOKENS = 64, 4, 8 * 16
BLOCK_WEIGHTS = LAYERS * 8 * WIDTH**2


def on_cpu(model="Stack", arguments=None, data=None, **trainer):
    return config(model, arguments or {"width": WIDTH}, data, accelerator="cpu", **trainer)


def line_of(mark):
    lines = Path(programs.__file__).read_text().splitlines()
    return f"programs.py:{1 + next(at for at, line in enumerate(lines) if line.endswith(f'# {mark}'))}"


def test_the_figures_are_those_worked_out_by_hand():
    found = report(on_cpu(accumulate_grad_batches=5))
    assert found["parameters"] == BLOCK_WEIGHTS + 100 * WIDTH
    assert found["weights_bytes"] == 4 * found["parameters"]
    assert found["optimizer_bytes"] == pytest.approx(8 * found["parameters"], abs=100)
    parts = ("weights", "gradients", "optimizer", "activations")
    assert sum(found[f"{part}_bytes"] for part in parts) == found["peak_bytes"]
    assert found["flops_per_step"] == 5 * 6 * BLOCK_WEIGHTS * TOKENS
    assert (found["bytes_sent_per_step"], found["fits"], found["suggestion"]) == (0, True, None)


def test_a_model_far_larger_than_this_machine_is_sized_and_nothing_is_written():
    tree = on_cpu(arguments={"width": 2**17, "layers": 2}, callbacks=[{"class_path": "ModelCheckpoint"}])
    status, out, _ = estimate(tree, "--memory", "40GiB")
    assert status == 1
    assert "1.00 TiB" in next(line for line in out.splitlines() if "weights" in line)
    assert "It does not fit in 40.00 GiB" in out
    assert [path.name for path in Path().iterdir()] == ["run.yaml"]


def test_a_sample_of_the_data_gives_the_same_peak():
    sample = report(on_cpu(data={"count": 8}, max_steps=-1, max_epochs=1))
    assert sample["peak_bytes"] == pytest.approx(report(on_cpu())["peak_bytes"], rel=0.001)


def test_weights_are_not_read():
    assert report(on_cpu("Loads"))["weights_bytes"] == 4 * (BLOCK_WEIGHTS + 100 * WIDTH)


@pytest.mark.slow
def test_a_trial_in_a_spawned_process_gives_the_same(monkeypatch):
    forked = report(on_cpu())
    monkeypatch.setattr("accel.estimate.process._forks", lambda: False)
    assert report(on_cpu()) == forked


def test_the_printed_overrides_can_be_pasted():
    tree = on_cpu("Convolves", data={"length": 64}, limit_val_batches=0) | {"model": f"{programs.__name__}.Convolves"}
    status, out, _ = estimate(tree, "--memory", "2.5MiB")
    pasted = shlex.split(out.split("Add:\n")[1].splitlines()[0])
    assert (status, pasted) == (1, ["data.batch_size=2", "trainer.accumulate_grad_batches=4"])
    assert report(tree, "--memory", "2.5MiB", *pasted)["fits"]
    with pytest.warns(UserWarning, match="nothing is validated"):
        assert main(["fit", "run.yaml", *pasted]) == 0


@pytest.mark.parametrize("how", ["branch", "item", "mask", "size", "crash"])
def test_a_step_that_cannot_run_without_values_is_refused_with_its_line(how):
    status, out, err = estimate(on_cpu("Reads", {"how": how}))
    assert (status, out) == (2, "")
    assert line_of(how) in err.replace('", line ', ":")
    assert ("depends on values" in err) is (how != "crash")


@pytest.mark.parametrize("how", ["batch", "log", "validate"])
def test_harmless_reads_of_values_are_noted_with_their_line(how):
    assert line_of(how) in report(on_cpu("Reads", {"how": how}))["notes"][0]


@pytest.mark.parametrize("size", ["0", "-1GiB", "much", "40 GiBs", "1e400", ""])
def test_a_bad_size_is_refused(size):
    status, _, err = estimate(on_cpu(), f"--memory={size}")
    assert status == 2
    assert "such as 40GiB" in err


def test_sparse_gradients_are_refused():
    status, _, err = estimate(on_cpu("Reads", {"how": "sparse"}))
    assert status == 2
    assert "sparse=False" in err


def test_a_bad_config_is_refused():
    reasons = {"model.widht=3": "widht", "trainer.limit_train_batches=0": "no optimizer step"}
    for override, reason in (reasons | {"trainer.num_nodes=5000": "at most 4096"}).items():
        status, _, err = estimate(on_cpu(), override)
        assert status == 2
        assert reason in err
