"""Optimizers that call their closure in ways of their own, and backward passes that the user's code makes."""

from functools import wraps

import pytest
import torch

from accel.utilities import MisconfigurationException
from tests.toys import Regression, assert_same_weights, fitted, loader, plain_fit


class Sharpness(torch.optim.Optimizer):
    """Climbs along the gradient that is there, through `.data`, and descends by the gradient that it finds on top."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        weights = self.param_groups[0]["params"]
        climbs = [0.3 * weight.grad for weight in weights]
        for weight, climb in zip(weights, climbs, strict=True):
            weight.data.add_(climb)
        self.forget(weights)
        closure()
        for weight, climb in zip(weights, climbs, strict=True):
            weight.data.sub_(climb + 0.1 * weight.grad)

    def forget(self, weights):
        for weight in weights:
            weight.grad = None


class Forgetless(Sharpness):
    """Relies on its closure to clear the gradients."""

    def forget(self, weights):
        pass


class Passing(Sharpness):
    def step(self, *args, **kwargs):
        return super().step(*args, **kwargs)


def patched(parameters):
    optimizer = torch.optim.SGD(parameters)
    optimizer.step = wraps(optimizer.step)(lambda closure=None: Sharpness.step(optimizer, closure))
    optimizer.forget = lambda weights: None
    return optimizer


class Clipping(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)

    def step(self, *args, **kwargs):
        self.clip(self.param_groups[0]["params"])
        return super().step(*args, **kwargs)

    def clip(self, weights):
        torch.nn.utils.clip_grad_norm_(weights, 0.01)


class ClippingByHand(Clipping):
    def clip(self, weights):
        total = torch.zeros(())
        for weight in weights:
            total += weight.grad.norm()
        weights[0].grad.data.div_(total)
        weights[1].grad = weights[1].grad / total


class Deaf(torch.optim.SGD):
    def step(self, closure=None):
        super().step()


def plain_sharpness(model, loss_of, batches=None):
    optimizer = Sharpness(model.parameters())
    for batch in batches or loader():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step(lambda batch=batch: loss_of(model, batch).backward())
    return model


class ByHand(Regression):
    automatic_optimization = False

    def training_step(self, batch):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))

        if isinstance(self.optimizers(), Sharpness):
            closure()
        self.optimizers().step(closure)


@pytest.mark.parametrize("optimizer", [Sharpness, Forgetless])
@pytest.mark.parametrize(("kind", "accumulate"), [(Regression, 1), (Regression, 2), (ByHand, 1)])
def test_an_optimizer_that_moves_the_weights_gets_new_gradients(optimizer, kind, accumulate):
    actual = fitted(kind(optimizer), loader(37, 8 // accumulate), accumulate_grad_batches=accumulate)
    assert_same_weights(actual, plain_sharpness(Regression(), Regression.loss), 1e-6)


@pytest.mark.parametrize("kind", [Clipping, ClippingByHand])
def test_what_a_step_does_to_the_gradients_outlasts_its_closure(kind):
    expected = Regression()
    optimizer = kind(expected.parameters())
    for batch in loader():
        optimizer.zero_grad()
        expected.loss(batch).backward()
        optimizer.step()
    assert_same_weights(fitted(Regression(kind), loader()), expected)


@pytest.mark.parametrize("optimizer", [Passing, patched])
def test_a_wrapped_or_patched_step_gets_its_closure(optimizer):
    assert_same_weights(fitted(Regression(optimizer), loader()), plain_sharpness(Regression(), Regression.loss), 1e-6)


def test_it_is_refused_under_a_loss_scaler():
    with pytest.raises(MisconfigurationException, match="bf16-mixed"):
        fitted(Regression(Sharpness), loader(64), precision=16)


def test_a_closure_runs_once_for_an_optimizer_that_calls_it_first_or_never():
    class Calling(torch.optim.SGD):
        def step(self, closure=None):
            closure()
            super().step()

    for optimizer in (Calling, Deaf):
        for kind in (Regression, ByHand):
            expected = plain_fit(Regression(lambda p: torch.optim.SGD(p, 0.1), torch.nn.Dropout), loader())
            actual = fitted(kind(lambda p, optimizer=optimizer: optimizer(p, 0.1), torch.nn.Dropout), loader())
            assert_same_weights(actual, expected)


class Probing(Regression):
    def training_step(self, batch):
        self.loss(batch).backward()
        return self.loss(batch)


def test_a_backward_pass_inside_an_automatic_step_is_reported_or_refused():
    with pytest.warns(UserWarning, match="cleared before the step"):
        assert_same_weights(fitted(Probing(), loader()), plain_fit(Regression(), loader()))
    with pytest.raises(MisconfigurationException, match=r"torch\.autograd\.grad"):
        fitted(Probing(), loader(), accumulate_grad_batches=2)


def test_a_plain_backward_pass_would_miss_the_loss_scaler():
    class Careless(ByHand):
        def training_step(self, batch):
            self.loss(batch).backward()

    with pytest.raises(MisconfigurationException, match="manual_backward"):
        fitted(Careless(), loader(), precision=16)
