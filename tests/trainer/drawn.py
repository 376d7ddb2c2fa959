"""Programs drawn at random, and the plain PyTorch loop that gives their right result. Nothing here uses accel."""

import random
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset

EPOCHS, SAMPLES = 3, 23


class Net(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.body = nn.Linear(3, 5)
        self.norm = nn.BatchNorm1d(5) if draw.batch_norm else nn.Identity()
        self.dropout = nn.Dropout(0.3 * draw.dropout)
        self.head = nn.Linear(5, 1)
        self.late = nn.Parameter(torch.ones(5), requires_grad=False)
        self.register_buffer("scale", torch.ones(()))
        self.to(draw.dtype)

    def forward(self, batch):
        rows = _rows(batch).to(self.scale.dtype).repeat(2, 1)  # Twice, so that batch norm takes a last batch of one.
        hidden = self.dropout(self.norm(self.body(rows[:, :3])).tanh()) * self.late
        # The head's mode shows in the loss, so that modes matter without dropout or batch norm too.
        return F.mse_loss(self.head(hidden) * self.scale + 0.1 * self.head.training, rows[:, 3:])


# Hooks. Each gets the name of its point, and `run`: the net, the optimizer, the settings, the epoch and the step.


def freeze_then_thaw(start, point, run):
    if point == start:
        run.net.body.requires_grad_(False)
    if point == "on_train_epoch_start" and run.epoch == 1:
        run.net.body.requires_grad_(True)


def freeze_after_a_step(point, run):
    if point == "after_step" and run.step == 2:
        run.net.body.bias.requires_grad_(False)


def eval_then_train(start, point, run):
    if point == start or (point == "on_train_epoch_start" and run.epoch == 1):
        for layer in (run.net.norm, run.net.head):
            layer.train(point != start)


def eval_at_an_epochs_end(point, run):
    if point == "on_train_epoch_end" and run.epoch == 1:
        run.net.head.eval()
        run.net.dropout.eval()


def add_group(point, run):
    if point == "on_train_epoch_start" and run.epoch == 1:
        run.optimizer.add_param_group({"params": [run.net.late.requires_grad_()], "lr": 0.03})


def change_options(point, run):
    if point == "on_train_epoch_end":
        run.optimizer.param_groups[0]["weight_decay"] += 0.05
        run.optimizer.param_groups[0]["lr"] *= 0.8


def decay_buffer(point, run):
    if point == "on_train_epoch_end":
        run.net.scale.mul_(0.9)


def swap_for_validation(point, run):
    weight = run.net.head.weight.detach()
    if point == "after_step":
        run.kept["average"] = run.kept.get("average", weight).lerp(weight, 0.3)
    if point in ("on_validation_start", "on_validation_end") and run.kept:
        average, run.kept["average"] = run.kept["average"], weight.clone()
        weight.copy_(average)


def change_accumulation(point, run):
    if point == "on_train_epoch_start" and run.epoch == 1:
        run.settings.accumulate_grad_batches += 1


def change_clipping(point, run):
    if point == "after_step" and run.step == 2:
        run.settings.gradient_clip_val = 0.2


HOOKS = {
    **{
        f"{hook.__name__} from {start}": partial(hook, start)
        for hook in (freeze_then_thaw, eval_then_train)
        for start in ("on_fit_start", "on_train_start")
    },
    **{
        hook.__name__: hook
        for hook in (
            *(freeze_after_a_step, eval_at_an_epochs_end, add_group, change_options, decay_buffer),
            *(swap_for_validation, change_accumulation, change_clipping),
        )
    },
}
OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.05, momentum=0.9),
    "Adam": partial(optim.Adam, lr=0.02),
    "AdamW": partial(optim.AdamW, lr=0.02, amsgrad=True),
    "fused AdamW": partial(optim.AdamW, lr=0.02, fused=True),
    "RMSprop": partial(optim.RMSprop, lr=0.01),
    "NAdam": partial(optim.NAdam, lr=0.02),
    "Adadelta": optim.Adadelta,
}
SCHEDULERS = {
    None: (None, None),
    "exponential": ("step", partial(lr_scheduler.ExponentialLR, gamma=0.95)),
    "linear": ("step", partial(lr_scheduler.LinearLR, total_iters=7)),
    "steps": ("epoch", partial(lr_scheduler.StepLR, step_size=1, gamma=0.5)),
    "plateau": ("plateau", partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.2, factor=0.5)),
}


class OwnList(Sampler):
    """Each epoch shuffles what the last one left."""

    def __init__(self):
        self.order, self.random = list(range(SAMPLES)), random.Random(3)

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        self.random.shuffle(self.order)
        return iter(self.order)


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ((row,) for row in self.rows)


class StatefulRows(Rows):
    place = 0

    def __iter__(self):
        while self.place < len(self.rows):
            self.place += 1
            yield (self.rows[self.place - 1],)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


LOADERS = ("in order", "shuffled", "own generator", "shared generator", "own list", "iterable", "stateful iterable")
STREAMS = ("datasets", "datasets, shuffled", "datasets, shuffled, set_epoch", "torchdata")
"""Each needs the library that its name starts with."""


