"""`accel.weights` and `accel export --target safetensors` on plain modules, in one process."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import accel
from accel.cli import main
from accel.errors import CheckpointError, MisconfigurationException
from tests.weights.models import DATA, Built, Net, assert_same, seeded, state, trainer

safetensors = pytest.importorskip("safetensors.torch")
load, save = accel.weights.load, accel.weights.save


def on_meta(build=Net):
    with torch.device("meta"):
        return build()


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("seed", range(5))
def test_any_tensors_come_back_through_the_library_and_through_load(seed):
    draw, module = random.Random(seed), nn.Module()
    for number in range(12):
        dtype = draw.choice([torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool])
        tensor = (torch.randn([draw.choice([0, 1, 3, 5]) for _ in range(draw.randrange(4))]) * 9).to(dtype)
        module.register_buffer(f"é {number}", tensor.permute(list(reversed(range(tensor.ndim)))))
    expected = state(module)
    files = save(module, "a b", max_shard_size=draw.choice([1, 100, 10**6]))
    assert files == sorted(contents("a b"))
    parts = [safetensors.load_file(file) for file in Path("a b").glob("*.safetensors")]
    torch.testing.assert_close({name: x for part in parts for name, x in part.items()}, expected, rtol=0, atol=0)
    for buffer in module.buffers():
        buffer.zero_()
    assert load(module, "a b") == ([], [])
    torch.testing.assert_close(state(module), expected, rtol=0, atol=0)


@pytest.mark.parametrize("build", [Net, on_meta, lambda: Net().requires_grad_(False)])
def test_a_file_with_one_name_for_tied_weights_fills_both(build):
    safetensors.save_model(real := Net(), "net.safetensors")
    load(net := build(), "net.safetensors")
    assert net.head.weight is net.embedding.weight
    assert_same(net, real)


def test_what_follows_a_load_in_the_block_is_applied_to_the_loaded_values():
    def build(module):
        with module.trainer.init_module(empty_init=True):
            load(net := Net(), "a")
            net.gain.data.mul_(2)
        assert all(parameter.is_meta for parameter in net.parameters())
        return net

    save(real := Net(), "a")
    trainer(precision="bf16-true").validate(module := Built(build), DATA, verbose=False)
    real.bfloat16().gain.data.mul_(2)
    assert_same(module.net, real)


def test_empty_views_of_one_tensor_get_their_own_values():
    def halves():
        return nn.ParameterList(torch.randn(4, 3).chunk(2))

    save(real := halves(), "a")
    engine, module = accel.Engine(accelerator="cpu"), on_meta(halves)
    with engine.init_module(empty_init=True):
        load(module, "a")
    assert_same(engine.setup(module), real)


def test_a_file_that_changes_before_it_is_read_is_refused():
    save(Net(), "a")
    engine = accel.Engine(accelerator="cpu")
    with engine.init_module(empty_init=True):
        load(net := Net(), "a")
    save(Net().double(), "a")
    with pytest.raises(CheckpointError, match="has changed"):
        engine.setup(net)


def test_keys_that_do_not_fit_are_named_and_nothing_is_loaded():
    tensors, net = state(Net()), seeded(Net)
    tensors["stray"] = tensors.pop("gain")
    safetensors.save_file(tensors, "keys.safetensors")
    with pytest.raises(CheckpointError, match=r"Missing: gain\. Extra: stray\..*strict=False"):
        load(net, "keys.safetensors")
    for change, words in [
        ({"blocks.1.0.bias": torch.ones(1)}, r"blocks\.1\.0\.bias is \[1\] there and \[10\] here"),
        ({"gain": torch.ones(6, dtype=torch.int8)}, r"gain is torch\.int8"),
        ({"head.weight": torch.ones(23, 6)}, "differ there and are tied here"),
    ]:
        safetensors.save_file(tensors | change, "bad.safetensors")
        with pytest.raises(CheckpointError, match=words):
            load(net, "bad.safetensors", strict=False)
    with pytest.raises(CheckpointError, match="No key"):
        load(nn.Linear(1, 1), "keys.safetensors", strict=False)
    assert_same(net, seeded(Net))
    assert load(net, "keys.safetensors", strict=False) == (["gain"], ["stray"])
    assert torch.equal(net.head.weight, tensors["head.weight"])


def test_bad_sources_are_explained():
    files = save(Net(), "a", max_shard_size=600)
    index = Path("a", files[-1])
    Path("empty").mkdir()
    Path("a.ckpt").touch()
    for source, words in [
        ("./b", "not exist"),
        (Path("b"), "not exist"),
        ("empty", "no safet"),
        ("a.ckpt", "ckpt_path"),
    ]:
        with pytest.raises(MisconfigurationException, match=words):
            load(Net(), source)
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    assert load(Net(), index) == ([], [])
    Path("a", files[0]).write_bytes(Path("a", files[0]).read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=f"{files[0]} is missing, truncated"):
        load(Net(), "a")
    for text in ("", "[]", '{"weight_map": {"a": 1}}', '{"weight_map": {"a": "../b.safetensors"}}'):
        index.write_text(text)
        with pytest.raises(CheckpointError, match="not an index"):
            load(Net(), "a")


def test_saving_replaces_only_an_earlier_save():
    files = save(Net(), "a", max_shard_size=600)
    Path("a/notes.txt").write_text("mine")
    shutil.copy(Path("a", files[0]), "a/copy.safetensors")
    save(net := Net(), "a")
    assert sorted(contents("a")) == ["copy.safetensors", "model.safetensors", "notes.txt"]
    Path("b").mkdir()
    safetensors.save_model(Net(), "b/model.safetensors")
    net.blocks.requires_grad_(False)
    for folder, options in [("a", {"trainable_only": True}), ("b", {}), ("b", {"max_shard_size": 600})]:
        before = contents(folder)
        with pytest.raises(CheckpointError, match="will not replace"):
            save(net, folder, **options)
        assert contents(folder) == before
    with pytest.raises(CheckpointError, match="Could not write"):
        save(net, "a/notes.txt")


def test_a_save_that_fails_half_way_leaves_the_earlier_one():
    save(Net(), "a")
    before = contents("a")
    with pytest.raises(MisconfigurationException, match="cannot tell what it should hold"):
        save(on_meta(), "a")
    assert contents("a") == before


def test_trainable_weights_load_over_the_frozen_ones():
    trained, fresh = seeded(Net), seeded(Net)
    trained.gain.data.add_(1)
    for net in (trained, fresh):
        net.blocks.requires_grad_(False)
    save(trained, "a", trainable_only=True)
    assert sorted(safetensors.load_file("a/model.safetensors")) == ["embedding.weight", "gain", "head.weight", "offset"]
    load(fresh, "a")
    assert_same(fresh, trained)


class Configured(Built):
    def __init__(self):
        super().__init__(Configured.empty_net)

    def empty_net(self):
        with self.trainer.init_module(empty_init=True):
            net = seeded(Net)
        net.blocks.requires_grad_(False)
        return net

    def train_dataloader(self):
        return DATA


class Hooked(Configured):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["net.gain"] = torch.zeros(6)


def export(kind, *words):
    Path("run.yaml").write_text(f"model:\n  class_path: {__name__}.{kind}\n")
    return main(["export", "run.yaml", "--target", "safetensors", *words])


@pytest.mark.parametrize(("precision", "trainable_only"), [("32", False), ("32", True), ("bf16-true", True)])
def test_the_command_writes_a_checkpoints_weights(precision, trainable_only, capsys):
    run = trainer(precision=precision)
    run.fit(module := Configured())
    run.save_checkpoint("a.ckpt", trainable_only=trainable_only)
    capsys.readouterr()
    assert export("Configured", f"trainer.precision={precision}", "--ckpt", "a.ckpt", "--module", "net", "--json") == 0
    assert json.loads(capsys.readouterr().out) == {"output": "model", "files": ["model.safetensors"]}
    torch.testing.assert_close(safetensors.load_file("model/model.safetensors"), state(module.net), rtol=0, atol=0)


def test_the_command_runs_the_modules_hook_and_refuses_what_does_not_fit(capsys):
    run = trainer()
    run.fit(Configured())
    run.save_checkpoint("a.ckpt")
    assert export("Hooked", "--ckpt", "a.ckpt", "--trainable-only") == 0
    assert not safetensors.load_file("model/model.safetensors")["net.gain"].any()
    torch.save({"state_dict": {"other": torch.ones(1)}}, "b.ckpt")
    for words, status, message in [
        (["--ckpt", "b.ckpt"], 1, "does not fit"),
        (["--module", "nett"], 2, "which has: net"),
        (["--no-run"], 2, "goes with --target vgf"),
    ]:
        assert export("Configured", "-o", "other", *words) == status
        assert message in capsys.readouterr().err
    assert not Path("other").exists()
