"""What transformers and nanoGPT ask of a device."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.simulation.isolated import simulated

pytestmark = pytest.mark.slow


@simulated("hpu")
def test_compiled_attention_with_split_heads_gives_the_cpus_numbers(device):
    def attend(x):
        heads = x.view(2, 8, 2, 4).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads * 2, heads, is_causal=True)
        return mixed.transpose(1, 2).contiguous().view(2, 8, 8)

    on_cpu = torch.randn(2, 8, 8, requires_grad=True)
    attend(on_cpu).square().sum().backward()
    x, compiled = on_cpu.detach().to(device).requires_grad_(), torch.compile(attend, backend="hpu_backend")
    compiled(x).square().sum().backward()
    assert_close(x.grad.cpu(), on_cpu.grad, atol=1e-3, rtol=1e-4)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        assert_close(compiled(x).float().cpu(), attend(on_cpu), atol=0.1, rtol=0)


@simulated("hpu")
def test_torch_accelerator_has_its_memory_calls(device):
    kept = torch.ones(256, device=device)
    torch.accelerator.empty_cache()
    free, total = torch.accelerator.get_memory_info()
    assert kept.nbytes <= torch.accelerator.memory_allocated() == total - free <= torch.accelerator.memory_reserved()


@simulated("hpu")
def test_a_pretrained_model_changes_mode(device):
    from transformers import MixtralConfig, MixtralForCausalLM  # Its experts count integers with `histc`.

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    MixtralForCausalLM(MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)).save_pretrained("mixtral")
    model, tokens = MixtralForCausalLM.from_pretrained("mixtral"), torch.tensor([[1, 2, 3]])
    expected = model(tokens).logits
    model.to(device)
    for training in (True, False):
        assert_close(model.train(training)(tokens.to(device)).logits.cpu(), expected)