def loaders(draw, rank=0, ranks=1):
    rows = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(draw.seed))
    generator = torch.Generator().manual_seed(1) if "generator" in draw.loader else None
    validation = DataLoader(TensorDataset(rows[:7]), 3, generator=generator if "shared" in draw.loader else None)
    if "iterable" in draw.loader:
        own = torch.cat(rows.split(draw.batch_size)[rank::ranks])
        return DataLoader((StatefulRows if "stateful" in draw.loader else Rows)(own), draw.batch_size), validation
    if draw.loader.startswith("datasets"):
        import datasets

        stream = datasets.Dataset.from_dict({"row": rows.tolist()}).to_iterable_dataset(num_shards=3)
        stream = stream.shuffle(seed=1, buffer_size=5) if "shuffled" in draw.loader else stream
        return DataLoader(stream.with_format("torch"), draw.batch_size), validation
    if draw.loader == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(Rows(rows), draw.batch_size), validation
    order = {"sampler": OwnList()} if draw.loader == "own list" else {"shuffle": draw.loader != "in order"}
    return DataLoader(TensorDataset(rows), draw.batch_size, generator=generator, **order), validation


@dataclass(frozen=True)
class Draw:
    """Its repr, pasted into a test, is the whole program."""

    seed: int
    ranks: int = 1
    hooks: tuple = ()
    hooks_in: str = "module"
    optimizer: str = "SGD"
    fused_optimizers: bool = False
    scheduler: str | None = None
    loader: str = "in order"
    batch_size: int = 4
    accumulation: int = 1
    clipping: float | None = None
    dropout: bool = False
    batch_norm: bool = False
    stops: tuple = ()
    """Pairs of a way to stop, and the share of the run's steps after which to do so."""

    @classmethod
    def from_seed(cls, seed, ranks=1):
        chance = random.Random(seed)
        ways = ("max_steps", "SIGTERM", "periodic", "epoch")
        return cls(
            seed,
            ranks,
            hooks=tuple(chance.sample(list(HOOKS), chance.randint(0, 4))),
            hooks_in=chance.choice(["module", "callback"]),
            optimizer=chance.choice(list(OPTIMIZERS)),
            fused_optimizers=chance.random() < 0.4,
            scheduler=chance.choice(list(SCHEDULERS)),
            loader=chance.choice(LOADERS + STREAMS if ranks == 1 else LOADERS),
            batch_size=chance.randint(2, 6),
            accumulation=chance.choice([1, 1, 2, 3]),
            clipping=chance.choice([None, None, 0.5]),
            # No one process has the result of ranks that each draw their own masks and statistics.
            dropout=chance.random() < 0.4 and ranks == 1,
            batch_norm=chance.random() < 0.3 and ranks == 1,
            stops=tuple((chance.choice(ways), round(chance.random(), 2)) for _ in range(chance.randint(1, 3))),
        )

    @property
    def is_exact(self):
        """Whether accel promises the plain loop's bits."""
        is_split = self.ranks > 1 or self.accumulation > 1 or "change_accumulation" in self.hooks
        return not (is_split or self.fused_optimizers)

    @property
    def dtype(self):
        """Where rounding may differ, float64 keeps it far below any real fault, even after Adam has amplified it."""
        return torch.float32 if self.is_exact else torch.float64

    def call(self, point, run):
        if point == "on_train_epoch_start" and "set_epoch" in self.loader:
            run.loader.dataset.set_epoch(run.epoch)
        for name in self.hooks:
            HOOKS[name](point, run)

    def optimize(self, net):
        optimizer = OPTIMIZERS[self.optimizer]([*net.body.parameters(), *net.norm.parameters(), *net.head.parameters()])
        interval, make = SCHEDULERS[self.scheduler]
        return optimizer, make and make(optimizer), interval


def _rows(batch):
    return batch["row"] if isinstance(batch, dict) else batch[0]


def plain_loop(draw):
    """The final state with the last validation loss, and the number of steps at each epoch's end."""
    torch.manual_seed(draw.seed)
    net = Net(draw)
    loader, validation = loaders(draw)
    optimizer, scheduler, interval = draw.optimize(net)
    settings = SimpleNamespace(accumulate_grad_batches=draw.accumulation, gradient_clip_val=draw.clipping)
    run = SimpleNamespace(net=net, optimizer=optimizer, settings=settings, loader=loader, kept={}, epoch=0, step=0)
    draw.call("on_fit_start", run)
    draw.call("on_train_start", run)
    ends = []
    for run.epoch in range(EPOCHS):
        draw.call("on_train_epoch_start", run)
        batches, size = [_rows(batch) for batch in loader], settings.accumulate_grad_batches * draw.ranks
        for start in range(0, len(batches), size):
            window = batches[start : start + size]
            optimizer.zero_grad()
            for rows in window if draw.dropout or draw.batch_norm else [torch.cat(window)]:
                (net([rows]) * (len(rows) / sum(map(len, window)))).backward()
            if settings.gradient_clip_val:
                parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
                nn.utils.clip_grad_norm_(parameters, settings.gradient_clip_val)
            optimizer.step()
            run.step += 1
            if interval == "step" or (interval == "epoch" and start + size >= len(batches)):
                scheduler.step()
            draw.call("after_step", run)
        loss = _validate(draw, run, validation)
        draw.call("on_train_epoch_end", run)
        if interval == "plateau":
            scheduler.step(loss)
        ends.append(run.step)
    return {**net.state_dict(), "val_loss": loss}, ends


def _validate(draw, run, loader):
    modes = {layer: layer.training for layer in run.net.modules()}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        run.net.eval()
        draw.call("on_validation_start", run)
        loss = run.net([torch.cat([_rows(batch) for batch in loader])])
        draw.call("on_validation_end", run)
    for layer, mode in modes.items():
        layer.training = mode
    return loss
