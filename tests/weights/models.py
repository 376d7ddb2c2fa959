import torch
from torch import nn

import accel

TOKENS = torch.arange(24).reshape(4, 6) * 7 % 23
DATA = [TOKENS.roll(shift, 1)[: 2 + shift % 3] for shift in range(6)]


class Net(nn.Module):
    """Tied, with sizes that no two ranks divide, and with an initialisation that no layer knows of."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(23, 6)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6)) for _ in range(2))
        self.head = nn.Linear(6, 23, bias=False)
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.linspace(1, 2, 6))
        self.register_buffer("offset", torch.arange(6))
        nn.init.trunc_normal_(self.embedding.weight, std=0.5, a=-0.6, b=0.6)
        self.blocks[0][2].bias.data.fill_(0.25)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.offset / 10
        for block in self.blocks:
            x = x + block(x)
        return self.head(x * self.gain)


class Built(accel.Module):
    """Holds what `build(self)` gives in `configure_model`."""

    def __init__(self, build):
        super().__init__()
        self.build, self.net = build, None

    def configure_model(self):
        if self.net is None:
            self.net = self.build(self)

    def training_step(self, tokens):
        output = self.net(tokens)
        return nn.functional.cross_entropy(getattr(output, "logits", output).flatten(0, 1), tokens.flatten())

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.01, eps=1e-3)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_steps": 3}
    return accel.Trainer(**{"accelerator": "cpu", "enable_checkpointing": "callbacks" in options, **quiet, **options})


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def state(module):
    tensors = module.state_dict().items()
    return {name: each.full_tensor() if hasattr(each, "full_tensor") else each.clone() for name, each in tensors}


def assert_same(one, other):
    torch.testing.assert_close(state(one), state(other), rtol=0, atol=0)


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 23, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True, **options))


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options))
