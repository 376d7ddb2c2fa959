"""Training on the real torch_xla. SPMD is permanent, so each number of devices gets a process that runs them all."""

import json
import math
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import accel
from accel.callbacks import DeviceStatsMonitor, ModelCheckpoint
from accel.errors import MisconfigurationException

BATCH = 4
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


class Net(accel.Module):
    def __init__(self, dropout=0.0, tied=False):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 6))
        if tied:
            self.layers[3].weight = self.layers[0].weight
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5, generator=generator)
        self.trained = list(self.parameters())  # References from before the move must stay good.
        self.seen = set()

    def forward(self, inputs):
        logits = self.layers(inputs)
        self.seen.add((logits.device.type, logits.dtype, len(logits)))
        return logits

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.trained, lr=0.013)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def loader(samples=24, batch_size=BATCH, shuffle=False):
    inputs = torch.randn(samples, 6, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(inputs, inputs.argmax(1)), batch_size=batch_size, shuffle=shuffle)


def trainer(devices, **arguments):
    defaults = {"max_epochs": 2, "enable_checkpointing": False, "logger": False, "enable_model_summary": False}
    return accel.Trainer(accelerator="xla", devices=devices, **{**defaults, **arguments})


def train_plainly(model, data, epochs=2, clip=None):
    setup = model.configure_optimizers()
    for _ in range(epochs):
        for inputs, labels in data:
            setup["optimizer"].zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            setup["optimizer"].step()
            setup["lr_scheduler"]["scheduler"].step()
    return model


def assert_same(model, expected, tolerance=1e-5):
    assert not torch.allclose(expected.layers[0].weight, Net().layers[0].weight, atol=0.01)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)


@scenario
def weights_match_the_cpu(devices):
    assert "torch_xla" not in sys.modules  # This goes first, so that autograd starts before torch_xla is there.
    model, expected = Net(), train_plainly(Net(), loader(batch_size=BATCH * devices))
    trainer(devices).fit(model, loader())
    assert model.seen == {("xla", torch.float32, BATCH * devices)}
    assert_same(model, expected)


@scenario
def a_ragged_last_batch_matches_the_cpu(devices):
    for samples in (19, 22, 23):  # On two devices: a batch alone, a round that divides, a round that does not.
        model = Net()
        trainer(devices).fit(model, loader(samples))
        assert_same(model, train_plainly(Net(), loader(samples, BATCH * devices)))


@scenario
def accumulation_and_clipping_match_the_cpu(devices):
    model = Net()
    trainer(devices, accumulate_grad_batches=2, gradient_clip_val=0.3).fit(model, loader(23))
    assert_same(model, train_plainly(Net(), loader(23, 2 * BATCH * devices), clip=0.3))


@scenario
def evaluation_counts_each_sample_once_and_in_order(devices):
    inputs, labels = loader(23).dataset.tensors
    expected = Net()(inputs).detach()
    (metrics,) = trainer(devices).validate(Net(), loader(23), verbose=False)
    assert metrics["val_loss"] == pytest.approx(nn.functional.cross_entropy(expected, labels).item(), abs=1e-5)
    torch.testing.assert_close(torch.cat(trainer(devices).predict(Net(), loader(23))), expected)


@scenario
def inputs_and_labels_are_split_between_the_devices(devices):
    import torch_xla

    shards = []

    class Watching(Net):
        def training_step(self, batch):
            if devices > 1:
                shards.append([[len(part) for part, _ in own] for own in torch_xla._XLAC._get_local_shards(batch)])
            else:
                shards.append([[len(tensor)] for tensor in batch])
                assert not torch_xla.runtime.is_spmd()
            return super().training_step(batch)

    trainer(devices, max_steps=1).fit(Watching(), loader())
    assert shards == [[[BATCH] * devices] * 2]


