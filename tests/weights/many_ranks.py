"""What test_many_ranks.py needs four ranks for. It leaves its files in the working folder."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import accel
from accel.callbacks import ModelCheckpoint
from accel.errors import CheckpointError
from accel.strategies import FSDPStrategy, ModelParallelStrategy
from tests.weights.models import DATA, Built, Net, assert_same, seeded, state, trainer

RANKS = 4


def shard(module, net):
    for block in net.blocks:
        fully_shard(block)


def split(module, net, then_shard=False):
    for block in net.blocks:
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(block, module.device_mesh["tensor_parallel"], plan)
        if then_shard:
            fully_shard(block, mesh=module.device_mesh["data_parallel"])


FORMS = {
    "ddp": (lambda: "ddp", None),
    "fsdp": (FSDPStrategy, None),
    "hybrid": (partial(FSDPStrategy, sharding_strategy="HYBRID_SHARD", device_mesh=(2, 2)), None),
    "offload": (partial(FSDPStrategy, cpu_offload=True), None),
    "fully_shard": (partial(FSDPStrategy, state_dict_type="sharded"), shard),
    "split": (partial(ModelParallelStrategy, 2, 2), split),
    "split and sharded": (partial(ModelParallelStrategy, 2, 2), partial(split, then_shard=True)),
}


def build(module, source=None, cut=None, load_first=False, empty=True):
    with module.trainer.init_module(empty_init=empty):
        net = Net()
    if source and load_first:
        accel.weights.load(net, source)
    if cut:
        cut(module, net)
    if source and not load_first:
        accel.weights.load(net, source)
    return net


class Split(Built):
    def __init__(self):
        super().__init__(partial(build, cut=partial(split, then_shard=True)))

    def train_dataloader(self):
        return DATA


class Sharded(Split):
    def __init__(self):
        Built.__init__(self, partial(build, cut=shard))


def started(strategy, module, **options):
    run = trainer(devices=RANKS, strategy=strategy, **options)
    run.validate(module, DATA, verbose=False)
    return run


def load_and_save(form, strategy, cut, real):
    for load_first, empty in [(True, True), (False, True), (False, False)] if cut else [(True, True)]:
        module = Built(partial(build, source="source", cut=cut, load_first=load_first, empty=empty))
        started(strategy(), module)
        assert module.net.head.weight is module.net.embedding.weight
        assert_same(module.net, real)
    run = trainer(devices=RANKS, strategy=strategy(), max_steps=1)
    run.fit(module, DATA)
    run.save_checkpoint(f"{form}.ckpt")
    accel.weights.save(module.net, form, max_shard_size=600)
    accel.weights.load(whole := Net(), form)
    assert_same(whole, module.net)
    accel.weights.load(module.net, "source")
    assert_same(module.net, real)


def initialise(strategy, cut):
    """Whatever the other ranks' seeds, the values are those that one process draws from the first rank's."""
    run = trainer(devices=RANKS, strategy=strategy)
    with run.init_module(empty_init=True):
        net, expected = seeded(Net, run.global_rank), seeded(Net)
    module = Built(lambda module: (cut and cut(module, net)) or net)
    run.validate(module, DATA, verbose=False)
    assert_same(module.net, accel.Engine(accelerator="cpu", devices=1).setup(expected))


def resume_without_frozen_weights(kind):
    def frozen(module):
        return build(module, "source").apply(
            lambda layer: isinstance(layer, nn.Sequential) and layer.requires_grad_(False)
        )

    def fit(folder, ckpt_path=None):
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1, trainable_only=True)
        run = trainer(devices=RANKS, strategy=FSDPStrategy(state_dict_type=kind), callbacks=[saver])
        run.fit(module := Built(frozen), DATA, ckpt_path=ckpt_path)
        return module

    assert_same(fit(f"{kind}-a"), fit(f"{kind}-b", f"{kind}-a/step=1.ckpt"))


def own_loop(real):
    engine = accel.Engine(accelerator="cpu", devices=RANKS, strategy="fsdp")
    engine.launch()
    with torch.device("meta"):
        net = Net()
    accel.weights.load(net, "source")
    assert net.gain.is_meta
    net = engine.setup(net)
    assert_same(net, real)
    accel.weights.save(net, "engine")
    with pytest.raises(CheckpointError, match="Could not write"):
        accel.weights.save(net, "engine/model.safetensors/below")
    assert state(net).keys() == real.state_dict().keys()


def kilobytes(name):
    return next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if name in line)


def peak_growth(work):
    """The most bytes by which resident memory grows, mapped files included."""
    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    work()
    return 1024 * (kilobytes("VmHWM") - before)


def measure(blocks=4, layers=4, width=2048):
    def block():
        return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))

    def large():
        with engine.init_module(empty_init=True):
            return nn.Sequential(*(block() for _ in range(blocks)))

    def place(source):
        kept.append(net := large())
        if source:
            accel.weights.load(net, source)
        engine.setup(net)

    engine, kept = accel.Engine(accelerator="cpu", devices=RANKS, strategy="fsdp"), []
    engine.launch()
    peaks = {
        "initialise": peak_growth(lambda: place(None)),
        "save": peak_growth(lambda: accel.weights.save(kept[0], "large")),
        "place": peak_growth(lambda: place("large")),
        "load": peak_growth(lambda: accel.weights.load(kept[0], "large")),
    }
    sizes = {"largest": 4 * width**2, "share": 4 * width**2 * blocks * layers // RANKS}
    Path(f"memory-{engine.global_rank}.json").write_text(json.dumps(peaks | sizes))


if __name__ == "__main__":
    accel.Engine(accelerator="cpu", devices=RANKS).launch()
    accel.weights.save(real := seeded(Net, 7), "source", max_shard_size=600)
    for form, (strategy, cut) in FORMS.items():
        print(form, flush=True)
        load_and_save(form, strategy, cut, real)
        initialise(strategy(), cut)
    for kind in ("full", "sharded"):
        resume_without_frozen_weights(kind)
    own_loop(real)
    if Path("/proc/self/clear_refs").exists():
        measure()
