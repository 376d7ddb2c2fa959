"""A restored optimizer must go on exactly as the one that was saved."""

import copy
import random
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from accel.accelerators import CPUAccelerator
from accel.engine.fusion import fuse, portable_state
from accel.engine.optimizer_state import parameter_names, restore_optimizer, restore_scheduler
from accel.errors import CheckpointError
from tests.accelerators.substitution import run_python

SHAPES = {"a": (3, 4), "b": (3, 4), "c": (5, 2), "d": (3,), "e": ()}


def tensors(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return {name: nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for name, shape in SHAPES.items()}


def grouped(parameters, layout):
    """The layout "ab c" is two groups. A group's rate depends on what it holds and not on its place."""
    return [{"params": [parameters[n] for n in names], "lr": (ord(min(names)) - 96) / 100} for names in layout.split()]


def train(optimizer, parameters, steps=2, scheduler=None):
    def closure():
        optimizer.zero_grad()
        loss = sum((parameters[name] - ord(name) / 100).pow(4).sum() for name in sorted(parameters))
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
        if scheduler:
            scheduler.step()


def saved_by(optimizer, parameters):
    return copy.deepcopy(portable_state(optimizer)), parameter_names(optimizer, parameters)


def assert_resumes(build, before, after, named="abcde", with_names=True, dtype=torch.float32):
    old = tensors(dtype)
    source = build(grouped(old, before))
    train(source, old)
    state, names = saved_by(source, {name: old[name] for name in named})
    untouched, weights = copy.deepcopy(state), copy.deepcopy(old)
    train(source, old)
    for _ in range(2):  # The second pass shows that training did not write into `state`.
        new = copy.deepcopy(weights)
        target = build([{**group, "lr": 0.5} for group in grouped(new, after)])
        for _ in range(2):
            restore_optimizer(target, state, names if with_names else None, {n: new[n] for n in named}, "x.ckpt")
        train(target, new)
        torch.testing.assert_close(new, old, rtol=0, atol=0)
    assert repr(state) == repr(untouched)
    return parameter_names(target, new)


def fused_adamw(groups):
    return fuse(optim.AdamW(groups), [], CPUAccelerator(), torch.device("cpu"))[0]


def schedule_free(groups):
    optimizer = pytest.importorskip("schedulefree").AdamWScheduleFree(groups)
    optimizer.train()
    return optimizer


class Wrapper:
    """Keeps the state of the optimizer inside it under a key of its own."""

    def __init__(self, groups, extra=0):
        self.inner, self.extra = optim.Adam(groups), extra

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "extra": self.extra}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


BUILDERS = {
    **{name: getattr(optim, name) for name in ("Adam", "NAdam", "Adagrad", "Adafactor", "RMSprop", "ASGD", "Rprop")},
    "SGD": partial(optim.SGD, momentum=0.9),
    "fused": fused_adamw,
    "schedule-free": schedule_free,
    "wrapper": Wrapper,
}


@pytest.mark.parametrize("kind", BUILDERS)
@pytest.mark.parametrize(
    ("after", "result"), [("ab cd e", "ab cd e"), ("e dc ba", "e dc ba"), ("a", "ab cd e"), ("b e", "ba cd e")]
)
def test_state_follows_names_and_added_groups_return(kind, after, result):
    assert assert_resumes(BUILDERS[kind], "ab cd e", after) == [list(names) for names in result.split()]


@pytest.mark.parametrize("seed", range(20))
def test_any_part_of_the_saved_groups_in_any_order(seed):
    draw = random.Random(seed)
    names, (i, j) = "".join(draw.sample("abcde", 5)), sorted(draw.sample(range(1, 5), 2))
    before = [names[:i], names[i:j], names[j:]]
    after = ["".join(draw.sample(g, draw.randint(1, len(g)))) for g in draw.sample(before, draw.randint(1, 3))]
    assert_resumes(fused_adamw, " ".join(before), " ".join(after))


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_file_without_names_goes_by_position(kind):
    assert_resumes(BUILDERS[kind], "ab cd e", "ab cd e", with_names=False)


