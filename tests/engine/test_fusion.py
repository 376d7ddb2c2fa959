"""Fused optimizers against the unfused ones. `test_fusion_in_trainer.py` does the same through the Trainer."""

import copy
import functools
import inspect
import types
import warnings

import pytest
import torch
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from accel.accelerators import CPUAccelerator
from accel.engine import fusion
from accel.engine.fusion import fuse, load_portable_state, portable_state
from accel.errors import MisconfigurationException

CPU = torch.device("cpu")


def fused(optimizer):
    return fuse(optimizer, [], CPUAccelerator(), CPU)[0]


def weight(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype).requires_grad_()


def step(optimizer, times=3, gradient=lambda p: torch.randn(p.shape, dtype=p.dtype)):
    for _ in range(times):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = gradient(parameter) if parameter.requires_grad else None
        optimizer.step()


def compare(story, **tolerance):
    """Run `story(prepare) -> optimizer` unfused and fused, and return whether each group ended up fused."""
    optimizers = []
    for prepare in (lambda optimizer: optimizer, fused):
        torch.manual_seed(0)
        optimizers.append(story(prepare))
    expected, actual = ([group["params"] for group in optimizer.param_groups] for optimizer in optimizers)
    torch.testing.assert_close(actual, expected, **tolerance)
    return [bool(group["fused"]) for group in optimizers[1].param_groups]


def stepped(optimizer, **how):
    step(optimizer, **how)
    return optimizer


def transposed(parameter):
    return torch.randn(parameter.shape[::-1], dtype=parameter.dtype).t()


@pytest.mark.parametrize("cls", [Adam, AdamW])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"maximize": True}, {"lr": torch.tensor(0.125)}], ids=str)
@pytest.mark.parametrize(
    ("dtype", "atol"), [(torch.float64, 1e-7), (torch.float32, 1e-5), (torch.float16, 1e-2), (torch.bfloat16, 5e-2)]
)
def test_fused_adam_matches(cls, options, dtype, atol):
    def story(prepare):
        settings = {"lr": 0.125, "eps": 1e-3, "weight_decay": 0.1, **options}
        optimizer = prepare(cls([weight(5, 7, dtype=dtype), weight((), dtype=dtype)], **settings))
        # Away from zero, where the unfused float16 optimizer is the wrong one: its squared gradient underflows.
        return stepped(optimizer, gradient=lambda p: torch.rand_like(p) + 1)

    assert compare(story, atol=atol, rtol=0) == [True]


def test_the_change_names_both_optimizers():
    optimizer = AdamW([weight(2)])
    same, change = fuse(optimizer, [], CPUAccelerator(), CPU)
    assert same is optimizer
    assert (change.subject, change.requested, change.used) == ("optimizer", "AdamW", "AdamW(fused=True)")


class OwnAdam(Adam):
    pass


class OwnTensor(torch.Tensor):
    pass


def twice():
    with pytest.warns(UserWarning, match="duplicate"):
        return Adam([weight(2)] * 2)


LEFT_ALONE = {
    "fused=False": lambda: Adam([weight(2)], fused=False),
    "fused=True": lambda: Adam([weight(2)], fused=True),
    "foreach=True": lambda: AdamW([weight(2)], foreach=True),
    "foreach=False": lambda: AdamW([weight(2)], foreach=False),
    "foreach in a group": lambda: Adam([{"params": [weight(2)]}, {"params": [weight(2)], "foreach": False}]),
    "subclass": lambda: OwnAdam([weight(2)]),
    "sgd": lambda: SGD([weight(2)], momentum=0.9),
    "lbfgs": lambda: torch.optim.LBFGS([weight(2)]),
    "complex": lambda: Adam([weight(2, dtype=torch.complex64)]),
    "integer": lambda: Adam([torch.ones(2, dtype=torch.int8)]),
    "strided slice": lambda: Adam([torch.randn(4, 6)[:, ::2].requires_grad_()]),
    "sparse parameter": lambda: Adam([torch.eye(2).to_sparse().requires_grad_()]),
    "tensor subclass": lambda: Adam([torch.nn.Parameter(torch.ones(2).as_subclass(OwnTensor))]),
    "other device": lambda: Adam([torch.ones(2, device="meta", requires_grad=True)]),
    "differentiable": lambda: Adam([weight(2)], differentiable=True),
    "tensor betas": lambda: Adam([weight(2)], betas=(torch.tensor(0.9), torch.tensor(0.99))),
    "listed twice": twice,
    "lazy": lambda: Adam(torch.nn.LazyLinear(2).parameters()),
}


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_left_alone(case):
    optimizer = LEFT_ALONE[case]()
    before = [group.get("fused") for group in (optimizer.defaults, *optimizer.param_groups)]
    assert fuse(optimizer, [], CPUAccelerator(), CPU) == (optimizer, None)
    assert [group.get("fused") for group in (optimizer.defaults, *optimizer.param_groups)] == before


