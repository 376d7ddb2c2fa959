"""Files to and from transformers and peft, with those libraries as the reference."""

import os

import pytest
import torch

import accel
from accel.errors import CheckpointError, MisconfigurationException
from tests.weights.models import DATA, TOKENS, Built, assert_same, llama, seeded, trainer, with_lora

pytestmark = pytest.mark.slow


@pytest.fixture
def causal():
    return pytest.importorskip("transformers").AutoModelForCausalLM


def assert_same_output(one, other, **inputs):
    torch.testing.assert_close(one.eval()(TOKENS, **inputs)[0], other.eval()(TOKENS, **inputs)[0], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "kind", "inputs"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM", {}),
        ("distilbert/distilgpt2", "AutoModel", {}),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", {"decoder_input_ids": TOKENS}),
    ],
)
def test_a_hub_model_is_what_from_pretrained_gives(name, kind, inputs):
    transformers = pytest.importorskip("transformers")
    auto, config = getattr(transformers, kind), transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = auto.from_config(config)
    accel.weights.load(model, name)
    assert_same(model, expected := auto.from_pretrained(name))
    assert len(list(model.parameters())) == len(list(expected.parameters()))
    assert_same_output(model, expected, **inputs)


def test_the_prefix_is_added_or_dropped_and_a_new_head_is_named(causal):
    from transformers import LlamaForSequenceClassification, LlamaModel

    (real := llama()).save_pretrained("whole", max_shard_size="2KB")
    real.model.save_pretrained("bare")
    accel.weights.load(bare := LlamaModel(real.config), "whole")
    accel.weights.load(whole := llama().to_empty(device="cpu"), "bare")
    assert_same(bare, real.model)
    assert_same(whole, real)
    assert whole.lm_head.weight is whole.model.embed_tokens.weight
    with pytest.raises(CheckpointError, match=r"Missing: score\.weight\."):
        accel.weights.load(LlamaForSequenceClassification(real.config), "whole")


def test_from_pretrained_in_an_empty_block_keeps_its_weights(causal):
    (real := llama()).save_pretrained("a")
    with pytest.warns(UserWarning, match="from_config"), trainer().init_module(empty_init=True):
        model = causal.from_pretrained("a")
    assert_same_output(model, real)


def test_experts_that_transformers_fuses_load_and_save(causal):
    from transformers import MixtralConfig

    sizes = {"vocab_size": 23, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    config = MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, num_local_experts=12)
    (real := causal.from_config(config)).save_pretrained("a")
    with torch.device("meta"):
        model = causal.from_config(config)
    accel.weights.load(model, "a")
    assert_same_output(model, real)
    accel.weights.save(model, "b")
    assert_same(causal.from_pretrained("b"), real)


def test_from_pretrained_opens_the_save_of_the_module_around_it(causal):
    trainer(precision="bf16-true").fit(module := Built(lambda _: llama()), DATA)
    accel.weights.save(module, "a", max_shard_size=1000)
    opened, report = causal.from_pretrained("a", output_loading_info=True)
    assert not any(report.values())
    assert opened.lm_head.weight is opened.model.embed_tokens.weight
    assert_same(opened, module.net)
    other = Built(lambda _: llama().bfloat16())
    other.configure_model()
    accel.weights.load(other, "a")
    assert_same(other, module)


def lora_built(order, **options):
    def build(module):
        with module.trainer.init_module(empty_init=True) if order != "meta" else torch.device("meta"):
            model = with_lora(llama(), **options) if order == "inside" else llama()
        if order != "inside":
            model = with_lora(model, **options)
        accel.weights.load(model, "base")
        return model

    return Built(build)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize("order", ["inside", "outside", "meta"])
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}], ids=["lora", "with a head"])
def test_a_lora_run_starts_as_its_base_and_peft_opens_its_end(order, options, causal):
    peft = pytest.importorskip("peft")
    (base := seeded(llama)).save_pretrained("base")
    trainer().validate(module := lora_built(order, **options), DATA, verbose=False)
    assert_same_output(module.net, base)
    module.net.get_base_model().model.norm.requires_grad_(True)
    trainer().fit(module.train(), DATA)
    accel.weights.save(module, "adapter", trainable_only=True)
    assert sorted(os.listdir("adapter")) == ["adapter_config.json", "adapter_model.safetensors"]
    assert not torch.allclose(module.net(TOKENS)[0], base(TOKENS)[0], atol=1e-4)
    assert_same_output(peft.PeftModel.from_pretrained(base, "adapter"), module.net)
    accel.weights.save(module, "whole")
    assert_same_output(causal.from_pretrained("whole"), module.net)
    for sources in (["base", "adapter"], ["whole"]):
        again = with_lora(llama(), **options)
        for source in sources:
            accel.weights.load(again, source)
        assert_same(again, module.net)
    with pytest.raises(CheckpointError, match="peft adapter"):
        accel.weights.load(llama(), "whole")


def test_a_module_with_more_than_a_peft_model_comes_back(causal):
    def build():
        return torch.nn.ModuleDict({"body": with_lora(llama(), init_lora_weights=False), "head": torch.nn.Linear(2, 2)})

    pytest.importorskip("peft")
    accel.weights.save(real := build(), "a")
    accel.weights.load(again := build(), "a")
    assert_same(again, real)


def test_an_adapter_whose_values_were_lost_stops_the_run(causal):
    pytest.importorskip("peft")
    llama().save_pretrained("base")
    with pytest.raises(MisconfigurationException, match="peft set it"):
        trainer().fit(lora_built("outside", init_lora_weights=False), DATA)
