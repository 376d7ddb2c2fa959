import io
import re
import sys
import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from accel import Callback
from accel.callbacks import ModelSummary, RichProgressBar, TQDMProgressBar
from tests.callbacks.runs import Clock, Scripted, batches, fit, trainer_with


def lines(capsys, start="Epoch"):
    captured = capsys.readouterr()
    assert captured.out == ""
    assert not re.search(r"[\r\x1b]", captured.err)
    return [line for line in captured.err.splitlines() if line.startswith(start)]


def test_without_a_terminal_each_epoch_is_one_plain_line(capsys):
    fit(RichProgressBar(), max_steps=6, num_sanity_val_steps=1)
    first, second = lines(capsys)
    assert re.fullmatch(r"Epoch 0/1: 4/4  0:\d\d  [\d.]+ (it/s|s/it)  loss=\S+  score=-4", first)
    assert second.startswith("Epoch 1/1: 2/2")


def test_an_epochs_line_has_what_the_module_logs_at_its_end(capsys):
    class Late(Scripted):
        def on_train_epoch_end(self):
            self.log("late", float(self.current_epoch), prog_bar=True)

    fit(RichProgressBar(), model=Late())
    assert [line.split()[-1] for line in lines(capsys)] == ["late=0", "late=1"]


def test_a_long_epoch_shows_rate_and_time_left_from_where_it_resumed(capsys, monkeypatch):
    class Slow(Callback):
        now = 0.0

        def on_train_batch_start(self, *_):
            self.now += 20

    slow = Slow()
    monkeypatch.setattr(time, "monotonic", lambda: slow.now)
    trainer_with(max_steps=4).fit(Scripted(), batches(10))
    trainer_with(slow, RichProgressBar(), max_epochs=1).fit(Scripted(), batches(10), ckpt_path="last")
    assert lines(capsys)[0].startswith("Epoch 0/0: 7/10  1:00  20.0 s/it  1:00 left  loss=")


def test_validation_counts_in_the_time_and_not_in_the_rate(capsys, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    fit(clock, RichProgressBar(), max_epochs=1)
    assert lines(capsys)[0].startswith("Epoch 0/0: 4/4  0:12  2.0 it/s")


def test_data_of_unknown_length(capsys):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.ones(3, 2))

    trainer = trainer_with(RichProgressBar(), max_epochs=1)
    trainer.fit(Scripted(), DataLoader(Stream()))
    assert lines(capsys)[0].startswith("Epoch 0/0: 3  ")
    trainer.predict(Scripted(), [batches(2), batches(3)])
    assert lines(capsys, "Prediction")[0].startswith("Prediction: 5/5")


def test_metrics_are_read_only_on_logging_steps_and_at_the_end(monkeypatch):
    class Counting(RichProgressBar):
        def get_metrics(self, trainer, pl_module):
            read_at.append(trainer.global_step)
            return super().get_metrics(trainer, pl_module)

    read_at = []
    monkeypatch.setattr(time, "monotonic", iter(range(10**6)).__next__)
    trainer_with(Counting(), max_epochs=1, log_every_n_steps=4).fit(Scripted(), batches(10))
    assert read_at == [4, 8, 10]


def test_a_refresh_rate_of_zero_shows_nothing(capsys):
    fit(TQDMProgressBar(refresh_rate=0))
    assert lines(capsys) == []


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("fails", [False, True])
def test_on_a_terminal_names_stay_text_and_the_terminal_is_given_back(monkeypatch, capsys, fails):
    class Prints(Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            print("a result")
            if fails and trainer.current_epoch:
                raise KeyError

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(time, "monotonic", iter(range(10**6)).__next__)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with pytest.raises(KeyError) if fails else monkeypatch.context():
        fit(Prints(), RichProgressBar(), model=Scripted(metric="[/bold]:smile:\x1b[2J"))
    shown = terminal.getvalue()
    assert "━" in shown and "Validation" in shown and r"[/bold]:smile:\x1b[2J=-4" in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # The cursor is back.
    assert sys.stderr is terminal
    assert capsys.readouterr().out == "a result\n" * 2


class Layered(Scripted):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.Linear(2, 500), torch.nn.BatchNorm1d(500), torch.nn.LazyLinear(1))
        self.layer[0].requires_grad_(False).eval()


def test_the_summary_counts_parameters(capsys):
    fit(ModelSummary(max_depth=2), model=Layered(), max_steps=1)
    said = capsys.readouterr().err
    assert re.search(r"layer\.0 +Linear +1,500 +eval", said)
    assert "Layered: 2,500 parameters, 1,000 trainable, 1,500 frozen, 0.01 MB" in said


def test_the_summarys_example_gives_shapes_and_changes_nothing(capsys):
    def run(*callbacks):
        torch.manual_seed(0)
        model = Layered()
        model.layer[2] = torch.nn.Dropout()
        model.example_input_array = torch.ones(7, 2)
        fit(*callbacks, model=model, precision="64-true")
        return model.state_dict()

    torch.testing.assert_close(run(ModelSummary()), run(), rtol=0, atol=0)
    assert re.search(r"layer +Sequential +2,500 +train +\[7, 2\] +\[7, 500\]", capsys.readouterr().err)
