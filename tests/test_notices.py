import io
import sys

import pytest
import torch

import accel
from accel.callbacks import RichProgressBar
from accel.notices import safe_print


def stream(encoding, errors="strict"):
    return io.TextIOWrapper(io.BytesIO(), encoding, errors, newline="\n", write_through=True)


@pytest.mark.parametrize(
    ("encoding", "errors", "written"),
    [
        ("ascii", "strict", b"\\xe9\\u2192\\u03bb\\u20261\n"),
        ("ascii", "surrogateescape", b"\\xe9\\u2192\\u03bb\\u20261\n"),
        ("ascii", "replace", b"????1\n"),
        ("latin-1", "strict", b"\xe9\\u2192\\u03bb\\u20261\n"),
        ("utf-8", "strict", "é→λ…1\n".encode()),
    ],
)
def test_only_what_the_stream_cannot_encode_is_escaped(encoding, errors, written):
    file = stream(encoding, errors)
    safe_print("é", "λ…1", sep="→", file=file)
    assert file.buffer.getvalue() == written


class Accented(accel.Module):
    def __init__(self):
        super().__init__()
        self.tête = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        self.log("précision", 1.0, prog_bar=True)
        self.trainer.progress_bar_callback.print("étape")
        return self.tête(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("console", [None, {"force_terminal": True, "width": 20}], ids=["lines", "bars"])
def test_a_run_reports_on_ascii_streams(console, monkeypatch, tmp_path):
    output = stream("ascii")
    monkeypatch.setattr(sys, "stdout", output)
    monkeypatch.setattr(sys, "stderr", output)
    monkeypatch.setenv("TERM", "xterm")
    bar = RichProgressBar(console_kwargs=console)
    trainer = accel.Trainer(
        accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, callbacks=[bar], log_every_n_steps=1
    )
    trainer.fit(Accented(), list(torch.ones(2, 1, 2)))
    for word in (rb"t\xeate", rb"pr\xe9cision", rb"\xe9tape"):
        assert word in output.buffer.getvalue()