@scenario
def a_ragged_batch_and_one_that_moves_itself_are_split_too(devices):
    import torch_xla

    class Moving(list):
        def to(self, device):
            return [tensor.to(device) for tensor in self]

    class Watching(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if devices > 1:
                shards = torch_xla._XLAC._get_local_shards(batch)
                assert {len(part) for own in shards for part, _ in own} == {math.ceil(len(batch[0]) / devices)}

    for samples in (9, 11, 15):  # On two devices the last round has 1, 3 and 7 samples.
        model, data = Watching(), loader(samples)
        data = DataLoader(data.dataset, BATCH, collate_fn=lambda items: Moving(default_collate(items)))
        trainer(devices).fit(model, data)
        assert_same(model, train_plainly(Net(), loader(samples, BATCH * devices)))


@scenario
def lookups_in_a_ragged_batch_match_the_cpu(devices):
    def results_and_gradient(inputs, labels):
        table = torch.linspace(-1, 1, 36).view(6, 6).to(inputs.device).requires_grad_()
        logits, column, positive = inputs @ table, labels[:, None], inputs > 0
        rows, zeros = torch.arange(len(labels), device=inputs.device), torch.zeros_like(table)
        distinct = rows + labels.clamp(max=0)  # Sharded like the labels.
        pooled = nn.functional.max_pool2d((inputs[:, :, None] * table)[:, None], 2, return_indices=True)
        results = [
            *(nn.functional.embedding(labels, table), table[labels], table.index_select(0, labels)),
            *(logits[rows, labels], logits.gather(1, column), logits.max(1).values, logits.topk(2).values),
            *(logits.scatter(1, column, 2.0), logits.clone().scatter_add_(1, column, logits[:, :1])),
            *(zeros.index_add(0, labels, logits), zeros.index_put((labels,), logits, accumulate=True)),
            *(table.take(-labels), table.put(distinct, logits[:, 0]), table.put(labels, logits[:, 0], True)),
            *(table.index_copy(0, distinct, logits), table.clone().index_copy_(-1, distinct, logits.T)),
            *(table.index_fill(0, labels, 2), table.clone().index_fill_(1, labels, table[0, 0])),
            *(logits[positive], logits.masked_select(positive), logits.masked_scatter(positive, logits * 2)),
            *(logits.cummax(1).values, nn.functional.max_unpool2d(*pooled, 2)),
            *(table.scatter_reduce(0, column, logits, "amax"), torch.ops.aten._unsafe_index_put(table, [rows], logits)),
            logits.detach().scatter(1, column, 1.5, reduce="add"),
            *(each.float() for each in (logits.all(), logits.relu().all(0), labels.all(), logits.relu().any(0))),
        ]
        joined = torch.cat([result.flatten() for result in results])
        return joined.cpu(), torch.autograd.grad(joined.sin().sum(), table)[0].cpu()

    strategy, batch = trainer(devices).strategy, list(loader(5).dataset.tensors)
    strategy.setup_environment()
    on_xla = results_and_gradient(*strategy.batch_to_device(batch))
    torch.testing.assert_close(on_xla, results_and_gradient(*batch), rtol=1e-5, atol=1e-4)


@scenario
def parameters_keep_their_class_and_hooks(devices):
    class Masked(nn.Parameter):
        pass

    for is_held_by_a_graph in (False, True):
        layer, run, calls = nn.Linear(2, 1), trainer(devices), []
        layer.weight = Masked(layer.weight.detach())
        layer.weight.register_hook(lambda gradient: gradient * 0)
        layer.bias.register_post_accumulate_grad_hook(calls.append)
        held = layer(torch.ones(1, 2)) if is_held_by_a_graph else None
        run.accelerator.move_module(layer, run.strategy.root_device)
        layer(torch.ones(1, 2).to(run.strategy.root_device)).sum().backward()
        assert not layer.weight.grad.any() and len(calls) == 1 and calls[0] is layer.bias
        assert held is not None or type(layer.weight) is Masked


@scenario
def device_weights_with_accumulation_match_the_cpu(devices):
    class Weighing(Net):
        def training_step(self, batch):
            return {"loss": super().training_step(batch), "weight": (batch[1] >= 0).sum()}

    model = Weighing()
    trainer(devices, accumulate_grad_batches=3).fit(model, loader(23))
    assert_same(model, train_plainly(Net(), loader(23, 3 * BATCH * devices)))


@scenario
def compiling_stops_after_the_first_epoch(devices):
    counts = []

    class Counting(accel.Callback):
        def on_train_epoch_start(self, trainer, module):
            counts.append(trainer.accelerator.get_device_stats(module.device)["compilations"])

        on_train_end = on_train_epoch_start

    for options in ({}, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.3, "precision": "bf16-mixed"}):
        counts.clear()
        callbacks = [Counting(), DeviceStatsMonitor()]
        options |= {"logger": True, "enable_checkpointing": True, "log_every_n_steps": 4, "callbacks": callbacks}
        trainer(devices, max_epochs=5, **options).fit(Net(dropout=0.1), loader(75, shuffle=True), loader(11))
        assert counts[0] < counts[1] == counts[-1], counts


