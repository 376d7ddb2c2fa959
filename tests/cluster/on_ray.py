"""Runs the manual's example, then a job whose worker fails once, and then compares the Engine with plain PyTorch."""

import runpy
import tempfile
from pathlib import Path
from unittest.mock import patch

import ray
import torch
from ray.train.torch import TorchTrainer

import accel
from tests.cluster import job


class FailOnce(accel.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_rank == 1 and trainer.global_step == 5 and module.first_step == 0:
            raise ArithmeticError("a passing fault")


def compare_engine():
    engine = accel.Engine(accelerator="cpu", num_nodes="auto")
    engine.launch()
    assert engine.world_size == 2
    samples = torch.arange(8.0).view(4, 2)
    plain, model = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    model = engine.setup(model)
    plain.load_state_dict(model.state_dict())
    plain(samples).square().mean().backward()
    optimizer = engine.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.01))
    for batch in engine.setup_dataloaders(torch.utils.data.DataLoader(samples, batch_size=2)):
        engine.backward(model(batch).square().mean())
        optimizer.step()
    torch.testing.assert_close(model.weight, plain.weight - 0.01 * plain.weight.grad)


def with_more_work(example, **options):
    """One group of workers does it all, since each start of Ray Train takes long."""
    folder = str(Path.cwd())

    def work():
        example()
        job.fit(folder=folder, default_root_dir=f"{folder}/job", callbacks=[FailOnce()])
        compare_engine()

    return TorchTrainer(work, **options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:  # Short, for the sake of Ray's sockets.
        ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8, _temp_dir=scratch)
        with patch("ray.train.torch.TorchTrainer", with_more_work):
            runpy.run_path("example.py", run_name="__main__")
        ray.shutdown()