def test_only_the_safe_groups_are_fused():
    def story(prepare):
        sliced = torch.randn(4, 6, dtype=torch.float64)[:, ::2].requires_grad_()
        return stepped(prepare(AdamW([{"params": [sliced]}, {"params": [weight(3)]}], lr=0.1)))

    assert compare(story) == [False, True]


@pytest.mark.parametrize("gradient", [transposed, lambda p: torch.randn(6, dtype=p.dtype).expand_as(p)])
def test_gradients_with_other_strides(gradient):
    def story(prepare):
        return stepped(stepped(prepare(AdamW([weight(4, 6)], lr=0.1))), gradient=gradient)

    assert compare(story) == [True]


@pytest.mark.parametrize("by_name", [False, True])
def test_gradients_made_by_a_closure(by_name):
    def story(prepare):
        parameter = weight(4, 6)
        optimizer = stepped(prepare(AdamW([parameter], lr=0.1)))

        def closure():
            parameter.grad = transposed(parameter)
            return 7.0

        assert (optimizer.step(closure=closure) if by_name else optimizer.step(closure)) == 7.0
        return optimizer

    assert compare(story) == [True]


def test_a_parameter_that_changes_its_layout_in_mid_run():
    def story(prepare):
        layer = torch.nn.Conv2d(3, 4, 2).double()
        optimizer = stepped(prepare(AdamW(layer.parameters(), lr=0.1)))
        layer.to(memory_format=torch.channels_last)
        return stepped(optimizer)

    assert compare(story) == [True]


def test_unfreezing():
    def story(prepare):
        late = weight(4, 6).requires_grad_(False)
        optimizer = stepped(prepare(AdamW([weight(3), late], lr=0.1)))
        late.requires_grad_()
        return stepped(optimizer)

    assert compare(story) == [True]


def test_groups_added_later(capsys):
    def story(prepare):
        optimizer = stepped(prepare(AdamW([weight(3)], lr=0.1)))
        optimizer.add_param_group({"params": weight(3)})
        optimizer.add_param_group({"params": torch.randn(4, 6, dtype=torch.float64)[:, ::2].requires_grad_()})
        optimizer.add_param_group({"params": weight(3, dtype=torch.complex128)})
        optimizer.add_param_group({"params": weight(3), "foreach": True})
        return stepped(optimizer)

    assert compare(story) == [True, True, False, False, False]
    assert capsys.readouterr().err.count("unfused") == 3


def test_a_sparse_gradient_gets_the_stock_error():
    table = torch.nn.Embedding(5, 3, sparse=True)
    optimizer = fused(Adam(table.parameters()))
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="SparseAdam"):
        optimizer.step()


def test_an_optimizer_that_has_stepped_already():
    assert compare(lambda prepare: stepped(prepare(stepped(Adam([weight(3)], lr=0.1))))) == [True]


