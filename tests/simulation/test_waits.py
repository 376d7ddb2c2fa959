"""Weights, batch sizes and batches that move themselves: the same numbers as on the CPU, without waiting for them."""

import itertools
import math
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import accel
from accel.callbacks import ModelCheckpoint
from accel.checkpoint.weights import gathered
from accel.data.batches import moving_by
from accel.errors import MisconfigurationException
from accel.simulation.card import card
from accel.testing.workloads import copy_faults
from tests.simulation.isolated import needs_simulation, python, simulated

pytestmark = pytest.mark.slow

COUNTS = (3, 0, 900, 0, 2, 0, 0, 0, 0, 1, 40, 7, 5, 5, 0, 6, 2, 3)
QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)


class Counting(accel.Module):
    """A batch's loss is a mean over its count of tokens, so a count of zero gives NaN."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.only_for_empty = nn.Linear(3, 1), nn.Linear(3, 1)
        self.syncs = []

    def training_step(self, batch):
        inputs, count, is_empty = batch
        loss = (self.layer(inputs) + (self.only_for_empty(inputs) if is_empty else 0)).square().sum() / count
        for reduce in ("mean", "sum", "min", "max"):
            self.log(reduce, loss, batch_size=count, reduce_fx=reduce, on_step=True, on_epoch=True)
        self.log("number", float(is_empty) + 1, batch_size=count, on_epoch=True)
        return {"loss": loss, "weight": count}

    def on_train_batch_start(self, batch, batch_idx):
        self.syncs.append(card.tally.syncs.total())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1, foreach=False)


class LatePenalty(accel.Callback):
    def on_after_backward(self, trainer, module):
        sum(each.square().sum() for each in module.parameters()).backward()


def fit(counts=COUNTS, branches=True, ckpt_path=None, model=Counting, **options):
    inputs = torch.randn(len(counts), 2, 3, generator=torch.Generator().manual_seed(1))
    data = [(rows, torch.tensor(count), branches and not count) for rows, count in zip(inputs, counts, strict=True)]
    defaults = {"max_epochs": 1, "accumulate_grad_batches": 3, "enable_checkpointing": "callbacks" in options}
    model, trainer = model(), accel.Trainer(**QUIET, **defaults | options)
    model.only_for_empty.requires_grad_(branches)
    trainer.fit(model, DataLoader(data, batch_size=None), ckpt_path=ckpt_path)
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items() if name.endswith("_epoch")}
    return gathered(model.state_dict(), keep=True), metrics, model.syncs


@simulated("cuda")
def test_counts_on_the_device_cost_one_wait_for_each_step(device):
    (weights, metrics, syncs), (expected, expected_metrics, _) = fit(), fit(accelerator="cpu")
    assert_close(weights, expected)
    assert_close(weights["only_for_empty.weight"], Counting().only_for_empty.weight)
    assert metrics == pytest.approx(expected_metrics, rel=1e-5) and len(metrics) == 5
    assert all(map(math.isfinite, metrics.values()))
    assert [after - before for before, after in itertools.pairwise(syncs)] == [0, 0, 1] * 5 + [0, 0]


@simulated("cuda")
def test_float16_and_hooks_around_backward_add_no_waits(device):
    class Penalty(accel.Callback):
        def on_before_backward(self, trainer, module, loss):
            module.layer.weight.square().sum().backward()

    counts = (30, 0, 900, 0, 0, 0, 70, 400, 20, 0, 80, 50, 60)
    precisions = [{"precision": "16-true"}, {"precision": "16-mixed"}]
    for options in (*precisions, {"callbacks": [Penalty()]}, {"callbacks": [LatePenalty()]}):
        options = {"enable_checkpointing": False, **options}
        weights, _, syncs = fit(counts, **options)
        assert (weights["layer.weight"] - Counting().layer.weight).norm() > 0.01
        with patch("accel.trainer.automatic.is_on_device", lambda weight: False):  # Each is read at once.
            assert_close(weights, fit(counts, **options)[0])
        waits = [after - before for before, after in itertools.pairwise(syncs)]
        assert not any(waits[3::3] + waits[4::3]), (options, waits)


@simulated("cuda")
def test_a_weight_adds_no_wait_to_a_line_search(device):
    def searching(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    with patch.object(Counting, "configure_optimizers", searching):
        weights, _, syncs = fit((3, 9, 2, 5), branches=False)
        assert_close(weights, fit((3, 9, 2, 5), branches=False, accelerator="cpu")[0], rtol=1e-3, atol=1e-4)
    assert syncs[2] - syncs[0] == 2  # The search needs each batch's loss.


def own_loop(counts, holds=True, on_host=False, stop=None, start=0):
    """Steps after every third batch. Returns the weights, and the waits before each batch."""
    engine, model, syncs = accel.Engine(), Counting(), []
    engine.launch()
    prepared, optimizer = engine.setup(model, model.configure_optimizers())
    inputs = torch.randn(len(counts), 2, 3, generator=torch.Generator().manual_seed(1))
    data = [(rows, torch.tensor(count), count) for rows, count in zip(inputs, counts, strict=True)]
    state = {"model": prepared, "optimizer": optimizer}
    if start:
        engine.load("own.ckpt", state)
    for index, (rows, count, number) in enumerate(engine.setup_dataloaders(DataLoader(data, batch_size=None))):
        if index < start:
            continue
        if index == stop:
            engine.save("own.ckpt", state)
        syncs.append(card.tally.syncs.total())
        loss = (model.layer(rows) + (0 if number else model.only_for_empty(rows))).square().sum() / count
        with engine.no_backward_sync(prepared, enabled=holds and index % 3 < 2):
            engine.backward(loss, weight=number if on_host else count)
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    optimizer.step()
    return model.state_dict(), [after - before for before, after in itertools.pairwise(syncs)]


@simulated("cuda")
def test_a_loop_of_ones_own_waits_once_for_each_step(device):
    positive = (3, 1, 900, 4, 2, 8, 7, 7, 1, 5)
    assert own_loop(positive)[1] == [0, 0, 1] * 3
    assert own_loop(positive, holds=False)[1] == [1, 1, 1] + [0, 0, 1] * 2
    for counts in (COUNTS, (*COUNTS, 0)):
        expected = own_loop(counts, on_host=True)[0]
        assert_close(expected["only_for_empty.weight"].cpu(), Counting().only_for_empty.weight)
        for options in ({}, {"holds": False}, {"stop": 7}, {"start": 7}):
            assert_close(own_loop(counts, **options)[0], expected, rtol=0, atol=0)
    with pytest.raises(MisconfigurationException, match="weight=-2"):
        own_loop((-2, 1, 1))


@simulated("cuda")
def test_an_unread_weight_of_zero_leaves_no_trace_in_a_loop_of_ones_own(device):
    def after_an_empty_batch(case, on_host):
        engine, model = accel.Engine(), Counting()
        engine.launch()
        prepared, optimizer = engine.setup(model, raw := model.configure_optimizers())
        outside = torch.ones((), device=device, requires_grad=case == "outside")
        loss = (model.layer(torch.ones(3, device=device)) * outside).sum() / 0
        with engine.no_backward_sync(prepared):
            engine.backward(loss, weight=0 if on_host else torch.zeros((), device=device))
        if case == "clipped":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
        if case == "assigned":
            optimizer.zero_grad()
            model.layer.bias.grad = torch.ones_like(model.layer.bias)
        (raw if case == "raw" else optimizer).step()
        assert outside.grad is None
        return model.state_dict()

    for case in ("outside", "clipped", "assigned", "raw"):
        assert_close(after_an_empty_batch(case, False), after_an_empty_batch(case, True), rtol=0, atol=0, msg=case)


@simulated("cuda")
def test_a_checkpoint_between_unread_weights_resumes_exactly(device):
    class Saver(accel.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == 10:
                trainer.save_checkpoint("inside.ckpt")

    whole = fit(callbacks=[Saver(), ModelCheckpoint(save_top_k=0)])
    assert_close(whole[0], fit()[0], rtol=0, atol=0)
    resumed = fit(ckpt_path="inside.ckpt")
    assert_close(resumed[0], whole[0], rtol=0, atol=0)
    assert resumed[1] == pytest.approx(whole[1])


@simulated("cuda")
def test_an_unread_weight_allows_a_parameter_that_autograd_gives_none(device):
    class Shift(torch.autograd.Function):
        forward = staticmethod(lambda context, loss, bias: loss + bias.sum())
        backward = staticmethod(lambda context, gradient: (gradient, None))

    def training_step(self, batch):
        loss = self.layer(batch[0]).square().mean()
        return {"loss": Shift.apply(loss, self.only_for_empty.bias), "weight": batch[1]}

    with patch.object(Counting, "training_step", training_step):
        assert_close(fit((1, 2, 3))[0], fit((1, 2, 3), accelerator="cpu")[0])


@simulated("cuda")
def test_a_bad_weight_stops_the_run_before_its_step(device):
    for bad in (-2, math.nan, math.inf):
        with pytest.raises(MisconfigurationException, match=f"weight={bad}"):
            fit(counts=(bad, 1, 1))


@needs_simulation
def test_two_ranks_wait_once_for_each_step_too():
    run = python("-m", __name__, ACCEL_SIMULATE="cuda:2")
    assert run.returncode == 0, run.stderr[-4000:]


@simulated("cuda")
def test_a_blocking_copy_to_the_device_is_reported(device):
    before = card.tally.syncs.copy()
    torch.ones(3).pin_memory().to(device, non_blocking=True)
    torch.ones(3).to(device)
    assert [cause for cause, _ in (card.tally.syncs - before).elements()] == ["a blocking copy to the device"]


@simulated("cuda")
def test_the_copy_streams_check_can_fail(device):
    def faults(mover):
        with patch.object(accel.strategies.Strategy, "tensor_mover", mover):
            return copy_faults(accel.accelerators.CUDAAccelerator())

    assert copy_faults(accel.accelerators.CUDAAccelerator()) == (24, 0, True)
    assert faults(staticmethod(lambda tensor: torch.zeros(1, device=device))) == (24, 24, True)
    with pytest.raises(RuntimeError, match="synchronizing"):
        faults(None)


class Padded:
    """Moves itself, and keeps its lengths on the host."""

    def __init__(self):
        self.tokens, self.lengths = torch.arange(4), torch.tensor([4])

    def to(self, device):
        self.tokens = self.tokens.to(device=device, dtype=torch.float32)
        return self


@simulated("cuda")
def test_a_batch_that_moves_itself_takes_the_copy_stream(device):
    class Reading(Counting):
        def training_step(self, batch):
            assert batch.tokens.device.type == device and batch.lengths.is_cpu
            return self.layer(batch.tokens[1:]).sum()

    class WithHook(Reading):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch.to(device)

    for model in (Reading(), WithHook()):
        data = DataLoader([Padded() for _ in range(3)], batch_size=None)
        accel.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET).fit(model, data)
        assert len(model.syncs) == 3 and len(set(model.syncs)) == 1


@simulated("cuda")
def test_a_pinned_buffer_may_be_refilled_after_a_blocking_move(device):
    buffer, sources = torch.ones(2).pin_memory(), []
    with moving_by(lambda tensor: sources.append(tensor) or tensor, torch.device(device, 0)):
        buffer.to(device)
        buffer.to(device, non_blocking=True)
    buffer.zero_()  # On a card, the copies may not have run yet.
    assert sources[0].tolist() == [1, 1] and sources[0].is_pinned() and sources[1] is buffer


@simulated("cuda")
def test_the_plan_says_when_the_simulation_is_not_used(device):
    assert "the simulated cuda is not used" in str(accel.Trainer(accelerator="cpu").plan)
    assert "not used" not in str(accel.Trainer().plan)


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
@simulated("cuda")
def test_a_batch_encoding_takes_the_copy_stream(device):
    from transformers import BatchEncoding

    engine = accel.Engine()
    engine.launch()
    batch, before = BatchEncoding({"input_ids": torch.arange(3)}), card.tally.syncs.total()
    moved = engine.to_device(batch)
    assert card.tally.syncs.total() == before
    assert type(moved) is BatchEncoding and moved.input_ids.device.type == device and batch.input_ids.is_cpu


class Mixing(Counting):
    """Each rank's loss has gradients for the other's graph."""

    def training_step(self, batch):
        outputs = self.layer(batch[0])
        loss = (outputs + self.all_cat(outputs, sync_grads=True).mean()).square().sum() / batch[1]
        return {"loss": loss, "weight": batch[1]}


def assert_as_if_read_at_once(counts, tolerance, **options):
    options = {"enable_checkpointing": False, **options}
    weights, _, syncs = fit(counts, branches=False, **options)
    with patch("accel.trainer.automatic.is_on_device", lambda weight: False):
        assert_close(weights, fit(counts, branches=False, **options)[0], rtol=tolerance, atol=tolerance)
    return syncs


if __name__ == "__main__":
    counts = (*COUNTS, 4)  # The last round has a padding batch.
    results = [fit(counts, branches=False, strategy=strategy) for strategy in ("ddp", "fsdp")]
    expected, expected_metrics, _ = fit(counts, branches=False, accelerator="cpu", devices=2)
    for weights, metrics, _ in results:
        assert_close(weights, expected, check_device=False)
        assert metrics == pytest.approx(expected_metrics, rel=1e-5)
    syncs = results[0][2]  # FSDP has waits of its own in each batch.
    assert syncs[9] - syncs[6] == 1, syncs

    counts = (30, 0, 900, 0, 0, 0, 70, 400, 20, 0, 80, 50, 60, 10, 90, 30, 40, 20, 70, 10, 50)
    syncs = assert_as_if_read_at_once(counts, 2e-3, precision="16-true", callbacks=[LatePenalty()])
    assert syncs[9] - syncs[6] == 1, syncs
    assert_as_if_read_at_once(counts[:12], 1e-13, precision="64-true")
    assert_as_if_read_at_once((3, 1, 0, 4, 2, 5), 1e-5, strategy="fsdp", model=Mixing)

    counts = (0, 0, 3, 0, 1, 2, 0, 0, 0, 0, 0, 0, 5, 1, 9, 2, 4, 4, 7, 1, 3)
    (weights, waits), (expected, other_waits) = own_loop(counts), own_loop(counts, on_host=True)
    assert_close(weights, expected)
    assert waits[6:9] == [0, 0, other_waits[8] + 1], waits  # The reducer waits where a parameter is unused.
