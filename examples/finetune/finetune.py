"""Fine-tune a Hugging Face language model on the paragraphs of a text file."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import accel

PADDING = -100  # The target that cross_entropy ignores.


class LanguageModel(accel.Module):
    """With a `lora_rank`, only adapters of that rank are trained. `export` is by default in the log folder."""

    def __init__(
        self,
        name: str,
        lr: float = 5e-5,
        warmup_steps: int = 10,
        dropout: bool = True,
        lora_rank: int = 0,
        export: str | None = None,
    ):
        super().__init__()
        self.save_hyperparameters()
        self.model = None

    def configure_model(self):
        if self.model is not None:
            return
        config, dtype = AutoConfig.from_pretrained(self.hparams.name), torch.get_default_dtype()
        # Empty initialisation: no memory is taken here, and under FSDP each rank then reads only its own shards.
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
            if rank := self.hparams.lora_rank:
                from peft import LoraConfig, get_peft_model

                lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
                model = get_peft_model(model, lora)
        accel.weights.load(model, self.hparams.name)
        self.model = model.train(self.hparams.dropout)

    def on_fit_end(self):
        folder = self.hparams.export or Path(self.trainer.log_dir, "model")
        accel.weights.save(self.model, folder, trainable_only=bool(self.hparams.lora_rank))
        if self.trainer.is_global_zero:
            AutoTokenizer.from_pretrained(self.hparams.name).save_pretrained(Path(folder).expanduser())
        self.print(f"Exported to {folder}")

    def forward(self, tokens):
        # Padding stands on the right, where causal attention hides it, so no mask is needed.
        return self.model(tokens, use_cache=False).logits

    def training_step(self, batch):
        loss, tokens = self.loss_and_tokens(batch)
        self.log("train_loss", loss, batch_size=tokens, on_epoch=True, prog_bar=True)
        # With this weight every token counts the same, whichever batch or rank it is in.
        return {"loss": loss, "weight": tokens}

    def validation_step(self, batch):
        loss, tokens = self.loss_and_tokens(batch)
        self.log("val_loss", loss, batch_size=tokens, prog_bar=True)

    def loss_and_tokens(self, batch):
        inputs, targets = batch
        return F.cross_entropy(self(inputs).flatten(0, 1), targets.flatten()), (targets != PADDING).sum()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=self.hparams.lr)
        steps = self.trainer.estimated_stepping_batches
        schedule = get_linear_schedule_with_warmup(optimizer, self.hparams.warmup_steps, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Paragraphs(accel.DataModule):
    """Each paragraph is a sample, or several if it is long. The last tenth of them validate."""

    def __init__(self, path: Path, tokenizer: str, length: int = 128, batch_size: int = 4, shuffle: bool = True):
        super().__init__()
        self.batch_size = batch_size
        self.shuffle = shuffle
        paragraphs = [text.strip() for text in re.split(r"\n\s*\n", path.read_text("utf-8-sig")) if text.strip()]
        encoder = AutoTokenizer.from_pretrained(tokenizer)
        end = encoder.eos_token_id
        pieces = []
        for paragraph in paragraphs:
            tokens = [end, *encoder(paragraph, add_special_tokens=False, verbose=False).input_ids, end]
            pieces += [tokens[start : start + length + 1] for start in range(0, len(tokens) - 1, length)]
        if len(pieces) < 10:
            raise ValueError(f"{path} gives only {len(pieces)} samples. Use a text with at least 10 paragraphs.")

        # One length for all: devices that compile would start again for each new shape.
        inputs = torch.full((len(pieces), length), end)
        targets = torch.full((len(pieces), length), PADDING)
        for row, piece in enumerate(pieces):
            inputs[row, : len(piece) - 1] = torch.tensor(piece[:-1])
            targets[row, : len(piece) - 1] = torch.tensor(piece[1:])
        held_out = len(pieces) // 10
        self.train_set = TensorDataset(inputs[:-held_out], targets[:-held_out])
        self.val_set = TensorDataset(inputs[-held_out:], targets[-held_out:])

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, shuffle=self.shuffle)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.batch_size)