@pytest.mark.parametrize("save", [fused, lambda optimizer: optimizer])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}], ids=str)
def test_state_moves_between_implementations_and_layouts(save, options):
    torch.manual_seed(0)
    first = weight(4, 6)
    source = stepped(save(AdamW([first], lr=0.1)))
    second = first.detach().t().contiguous().t().requires_grad_()
    target = fused(AdamW([second], lr=5.0, **options))
    before = {key: target.param_groups[0][key] for key in ("fused", "foreach")}
    load_portable_state(target, copy.deepcopy(portable_state(source)))
    assert {key: target.param_groups[0][key] for key in before} == before
    for optimizer in (source, target):
        torch.manual_seed(1)
        step(optimizer, gradient=lambda p: torch.empty_like(p).copy_(torch.randn(p.shape)))
    torch.testing.assert_close(second, first)


def test_torchs_own_load_cannot_bring_in_another_layout():
    def story(prepare):
        optimizer = stepped(prepare(AdamW([weight(4, 6)], lr=0.1)))
        state = copy.deepcopy(optimizer.state_dict())
        state["state"][0]["exp_avg"] = state["state"][0]["exp_avg"].t().contiguous().t()
        optimizer.load_state_dict(state)
        return stepped(optimizer)

    assert compare(story) == [True]


