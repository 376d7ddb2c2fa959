"""A policy and a value network learn a contextual bandit, in a loop of their own.

    python examples/actor_critic.py [DEVICES]

SIGTERM or Ctrl-C saves actor_critic.ckpt, and the same command goes on from it.
"""

import os
import sys

import torch
from torch import nn
from torch.distributions import Categorical
from torch.utils.data import DataLoader

import accel

ARMS, EPOCHS, CHECKPOINT = 4, 5, "actor_critic.ckpt"


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(ARMS, 32), nn.Tanh(), nn.Linear(32, outputs))


def train(engine: accel.Engine) -> None:
    engine.seed_everything(0)
    contexts = torch.randn(3000, ARMS)  # The arm with the largest feature pays.
    policy, value = engine.setup(network(ARMS)), engine.setup(network(1))
    optimizers = engine.setup_optimizers(*(torch.optim.Adam(each.parameters(), 0.01) for each in (policy, value)))
    loader = engine.setup_dataloaders(DataLoader(contexts, batch_size=64, shuffle=True))
    state = {"policy": policy, "value": value, "actor": optimizers[0], "critic": optimizers[1], "loader": loader}
    engine.seed_everything(engine.global_rank, verbose=False)  # Each rank tries other arms.
    if os.path.exists(CHECKPOINT):
        engine.load(CHECKPOINT, state)

    while loader.epoch < EPOCHS:
        for batch in loader:
            choices = Categorical(logits=policy(batch))
            arms = choices.sample()
            advantage = (arms == batch.argmax(1)).float() - value(batch)[:, 0]
            losses = -(choices.log_prob(arms) * advantage.detach()).mean(), advantage.square().mean()
            for optimizer, loss in zip(optimizers, losses, strict=True):
                optimizer.zero_grad()
                engine.backward(loss)
                optimizer.step()
            if signal := engine.stop_requested():
                engine.save(CHECKPOINT, state)
                sys.exit(128 + signal)
        with torch.no_grad():
            chosen = policy(engine.to_device(contexts)).argmax(1).cpu()
        engine.print(f"epoch {loader.epoch}: best arm in {(chosen == contexts.argmax(1)).float().mean():.1%}")


if __name__ == "__main__":
    accel.Engine(devices=int(sys.argv[1]) if sys.argv[1:] else 1).launch(train)