@scenario
def tied_weights_stay_tied(devices):
    model = Net(tied=True)
    trainer(devices).fit(model, loader())
    assert model.layers[0].weight is model.layers[3].weight
    assert_same(model, train_plainly(Net(tied=True), loader(batch_size=BATCH * devices)))


@scenario
def weights_stay_tied_when_a_graph_holds_them(devices):
    model, run = Net(tied=True), trainer(devices)
    output = model(torch.ones(1, 6))
    run.accelerator.move_module(model, run.strategy.root_device)
    assert output.grad_fn is not None
    assert model.layers[0].weight is model.layers[3].weight
    assert model.layers[0].weight.device.type == "xla"


@scenario
def half_precision_runs_in_bfloat16(devices):
    expected = train_plainly(Net(), loader(batch_size=BATCH * devices))
    for precision in ("bf16-mixed", "16-mixed", "bf16-true"):
        model, run = Net(), trainer(devices, precision=precision)
        run.fit(model, loader())
        assert model.seen == {("xla", torch.bfloat16, BATCH * devices)}
        assert bool(run.plan.changes) == (precision == "16-mixed")
        assert_same(model.float(), expected, 0.03)


@scenario
def a_seed_repeats_dropout(devices):
    models = []
    for seed in (1, 1, 2):
        accel.seed_everything(seed)
        models.append(Net(dropout=0.5))
        trainer(devices).fit(models[-1], loader())
    assert_same(models[0], models[1], 0)
    assert not torch.allclose(models[0].layers[0].weight, models[2].layers[0].weight, atol=1e-3)


@scenario
def a_run_resumes_exactly(devices):
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    accel.seed_everything(1)
    expected = Net(dropout=0.5)
    trainer(devices, callbacks=[saver], enable_checkpointing=True).fit(expected, loader(23, shuffle=True), loader(8))
    for step in (2, 6 // devices):  # Inside an epoch, and at its end.
        accel.seed_everything(2)
        model = Net(dropout=0.5)
        trainer(devices).fit(model, loader(23, shuffle=True), loader(8), ckpt_path=f"saved/step={step}.ckpt")
        assert_same(model, expected, 1e-6)


@scenario
def checkpoints_move_between_xla_and_the_cpu(devices):
    def on_cpu(epochs):
        return accel.Trainer(accelerator="cpu", max_epochs=epochs, logger=False, enable_checkpointing=False)

    for index, run in enumerate([on_cpu(1), trainer(devices, max_epochs=2), on_cpu(3)]):
        size = BATCH if run.plan.accelerator == "xla" else BATCH * devices
        run.fit(model := Net(), loader(batch_size=size), ckpt_path="moved.ckpt" if index else None)
        run.save_checkpoint("moved.ckpt")
    assert_same(model, train_plainly(Net(), loader(batch_size=BATCH * devices), epochs=3))


@scenario
def a_compiled_model_matches_the_cpu(devices):
    model = Net()
    trainer(devices, compile=True).fit(model, loader())
    assert_same(model, train_plainly(Net(), loader(batch_size=BATCH * devices)))


@scenario
def float32_is_not_multiplied_in_bfloat16(devices):
    import torch_xla.backends

    trainer(devices, max_steps=1).fit(Net(), loader())
    assert torch_xla.backends.get_mat_mul_precision() == "highest"


@scenario
def a_switch_of_mode_that_would_crash_is_refused(devices):
    trainer(devices, max_steps=1).fit(Net(), loader())
    other, message = (2, "Start a new process") if devices == 1 else ([1], "xla:1 is gone")
    with pytest.raises(MisconfigurationException, match=message):
        trainer(other).fit(Net(), loader())


@scenario
def another_single_device_run_may_follow(devices):
    model = Net()
    trainer([1] if devices == 1 else 1).fit(model, loader())
    assert_same(model, train_plainly(Net(), loader()))


if __name__ == "__main__":
    failures = {}
    for name in sys.argv[2:] or SCENARIOS:
        try:
            SCENARIOS[name](int(sys.argv[1]))
            failures[name] = None
        except BaseException:
            failures[name] = traceback.format_exc()
        Path("failures.json").write_text(json.dumps(failures))  # A crash in XLA must not lose the earlier results.