def test_lbfgs_takes_the_order_of_its_saved_vectors():
    assert_resumes(partial(optim.LBFGS, max_iter=3), "abcde", "ecdba")


def test_tensors_outside_the_module_go_by_their_order():
    assert_resumes(optim.Adam, "abc d e", "d cba e", named="ac")


def test_scalars_keep_their_dtype_beside_16_bit_weights():
    assert_resumes(optim.NAdam, "abcd", "abcd", dtype=torch.bfloat16)


def test_torchs_own_parameter_names_follow():
    old, new = tensors(), tensors()
    state, names = saved_by(optim.Adam([{"params": list(old.items())[:3]}, {"params": list(old.items())[3:]}]), old)
    target = optim.Adam([(name, new[name]) for name in "ba"])
    restore_optimizer(target, state, names, new, "x.ckpt")
    assert [group["param_names"] for group in target.param_groups] == [list("bac"), list("de")]


def test_a_tied_weight_is_found_under_either_name():
    old, new = tensors(), tensors()
    source, target = optim.Adam([old["a"], old["b"]]), optim.Adam([new["b"], new["a"]])
    train(source, old)
    state, names = saved_by(source, {"embedding": old["a"], "b": old["b"], "head": old["a"]})
    restore_optimizer(target, state, names, {"head": new["a"], "b": new["b"], "embedding": new["a"]}, "x.ckpt")
    torch.testing.assert_close(target.state[new["a"]], source.state[old["a"]])


def test_options_that_an_older_torch_did_not_save():
    old, new = tensors(), tensors()
    state, _ = saved_by(optim.AdamW(old.values()), old)
    for key in ("maximize", "fused", "decoupled_weight_decay"):
        del state["param_groups"][0][key]
    target = optim.AdamW(new.values())
    restore_optimizer(target, state, None, new, "x.ckpt")
    assert target.state_dict() == optim.AdamW(new.values()).state_dict()


SCHEDULERS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, *([g["lr"] * k for g in o.param_groups] for k in (1, 3)), 3),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, [partial(pow, 1 - 9 * g["lr"]) for g in o.param_groups]),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingWarmRestarts(o, 5)], [3]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_follows_reordered_groups(kind):
    old, new = tensors(), tensors()
    source, target = optim.Adam(grouped(old, "ab cde")), optim.Adam(grouped(new, "cde ab"))
    first, second = SCHEDULERS[kind](source), SCHEDULERS[kind](target)
    train(source, old, 2, first)
    for name, parameter in new.items():
        parameter.data.copy_(old[name])
    order = restore_optimizer(target, *saved_by(source, old), new, "x.ckpt")
    restore_scheduler(second, copy.deepcopy(first.state_dict()), order)
    train(source, old, 4, first)
    train(target, new, 4, second)
    torch.testing.assert_close(new, old, rtol=0, atol=0)


