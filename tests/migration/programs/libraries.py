"""Trains with libraries that choose their device, precision and scaler by asking torch. Prints what each chose."""

import json

import accelerate
import lightning
import torch
import transformers
from torch import nn

chosen = {}


def watch(name, layer):
    layer.register_forward_hook(lambda _, __, output: chosen.update({name: [str(output.device), str(output.dtype)]}))
    return layer


torch.manual_seed(0)
sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
transformers.MixtralForCausalLM(config).save_pretrained("mixtral")
mixtral = transformers.AutoModelForCausalLM.from_pretrained("mixtral")
watch("transformers", mixtral.lm_head)
options = {"max_steps": 4, "learning_rate": 0.02, "logging_steps": 1, "save_strategy": "no", "report_to": []}
samples = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
arguments = transformers.TrainingArguments(fp16=True, tf32=True, **options)
trainer = transformers.Trainer(mixtral, arguments, train_dataset=samples)
trainer.train()
torch.backends.fp32_precision = "none"  # Lightning asks in an older way, and torch refuses a mix.
assert trainer.state.log_history[3]["loss"] < trainer.state.log_history[0]["loss"] - 0.2

accelerator = accelerate.Accelerator(mixed_precision="fp16")
accelerator.prepare(nn.Sequential(watch("accelerate", nn.Linear(2, 1))))(torch.ones(2, device=accelerator.device))


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = watch("lightning", nn.Linear(2, 1))

    def training_step(self, batch):
        assert batch.device == self.device
        return self.layer(batch).float().square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


fit = lightning.Trainer(accelerator="gpu", devices=1, precision="16-mixed", max_steps=1, barebones=True)
fit.fit(Regression(), torch.utils.data.DataLoader(torch.ones(2, 2), 2))
scalers = accelerator.scaler, fit.precision_plugin.scaler
print(json.dumps({**chosen, "scaled": [scaler.is_enabled() for scaler in scalers]}))
