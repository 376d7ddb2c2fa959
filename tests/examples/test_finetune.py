"""The fine-tune example on the real distilgpt2, against a plain loop that takes each step as one big batch."""

import csv
import json
import runpy
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from accel.demos.text_data import language_reference
from tests.cli.helpers import in_new_process
from tests.manual import printed_arguments

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune"
NAME, LENGTH, BATCH, STEPS, WARMUP, LR = "distilbert/distilgpt2", 16, 2, 5, 2, 1e-4

PREEMPTION = """
import signal

import accel


class Preempt(accel.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 4:
            signal.raise_signal(signal.SIGTERM)
"""


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    """21 paragraphs of 1 to 7 words: batches differ widely in tokens, and the last one is short."""
    words = iter(word for word in language_reference().split() if word.isalpha())
    path = tmp_path_factory.mktemp("text") / "book.txt"
    path.write_text("\n\n".join(" ".join(next(words) for _ in range(1 + n * n % 7 + n % 3)) for n in range(21)))
    return path


@pytest.fixture(scope="module")
def plain_losses(book):
    from transformers import AutoModelForCausalLM

    data = runpy.run_path(str(EXAMPLE / "finetune.py"))["Paragraphs"](book, NAME, LENGTH)
    model = AutoModelForCausalLM.from_pretrained(NAME)
    optimizer = torch.optim.AdamW(model.parameters())

    def loss_of(inputs, targets):
        return F.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())

    def validate():
        with torch.no_grad():
            return loss_of(*data.val_set.tensors).item()

    losses = []
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = LR * min(step / WARMUP, (STEPS - step) / (STEPS - WARMUP))
        loss_of(*data.train_set[2 * BATCH * step : 2 * BATCH * (step + 1)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(validate())
    assert losses[-1] < losses[0] - 0.1
    return losses


@pytest.fixture(autouse=True)
def _remove_large_checkpoints():
    yield
    for path in (*Path().rglob("*.ckpt"), *Path().rglob("*.safetensors")):
        path.unlink()


def fit(book, *words, ranks=1, status=0):
    settings = {
        "data": {"path": str(book), "length": LENGTH, "batch_size": BATCH, "shuffle": False},
        "model": {"lr": LR, "warmup_steps": WARMUP, "dropout": False},
        "trainer": {
            "accelerator": "cpu",
            "devices": ranks,
            "accumulate_grad_batches": 2 // ranks,
            "val_check_interval": 2 // ranks,
            "enable_checkpointing": False,
        },
    }
    Path("short.yaml").write_text(json.dumps(settings))
    return in_new_process("fit", EXAMPLE / "config.yaml", "short.yaml", *words, "--json", status=status).stdout


def logged_losses(output):
    with Path(json.loads(output)["config"]).with_name("metrics.csv").open() as file:
        return [float(row["val_loss"]) for row in csv.DictReader(file) if row["val_loss"]]


def loss_of_export(kind, book):
    inputs, targets = runpy.run_path(str(EXAMPLE / "finetune.py"))["Paragraphs"](book, "out", LENGTH).val_set.tensors
    return F.cross_entropy(kind.from_pretrained("out").eval()(inputs).logits.flatten(0, 1), targets.flatten()).item()


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (2, ["trainer.strategy=ddp"]),
        (2, ["trainer.strategy=fsdp"]),
        (1, ["trainer.accelerator=hpu", "--simulate", "hpu"]),
    ],
    ids=["ddp", "fsdp", "simulated hpu"],
)
def test_the_loss_follows_a_plain_loop(ranks, words, book, plain_losses):
    from transformers import AutoModelForCausalLM

    assert logged_losses(fit(book, *words, "model.export=out", ranks=ranks)) == pytest.approx(plain_losses, abs=1e-3)
    assert loss_of_export(AutoModelForCausalLM, book) == pytest.approx(plain_losses[-1], abs=1e-3)


def test_the_readmes_command(book):
    Path("book.txt").write_text(book.read_text())
    in_new_process(
        *printed_arguments("examples/finetune/README.md", "accel fit"), "data.length=8", "trainer.max_steps=1"
    )
    assert list(Path().rglob("*.ckpt")) and list(Path().rglob("model/model.safetensors"))


def test_the_documented_rehearsal_trains_with_dropout(book):
    losses = logged_losses(fit(book, "trainer.accelerator=auto", "model.dropout=true", "--simulate", "hpu"))
    assert len(losses) == STEPS and losses[-1] < losses[0] - 0.1


def test_a_preempted_lora_run_with_dropout_and_shuffling_ends_as_if_it_never_stopped(book):
    from peft import AutoPeftModelForCausalLM

    Path("preemption.py").write_text(PREEMPTION)
    random = [EXAMPLE / "lora.yaml", "model.dropout=true", "data.shuffle=true", "trainer.enable_checkpointing=true"]
    preempted = (
        "trainer.callbacks=[preemption.Preempt, {class_path: ModelCheckpoint, init_args: {trainable_only: true}}]"
    )
    fit(book, *random, "ckpt_path=last", preempted, status=128 + signal.SIGTERM)
    resumed = fit(book, *random, "ckpt_path=last")
    assert json.loads(resumed)["checkpoint"]
    assert logged_losses(resumed) == logged_losses(fit(book, *random, "model.export=out"))
    assert max(path.stat().st_size for path in Path().rglob("*.ckpt")) < 15e6
    assert logged_losses(resumed)[-1] < logged_losses(resumed)[0] - 0.01
    assert loss_of_export(AutoPeftModelForCausalLM, book) == pytest.approx(logged_losses(resumed)[-1], abs=1e-3)
