"""Each accelerator's way to replay a compiled step, on the simulated devices."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import accel
from accel.simulation import streams
from tests.simulation.isolated import simulated
from tests.toys import Regression
from tests.trainer.compiling import At, fallbacks, fit, needs_whole_steps, results

pytestmark = [pytest.mark.slow, needs_whole_steps]


class Scheduled(Regression):
    def __init__(self, counts=False):
        super().__init__(partial(torch.optim.AdamW, lr=0.01), middle=partial(nn.BatchNorm1d, 8))
        self.net[0].bias = None  # Before batch norm its gradient is rounding noise, which Adam magnifies.
        self.counts, self.losses = counts, []

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 + batch_idx if self.counts else 1)

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"])
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.8


def replays_of(make, **arguments):
    """Trains on the card and on the CPU, which must agree. Returns the card's run and how often it replayed."""
    replays, replay = [], streams.Graph.replay
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams.Graph, "replay", lambda graph: replays.append(replay(graph)))
        run = fit(make, accelerator="auto", compile="step", **arguments)
    eager = fit(make, **arguments)
    outcomes = [(results(each), each.lightning_module.losses) for each in (run, eager)]
    assert_close(*outcomes, rtol=1e-4, atol=1e-5, check_device=False)
    return run, len(replays)


def move_weights(trainer, module):
    module.net[0].weight.data = module.net[0].weight.data * 2


@simulated("cuda", "xpu")
def test_a_recording_follows_batches_schedules_and_moved_weights(device):
    run, replays = replays_of(Scheduled, callbacks=[At(4, move_weights)], gradient_clip_val=0.5)
    assert (replays, fallbacks(run)) == (6, [])  # The first step, and the first after the move, run directly.


@simulated("xpu")
def test_a_number_from_the_host_is_not_recorded(device):
    run, replays = replays_of(partial(Scheduled, counts=True))
    assert replays == 0 and "on the host" in fallbacks(run)[0]


@simulated("hpu")
def test_gaudi_compiles_the_stock_update_into_its_recipe(device):
    run, replays = replays_of(Scheduled, fused_optimizers=False)
    assert (replays, fallbacks(run), type(run.optimizers[0])) == (0, [], torch.optim.AdamW)


@simulated("hpu+lazy")
def test_gaudis_lazy_mode_does_not_compile(device):
    assert "PT_HPU_LAZY_MODE=0" in fallbacks(accel.Trainer(compile="step"))[0]
