"""A user's training script, with a fault to order. Its one argument is a JSON object of options."""

import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

import accel
from accel.strategies import DDPStrategy

OPTIONS = json.loads(sys.argv[1]) if __name__ == "__main__" else {}
FOLDER = Path.cwd()


def note(name, text):
    with open(FOLDER / name, "a") as file:
        file.write(f"{text}\n")


def misbehave(moment, model=None):
    if moment != OPTIONS.get("at", "step") or int(os.environ.get("RANK", 0)) not in OPTIONS.get("ranks", []):
        return
    note("fault_time", time.time())
    match OPTIONS["fault"].split():
        case ["raise"]:
            raise ArithmeticError("the first " + "cause")
        case ["exit", status]:
            sys.exit(int(status))
        case ["destroy"]:
            dist.barrier()
            dist.destroy_process_group()
        case ["stall"]:
            time.sleep(1000)  # the stall
        case ["collective"]:
            dist.all_reduce(torch.ones(1))  # the lone collective
        case ["barrier"]:
            model.trainer.strategy.barrier()
        case ["backward"]:
            model.manual_backward(model.net(torch.ones(2, 4)).sum())
        case ["step"]:
            model.optimizers().step()
        case ["self", *names]:
            for name in names:
                os.kill(os.getpid(), getattr(signal, name))
                time.sleep(0.2)
        case ["group", name]:
            os.killpg(0, getattr(signal, name))
        case ["family", name]:  # As SLURM does it: each process, and not from its parent.
            for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                os.system(f"kill -{getattr(signal, name).value} {process.pid}")
        case ["interrupt", "parent"]:
            for _ in range(2):
                time.sleep(1)
                os.kill(os.getppid(), signal.SIGINT)
            time.sleep(1000)
        case ["kill", "parent"]:
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(1000)


class Noisy(Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return torch.arange(4.0).add(index).sin() + torch.randn(4) / 10, torch.tensor([index / 23])


class Model(accel.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
        self.automatic_optimization = not OPTIONS.get("manual")
        self.steps = 0

    def prepare_data(self):
        note("prepared", self.trainer.global_rank)

    def training_step(self, batch, batch_idx):
        self.steps += 1
        if self.steps == 3:
            misbehave("step", self)
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    def test_step(self, batch, batch_idx):
        self.log("target", batch[1].mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def listening_addresses():
    return [c.laddr.ip for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_LISTEN]


def main():
    if OPTIONS.get("chdir"):
        os.chdir(OPTIONS["chdir"])
    misbehave("start")
    accel.seed_everything(0)
    model = Model()
    trainer = accel.Trainer(
        accelerator="cpu",
        devices=OPTIONS.get("devices", 2),
        num_nodes=OPTIONS.get("nodes", 1),
        strategy=DDPStrategy(timeout=timedelta(seconds=OPTIONS["timeout"])) if "timeout" in OPTIONS else "auto",
        max_epochs=2,
        default_root_dir=FOLDER,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = DataLoader(Noisy(), batch_size=2, shuffle=True, num_workers=OPTIONS.get("workers", 0))
    try:
        trainer.fit(model, data, ckpt_path=OPTIONS.get("ckpt_path"))
    except ArithmeticError:
        if not OPTIONS.get("catch"):
            raise
    misbehave("between")
    (scores,) = trainer.test(model, DataLoader(Noisy(), batch_size=2), verbose=False)
    record = {
        "rank": trainer.global_rank,
        "world_size": trainer.world_size,
        "steps": model.steps,
        "weights": torch.nn.utils.parameters_to_vector(model.parameters()).tolist(),
        "target": scores["target"],
        "threads": torch.get_num_threads(),
        "children": len(psutil.Process().children()),
        "listens": listening_addresses(),
    }
    (FOLDER / f"rank{trainer.global_rank}.json").write_text(json.dumps(record))
    misbehave("end")


if __name__ == "__main__":
    main()
