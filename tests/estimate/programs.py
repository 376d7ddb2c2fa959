"""Ordinary modules that know nothing of being estimated."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

import accel


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Stack(accel.Module):
    def __init__(self, width: int = 256, layers: int = 4):
        super().__init__()
        self.width, self.layers = width, layers
        self.build()

    def build(self):
        self.table = nn.Embedding(100, self.width)
        self.blocks = nn.Sequential(*(Block(self.width) for _ in range(self.layers)))

    def training_step(self, batch):
        loss = self.blocks(self.table(batch[0])).float().square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


class Empty(Stack):
    def build(self):
        self.blocks = None

    def configure_model(self):
        with self.trainer.init_module(empty_init=True):
            super().build()


class Loads(Empty):
    def configure_model(self):
        super().configure_model()
        accel.weights.load(self, "not/downloaded/yet.safetensors")


class Split(Stack):
    def configure_model(self):
        for block in self.blocks:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, self.device_mesh["tensor_parallel"], plan)


class Validates(Stack):
    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))


class Manual(Stack):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


class Convolves(accel.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(100, 32)
        layers = [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(), nn.Conv2d(16, 8, 3)]
        self.net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(8))

    def training_step(self, batch):
        return F.cross_entropy(self.net(self.table(batch[0]).unsqueeze(1)), batch[0][:, 0] % 8)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


class Reads(Stack):
    def __init__(self, how: str):
        super().__init__(width=8, layers=1)
        self.how = how

    def training_step(self, batch):
        loss, hidden = super().training_step(batch), self.table(batch[0])
        if self.how == "branch" and loss > 1:  # branch
            return 2 * loss
        if self.how == "item" and loss.item() > 1:  # item
            return 2 * loss
        if self.how == "mask":
            return hidden[hidden > 0].mean()  # mask
        if self.how == "size":
            return hidden[: int(hidden.argmax())].sum()  # size
        if self.how == "batch":
            return hidden[batch[0] > 50].mean()  # batch
        if self.how == "log":
            self.log("twice", 2 * loss.item())  # log
        if self.how == "sparse":
            return F.embedding(batch[0], self.table.weight, sparse=True).sum()
        if self.how == "crash":
            return hidden @ hidden  # crash
        return loss

    def validation_step(self, batch):
        if self.how == "validate" and self.table(batch[0]).sum() > 0:  # validate
            self.log("positive", 1.0)


class Llama(accel.Module):
    def __init__(self, settings: dict | None = None, name: str | None = None):
        super().__init__()
        from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

        if name:
            self.net = AutoModelForCausalLM.from_pretrained(name).train()
        else:
            self.net = LlamaForCausalLM(LlamaConfig(**settings))

    def training_step(self, batch):
        return self.net(input_ids=batch[0], labels=batch[0], use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


class Tokens(accel.DataModule):
    def __init__(self, batch_size: int = 8, length: int = 16, count: int = 1024, held_out: int = 8, workers: int = 0):
        super().__init__()
        self.batch_size, self.held_out, self.workers = batch_size, held_out, workers
        self.tokens = TensorDataset(torch.randint(100, (count, length)))

    def train_dataloader(self):
        return DataLoader(self.tokens, self.batch_size, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(self.tokens, self.held_out)
