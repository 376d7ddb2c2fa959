"""Two ranks: accel against torch's DistributedDataParallel with fused AdamW. Run as a program of its own."""

import logging
import sys
import tempfile

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import accel
from benchmarks.overhead import train
from benchmarks.timing import print_race, race
from benchmarks.workload import LARGE, final_loss, loader_of, module_for, optimizer_for


def main(accelerator: str, rounds: int) -> None:
    torch.set_num_threads(1)
    logging.getLogger("accel").setLevel(logging.WARNING)
    batches = LARGE.batches(ranks=2)
    trainers = []

    def with_accel() -> float:
        network = LARGE.network()
        with tempfile.TemporaryDirectory() as folder:
            options = {"max_epochs": 1, "enable_checkpointing": False, "default_root_dir": folder}
            trainers[:] = [accel.Trainer(accelerator=accelerator, devices=2, **options)]
            trainers[0].fit(module_for(accel, network), loader_of(batches))
        return final_loss(network, batches)

    def by_hand() -> float:
        device = trainers[0].strategy.root_device
        network = LARGE.network().to(device)
        own = ((inputs.to(device), labels.to(device)) for inputs, labels in batches[trainers[0].global_rank :: 2])
        train(DistributedDataParallel(network), optimizer_for(network, fused=True), own, Tensor.backward)
        return final_loss(network, batches)

    with_accel()  # Starts the other rank, and the process group that both contenders use.
    results = race({"hand-written DDP, fused AdamW": by_hand, "accel": with_accel}, rounds)
    if trainers[0].is_global_zero:
        print_race(f"{LARGE}, 2 ranks", results, LARGE.steps)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
