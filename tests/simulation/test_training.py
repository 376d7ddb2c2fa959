"""The production Trainer, accelerators and strategies on the simulated devices."""

import json
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import accel
from accel.callbacks import ModelCheckpoint
from accel.cli import main
from accel.simulation.card import card
from tests.simulation.isolated import needs_simulation, python, simulated

pytestmark = pytest.mark.slow

ALL = ("cuda", "xpu", "mps", "hpu", "hpu+lazy")
SHORT = ("trainer.max_steps=4", "trainer.limit_val_batches=1", "trainer.num_sanity_val_steps=0")
SMALL_TEXT = ("model.width=16", "model.layers=1", "data.context=16")
CONFIGS = (("text", *SMALL_TEXT), ("digits", "model.channels=4"))


def weights_in(folder):
    [file] = Path(folder).rglob("*.ckpt")
    return torch.load(file, weights_only=True)["state_dict"]


def fit_config(folder, *arguments):
    assert main(["fit", *arguments, *SHORT, f"trainer.default_root_dir={folder}"]) == 0
    return weights_in(folder)


@cache
def on_the_cpu(config):
    return fit_config(f"cpu-{config[0]}", *config, "trainer.accelerator=cpu")


class Speller(accel.Module):
    """An LSTM whose output layer is tied to its embedding."""

    def __init__(self, dropout=0.0, weighted=False):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(7, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 7)
        self.head.weight = self.embed.weight
        self.dropout, self.weighted = nn.Dropout(dropout), weighted

    def training_step(self, batch, batch_idx):
        [codes] = batch
        logits = self.head(self.dropout(self.lstm(self.embed(codes[:, :-1]))[0]))
        loss = F.cross_entropy(logits.flatten(0, 1), codes[:, 1:].flatten())
        self.log("loss", loss, prog_bar=True, on_step=True, on_epoch=True)
        return {"loss": loss, "weight": (codes >= 0).sum()} if self.weighted else loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def fit_speller(*, ckpt_path=None, dropout=0.0, weighted=False, **options):
    accel.seed_everything(0)
    model = Speller(dropout, weighted)
    loader = DataLoader(TensorDataset(torch.randint(7, (48, 5))), batch_size=4, shuffle=True)
    trainer = accel.Trainer(**{"max_steps": 8, **options})
    trainer.fit(model, loader, ckpt_path=ckpt_path)
    assert model.head.weight is model.embed.weight
    return model.cpu().state_dict()


class SyncsPerBatch(accel.Callback):
    """From the start of one batch to the start of the next."""

    def __init__(self):
        self.totals = []

    def on_train_batch_start(self, trainer, *unused):
        self.totals.append(card.tally.syncs.total())

    def between_logging_steps(self):
        counts = [after - before for before, after in zip(self.totals, self.totals[1:], strict=False)]
        assert len(counts) == 7 and counts[3] > 0, counts
        return counts[:3] + counts[4:]


@simulated(*ALL)
def test_the_configs_match_the_cpu_in_float32(device):
    for config in CONFIGS:
        tolerance = 1e-4 if device == "hpu" else 1e-5  # FusedAdamW places eps differently.
        assert_close(fit_config(config[0], *config), on_the_cpu(config), rtol=0, atol=tolerance)
        if device == "hpu":
            unfused = fit_config(f"{config[0]}-unfused", *config, "trainer.fused_optimizers=false")
            assert_close(unfused, on_the_cpu(config), rtol=0, atol=1e-5)


@simulated(*ALL)
def test_the_configs_train_in_mixed_precision(device):
    for config in CONFIGS:
        expected = on_the_cpu(config)
        for precision in ("bf16-mixed", "16-mixed"):
            actual = fit_config(f"{config[0]}-{precision}", *config, f"trainer.precision={precision}")
            gap = torch.cat([(actual[name] - expected[name]).flatten() for name in expected]).abs().mean()
            assert 0 < gap < 2e-3, (config, precision, gap)  # Four steps move a weight by about 1e-2.


@simulated(*ALL)
def test_a_tied_lstm_matches_the_cpu(device):
    assert_close(fit_speller(), fit_speller(accelerator="cpu"), rtol=0, atol=1e-4)


@simulated(*ALL)
def test_resuming_with_dropout_is_exact(device):
    for precision in ("32-true", "16-mixed"):
        saver = ModelCheckpoint(precision, filename="{step}", every_n_train_steps=3, save_top_k=-1)
        whole = fit_speller(dropout=0.5, precision=precision, callbacks=[saver])
        resumed = fit_speller(dropout=0.5, precision=precision, ckpt_path=f"{precision}/step=3.ckpt")
        assert_close(resumed, whole, rtol=0, atol=0)


@simulated(*ALL)
def test_a_checkpoint_moves_to_the_cpu(device):
    saver = ModelCheckpoint("saved", filename="{step}", every_n_train_steps=3, save_top_k=-1)
    whole = fit_speller(callbacks=[saver])
    assert_close(fit_speller(accelerator="cpu", ckpt_path="saved/step=3.ckpt"), whole, rtol=0, atol=1e-4)


@simulated(*ALL)
def test_the_trainer_does_not_wait_between_logging_steps(device):
    def syncs(**options):
        counter = SyncsPerBatch()
        fit_speller(callbacks=[counter], log_every_n_steps=4, **options)
        return counter.between_logging_steps()

    assert syncs() == syncs(precision="bf16-mixed", gradient_clip_val=0.1) == [0] * 6
    assert max(syncs(weighted=True)) <= 1
    assert max(syncs(precision="16-mixed", gradient_clip_val=0.1)) <= (0 if device == "hpu" else 1)


@simulated("hpu+lazy")
def test_the_trainer_marks_every_step(device):
    class Cautions(accel.Callback):
        def on_train_end(self, trainer, module):
            self.seen = list(card.tally.cautions)

    fit_speller(callbacks=[cautions := Cautions()], fused_optimizers=False, accumulate_grad_batches=2)
    assert cautions.seen == []


@simulated("cuda", "hpu")
def test_a_compiled_model_matches_the_cpu(device):
    config = CONFIGS[1]
    assert_close(fit_config("compiled", *config, "trainer.compile=true"), on_the_cpu(config), rtol=0, atol=1e-4)


two_cards = pytest.mark.parametrize(("name", "strategy", "backend"), [("hpu", "hccl", "hccl"), ("xpu", "ccl", "xccl")])


@needs_simulation
@two_cards
def test_the_text_config_takes_every_card(name, strategy, backend):
    plan = json.loads(python("-m", "accel", "plan", "text", "--simulate", f"{name}:2", "--json").stdout)
    assert (plan["strategy"], plan["backend"], plan["simulated"]) == (strategy, backend, True)


@needs_simulation
@two_cards
def test_two_cards_equal_one_cpu_with_twice_the_batches(name, strategy, backend):
    arguments = "text", *SMALL_TEXT, *SHORT, "trainer.devices=2", "trainer.default_root_dir=cards"
    run = python("-m", "accel", "fit", *arguments, "--simulate", f"{name}:2")
    assert run.returncode == 0, run.stderr
    assert f"2 x {name} (simulated), strategy {strategy} over {backend}" in run.stderr
    assert run.stderr.count("host syncs per step: 0 ") == run.stderr.count(f"Simulating {name}:2") == 1, run.stderr
    assert "cautions" not in run.stderr, run.stderr
    expected = fit_config("cpu", "text", *SMALL_TEXT, "trainer.accelerator=cpu", "trainer.accumulate_grad_batches=2")
    assert_close(weights_in("cards"), expected, rtol=0, atol=1e-4)