REFUSED = {
    "extra parameter": (optim.Adam, "ab", optim.Adam, "abc", "lacks 'c'"),
    "extra group": (optim.Adam, "ab", optim.Adam, "ab c", "lacks 'c'"),
    "merged groups": (optim.Adam, "a b", optim.Adam, "ab", "'b' in a group with other"),
    "split group": (optim.Adam, "ab", optim.Adam, "a b", "'b' in a group with other"),
    "Adam into SGD": (optim.Adam, "ab", optim.SGD, "ab", "another optimizer's"),
    "SGD into Adam": (optim.SGD, "ab", fused_adamw, "ab", "another optimizer's"),
    "Adamax into Adam": (optim.Adamax, "ab", fused_adamw, "ab", "exp_inf for 'a'"),
    "Adam into a wrapper": (optim.Adam, "ab", Wrapper, "ab", "KeyError: 'inner'"),
    "a wrapper into Adam": (Wrapper, "ab", optim.Adam, "ab", "KeyError"),
    "a wrapper's tensors": (partial(Wrapper, extra=[torch.ones(3, 4)] * 2), "ab", Wrapper, "ba", "'b' has moved"),
    "no names, other count": (optim.Adam, "ab c", optim.Adam, "ab", r"\[2, 1\] parameters and not \[2\]"),
    **{
        f"no names, {kind} in another order": (BUILDERS[kind], "ac", BUILDERS[kind], "ca", "for 'c' has the shape")
        for kind in BUILDERS
    },
    "no names, LBFGS": (optim.LBFGS, "ab", optim.LBFGS, "ac", "for 'a' has the shape"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_state_that_cannot_match_is_refused(case):
    save, before, load, after, reason = REFUSED[case]
    old, new = tensors(), tensors()
    source, target = save(grouped(old, before)), load(grouped(new, after))
    train(source, old)
    state, names = saved_by(source, old)
    kept = repr(target.state_dict())
    with pytest.raises(CheckpointError, match=rf"x\.ckpt .*{reason}.*load_from_checkpoint"):
        restore_optimizer(target, state, None if case.startswith("no names") else names, new, "x.ckpt")
    assert repr(target.state_dict()) == kept


@pytest.mark.parametrize(("named", "reason"), [("ac", "'b', which the module lacks"), ("ab", "1 tensor")])
def test_a_saved_tensor_that_cannot_be_found_is_refused(named, reason):
    old, new = tensors(), tensors()
    state, names = saved_by(optim.Adam(grouped(old, "a b c")), {name: old[name] for name in "ab"})
    with pytest.raises(CheckpointError, match=reason):
        restore_optimizer(optim.Adam([new["a"]]), state, names, {name: new[name] for name in named}, "x.ckpt")


REORDERED = """
import sys
import torch
from torch import nn
import accel
from tests import toys

class Model(accel.Module):
    def __init__(self, kind, order):
        super().__init__()
        torch.manual_seed(0)
        layers = {"body": nn.Linear(4, 6), "head": nn.Linear(6, 2), "late": nn.Linear(2, 2)}
        for name in order:
            setattr(self, name, layers[name])
        self.kind = kind

    def training_step(self, batch):
        return (self.late(self.head(self.body(batch[0]).tanh())) - batch[1]).square().mean()

    def on_train_batch_end(self, *_):
        self.late.zero_grad()
        if self.global_step == 2:
            self.trainer.optimizers[0].add_param_group({"params": self.late.parameters(), "lr": 0.03})

    def configure_optimizers(self):
        return self.kind([p for name, p in self.named_parameters() if "late" not in name], lr=0.01)

options = eval(sys.argv[1])
for kind in (getattr(torch.optim, name) for name in sys.argv[2:]):
    order = ["body", "head", "late"]
    whole = toys.fitted(Model(kind, order), toys.loader(32), max_epochs=4, **options)
    trainer = toys.trainer(max_epochs=2, **options)
    trainer.fit(Model(kind, order), toys.loader(32))
    trainer.save_checkpoint("stopped.ckpt")
    resumed = toys.fitted(Model(kind, order[::-1]), toys.loader(32), ckpt_path="stopped.ckpt", max_epochs=4, **options)
    toys.assert_same_weights(resumed, whole)
"""


@pytest.mark.slow
def test_a_sharded_run_resumes_with_reordered_layers_and_an_added_group():
    Path("train.py").write_text(REORDERED)
    run_python("train.py", "dict(devices=2, strategy='fsdp')", "AdamW", "RMSprop")


@pytest.mark.slow
def test_habanas_optimizers_resume_with_reordered_layers_and_an_added_group(monkeypatch):
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot simulate a device")
    monkeypatch.setenv("ACCEL_SIMULATE", "hpu")
    Path("train.py").write_text(REORDERED)
    run_python("train.py", "dict(accelerator='hpu', devices=1)", "AdamW", "SGD")


@pytest.mark.parametrize("saved_with_module", [False, True])
def test_an_optimizer_saved_or_loaded_without_its_module_goes_by_position(saved_with_module):
    old, new = tensors(), tensors()
    source, target = optim.Adam(old.values()), optim.Adam(new.values())
    train(source, old)
    state, names = saved_by(source, old if saved_with_module else {})
    restore_optimizer(target, state, names, {} if saved_with_module else new, "x.ckpt")
    torch.testing.assert_close(target.state_dict()["state"], state["state"])
