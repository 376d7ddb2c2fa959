import os

import pytest
import torch


def pytest_configure():
    # The models are tiny, and tests run side by side: more threads only fight over the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    # Some libraries report home, or look for a cloud's credentials, as soon as they are used.
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false", AWS_EC2_METADATA_DISABLED="true")


def pytest_runtest_setup(item):
    for name in ("cuda", "xpu", "hpu", "mps"):
        if item.get_closest_marker(name):
            from accel import accelerators

            if not getattr(accelerators, f"{name.upper()}Accelerator").is_available():
                pytest.skip(f"no {name} device")


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