def test_portable_state_is_what_the_stock_optimizer_saves():
    torch.manual_seed(0)
    expected = stepped(AdamW([weight(3)])).state_dict()
    torch.manual_seed(0)
    optimizer = stepped(fused(AdamW([weight(3)])))
    state = portable_state(optimizer)
    assert state["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(state["state"], expected["state"])
    assert optimizer.param_groups[0]["fused"]


def test_a_state_with_other_groups_is_refused():
    state = portable_state(Adam([{"params": [weight(2)]}, {"params": [weight(2)]}]))
    with pytest.raises(ValueError, match="number of parameter groups"):
        load_portable_state(fused(Adam([weight(2)])), state)


def test_schedulers_follow_a_vendors_optimizer():
    class Vendor(CPUAccelerator):
        def substitute_optimizer(self, optimizer):
            return OwnAdam([dict(group) for group in optimizer.param_groups])

    stock, other = Adam([weight(2)], lr=1.0), SGD([weight(2)])
    stages = [lr_scheduler.ConstantLR(stock, 0.5), lr_scheduler.ExponentialLR(stock, 0.1)]
    schedulers = [lr_scheduler.SequentialLR(stock, stages, [2]), lr_scheduler.StepLR(other, 1)]
    optimizer, change = fuse(stock, schedulers, Vendor(), CPU)
    rates = []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(4):
            rates.append(optimizer.param_groups[0]["lr"])
            step(optimizer, times=1)
            schedulers[0].step()
    assert rates == pytest.approx([0.5, 0.5, 1.0, 0.1])
    assert change.used == "OwnAdam"
    assert schedulers[1].optimizer is other


def backward(optimizer):
    optimizer.zero_grad()
    sum(parameter.square().sum() for parameter in optimizer.param_groups[0]["params"]).backward()


def shrink_a_moment(optimizer, *_):
    next(iter(optimizer.state.values()))["exp_avg_sq"].data = torch.ones(2, 6, dtype=torch.float64)


def grow_the_parameter(optimizer):
    optimizer.param_groups[0]["params"][0].data = torch.ones(9, 6, dtype=torch.float64)  # The strides stay.


WRONG_SHAPES = {
    "load_state_dict": lambda optimizer: optimizer.load_state_dict(
        stepped(AdamW([weight(2, 6)], fused=True)).state_dict()
    ),
    "parameter": grow_the_parameter,
    "moment": shrink_a_moment,
    "later hook": lambda optimizer: optimizer.register_step_pre_hook(shrink_a_moment),
}


@pytest.mark.parametrize("case", WRONG_SHAPES)
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
@pytest.mark.parametrize("take_step", ["own", "fusion"])
def test_the_kernel_never_sees_a_moment_of_another_shape(case, options, take_step):
    parameter = torch.nn.Parameter(weight(4, 6))
    optimizer = stepped(fused(AdamW([parameter], **options)))
    WRONG_SHAPES[case](optimizer)
    backward(optimizer)
    before = parameter.clone()
    with pytest.raises(MisconfigurationException, match=r"Parameter 0 of AdamW's group 0 .* its exp_avg"):
        fusion.step(optimizer, {}) if take_step == "fusion" else optimizer.step()
    assert torch.equal(parameter, before)


def test_a_parameter_resized_with_its_state_trains_on():
    def story(prepare):
        optimizer = stepped(prepare(AdamW([weight(4, 6)], lr=0.1)))
        grow_the_parameter(optimizer)
        optimizer.state.clear()
        return stepped(optimizer)

    assert compare(story) == [True]


def test_a_moment_replaced_by_one_with_other_strides():
    def story(prepare):
        optimizer = stepped(prepare(AdamW([weight(4, 6)], lr=0.1)))
        (state,) = optimizer.state.values()
        state["exp_avg"] = state["exp_avg"].t().contiguous().t()
        return stepped(optimizer)

    assert compare(story) == [True]


def test_moments_of_another_dtype_are_refused_as_the_stock_optimizer_does():
    parameter = torch.nn.Parameter(weight(64, dtype=torch.float32))
    optimizer = stepped(fused(AdamW([parameter])))
    parameter.data = parameter.data.double()
    backward(optimizer)
    with pytest.raises(RuntimeError, match=r"(?i)float"):
        fusion.step(optimizer, {})


@pytest.mark.parametrize(
    "order",
    [
        "instance scheduler fuse",
        "scheduler instance fuse",
        "scheduler fuse step instance",
        "class fuse",
        "class scheduler fuse",
        "fuse step class",
        "fuse step base",
        "base scheduler fuse",
    ],
)
def test_a_patched_step_is_called(order, monkeypatch):
    Adam([weight(1)])  # torch wraps a class's `step` when it first builds one.
    if "step" in vars(AdamW):
        monkeypatch.delattr(AdamW, "step")
    optimizer, calls = AdamW([torch.nn.Parameter(weight(3))]), []

    def counted(original):
        @functools.wraps(original)
        def patch(*args, **kwargs):
            calls.append(None)
            return original(*args, **kwargs)

        return patch

    def patch_instance():
        own = vars(optimizer).get("step")
        optimizer.step = counted(own) if own else types.MethodType(counted(AdamW.step), optimizer)

    def take_steps():
        for _ in range(3):
            backward(optimizer)
            fusion.step(optimizer, {})

    actions = {
        "instance": patch_instance,
        "class": lambda: monkeypatch.setattr(AdamW, "step", counted(AdamW.step)),
        "base": lambda: monkeypatch.setattr(Adam, "step", counted(Adam.step)),
        "scheduler": lambda: lr_scheduler.StepLR(optimizer, 1),
        "fuse": lambda: fused(optimizer),
        "step": take_steps,
    }
    for action in [*order.split(), "step"]:
        actions[action]()
    assert len(calls) == 3


@pytest.mark.parametrize("scheduled", [False, True])
def test_an_unwatched_step_goes_straight_to_the_kernel(scheduled, monkeypatch):
    optimizer = AdamW([torch.nn.Parameter(weight(3))])
    if scheduled:
        lr_scheduler.StepLR(optimizer, 1)
    stepped(fused(optimizer), times=1)
    monkeypatch.setitem(inspect.unwrap(Adam.step).__globals__, "adam", None)  # What torch's `step` calls.
    fusion.step(optimizer, {})
    assert [state["step"] for state in optimizer.state.values()] == [2]


def test_a_vendors_optimizer_does_not_replace_a_patched_one():
    class Vendor(CPUAccelerator):
        def substitute_optimizer(self, optimizer):
            return OwnAdam(optimizer.param_groups)

    optimizer = SGD([weight(2)])
    assert type(fuse(optimizer, [], Vendor(), CPU)[0]) is OwnAdam
    optimizer.step = functools.partial(optimizer.step)
    assert fuse(optimizer, [], Vendor(), CPU) == (optimizer, None)
