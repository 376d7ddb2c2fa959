import json
import math
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import accel
from accel.cli import main
from accel.demos.text import CharTransformer, TextData
from accel.demos.text_data import language_reference
from tests.cli.helpers import TINY, in_new_process, refusal, results, write_text


def test_the_reference_has_no_paragraph_twice():
    paragraphs = [" ".join(text.split()) for text in re.split(r"\n\s*\n", language_reference())]
    assert len(paragraphs) == len(set(paragraphs)) > 1000


def test_the_bigram_loss_is_that_of_the_validation_batches():
    data = TextData()
    train = [max(data.vocabulary.find(character), 0) for character in data.texts["train"]]
    pairs, firsts, seconds = Counter(pairwise(train)), Counter(train[:-1]), Counter(train[1:])
    total = len(train) - 1 + len(data.vocabulary)
    losses = [
        -math.log((pairs[a, b] + (seconds[b] + 1) / total) / (firsts[a] + 1))
        for inputs, targets in data.val_dataloader()
        for a, b in zip(inputs.flatten().tolist(), targets.flatten().tolist(), strict=True)
    ]
    assert data.bigram_loss("val") == pytest.approx(sum(losses) / len(losses))


def test_all_batches_have_one_shape():
    data = TextData(batch_size=7, windows_per_epoch=30)
    loaders = (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
    assert {tensor.shape for loader in loaders for batch in loader for tensor in batch} == {(7, 64)}


def test_the_model_cannot_see_ahead():
    model = CharTransformer()
    codes = torch.randint(1, 128, (1, 64))
    changed = torch.cat([codes[:, :40], torch.zeros(1, 24, dtype=torch.long)], dim=1)
    torch.testing.assert_close(model(codes)[:, :40], model(changed)[:, :40])
    assert not torch.allclose(model(codes)[:, 40], model(changed)[:, 40])


@pytest.mark.slow
def test_the_training_step_compiles_once_as_one_graph():
    graphs = []
    model = torch.compile(
        CharTransformer(width=16), fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph.forward
    )
    trainer = accel.Trainer(accelerator="cpu", max_epochs=2, limit_val_batches=0, enable_checkpointing=False)
    trainer.fit(model, TextData(batch_size=2, windows_per_epoch=6))
    assert (trainer.global_step, len(graphs)) == (6, 1)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["hpu", "mps"])
def test_a_simulated_device_gives_the_loss_of_the_cpu(device, capsys):
    words = ["fit", "text", *TINY, write_text(), "trainer.max_epochs=1"]
    simulated = in_new_process(*words, "trainer.accelerator=auto", "--simulate", device, "--json")
    assert f"1 x {device} (simulated)" in simulated.stderr
    expected = results(capsys, *words)["metrics"]
    assert json.loads(simulated.stdout)["metrics"] == pytest.approx(expected, abs=1e-3)


def test_a_run_ends_with_its_metrics_a_sample_and_the_checkpoint(capsys):
    assert main(["fit", "text", *TINY, write_text(), "trainer.max_epochs=1"]) == 0
    ending = r"train_loss +\S+\nval_bigram_loss +\S+\nval_loss +\S+\n\nSample:\n.+\nCheckpoint: (.+)\n"
    assert Path(re.fullmatch(ending, capsys.readouterr().out, re.DOTALL)[1]).is_file()


def test_a_checkpoint_carries_its_vocabulary(capsys):
    fit = results(capsys, "fit", "text", *TINY, write_text(line="春の海 ひねもすのたり 🌊\n"), "trainer.max_epochs=1")
    model = CharTransformer.load_from_checkpoint(fit["checkpoint"])
    assert set(model.vocabulary[1:]) == set("春の海 ひねもすのたり 🌊\n")
    assert model.generate().strip() == fit["report"]["sample"]

    # A new character at the start of the file would shift every code of a fresh vocabulary.
    Path("other.txt").write_text("!" + Path("book.txt").read_text("utf-8")[1:], "utf-8")
    other = results(capsys, "validate", fit["config"], "data.path=other.txt", "--ckpt", fit["checkpoint"])
    assert other["metrics"]["val_loss"] == pytest.approx(fit["metrics"]["val_loss"])


def test_what_a_reader_cannot_see_does_not_change_the_text():
    write_text("clean.txt", "un café noir\n")
    write_text("pasted.txt", "un\xa0cafe\u0301 \x1b[32mnoir\x1b[0m\0 \n")
    assert TextData("pasted.txt", context=8).texts == TextData("clean.txt", context=8).texts


def test_characters_without_room_are_announced(capsys):
    write_text()
    assert len(TextData("book.txt", context=8, vocab_size=10).vocabulary) == 10
    assert "data.vocab_size=29 keeps them all" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "does not exist"), (b" \n", "is empty"), (b"short", "needs 1,300"), (bytes(range(256)) * 20, "binary")],
    ids=["missing", "empty", "tiny", "binary"],
)
def test_a_file_that_cannot_be_trained_on(content, message, capsys):
    if content is not None:
        Path("book.txt").write_bytes(content)
    error = refusal(capsys, "fit", "text", "data.path=book.txt")
    assert "book.txt" in error and message in error


@pytest.mark.slow
def test_the_main_job_beats_the_bigram_model(capsys):
    metrics = results(capsys, "fit", "text", "trainer.devices=1")["metrics"]
    assert metrics["val_loss"] < metrics["val_bigram_loss"] - 0.5
