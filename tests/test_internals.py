"""accel with and without each private torch API. Run as a script, this file hides them one by one."""

import multiprocessing
import os
import sys
from collections import OrderedDict
from importlib import import_module

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

PRIVATE = [
    "torch:_foreach_add_",
    "torch:_fused_adam_",
    "torch:_fused_adamw_",
    "torch._C:_get_privateuse1_backend_name",
    "torch._C:_AutoDispatchBelowAutograd",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_are_functorch_transforms_active",
    "torch.autograd:_engine_run_backward",
    "torch.autograd:_profiler_enabled",
    "torch.autograd:Variable._execution_engine",
    "torch.optim.optimizer:_global_optimizer_pre_hooks",
    "torch.optim.optimizer:_global_optimizer_post_hooks",
    "torch.optim:Optimizer._optimizer_step_pre_hooks",
    "torch.optim:Optimizer._optimizer_step_post_hooks",
    "torch:Tensor._version",
    "torch.nn:Module._modules",
    "torch.nn:Module._non_persistent_buffers_set",
    "torch.nn:Module._apply",
]


def hide(api):
    """Make an attribute missing for accel's code. torch's own code still finds it."""
    module, _, path = api.partition(":")
    *classes, name = path.split(".")
    owner = getattr(import_module(module), classes[0]) if classes else import_module(module)

    def refuse_accel():
        caller = sys._getframe(2)
        # An override that calls `super()` would itself never be called by a torch without the method.
        if caller.f_globals["__name__"].startswith("accel.") and caller.f_code.co_name != name:
            raise AttributeError(name)

    if not classes:

        class Without(type(owner)):
            def __getattribute__(self, key):
                if key == name:
                    refuse_accel()
                return super().__getattribute__(key)

        owner.__class__ = Without
        return
    original = next((vars(base)[name] for base in owner.__mro__ if name in vars(base)), None)

    class Hidden:
        def __get__(self, instance, kind):
            refuse_accel()
            if original is None:
                return self if instance is None else vars(instance)[name]
            return original.__get__(instance, kind) if hasattr(original, "__get__") else original

        def __set__(self, instance, value):
            vars(instance)[name] = value

    setattr(owner, name, Hidden())


def check_answers():
    """What holds with the API and without it."""
    from accel import internals

    layer = nn.BatchNorm1d(2)
    layer.register_buffer("scratch", torch.ones(1), persistent=False)
    layer.child = nn.BatchNorm1d(2)
    assert list(internals.persistent_buffers(layer)) == ["running_mean", "running_var", "num_batches_tracked"]
    assert internals.child_modules(layer) == {"child": layer.child}
    internals.convert_tensors(layer, lambda tensor: tensor.double())
    assert {tensor.dtype for tensor in (layer.scratch, *layer.state_dict().values())} == {torch.float64}
    assert internals.uncompiled(layer) == (layer, None)
    assert internals.uncompiled(torch.compile(layer, backend="eager"))[0] is layer
    assert internals.custom_backend_name() == "privateuseone"

    tensor = torch.ones(2)
    before = internals.version(tensor)
    assert before is None or internals.version(tensor.add_(1)) > before

    with internals.without_autograd():
        tensor.add_(1)
    assert before is None or internals.version(tensor) > before + 1

    leaf, queued, ran = torch.ones(1, requires_grad=True), [], []
    leaf.register_hook(lambda _: queued.append(internals.after_backward(lambda: ran.append(leaf.grad.item()))))
    (leaf * 2).backward()
    assert ran == ([2] if queued == [True] else [])
    return queued == [True]


def train_without(api):
    assert "accel" not in sys.modules
    hide(api)
    from tests import toys

    check_answers()
    options = {"precision": "64-true", "accumulate_grad_batches": 2}
    for epochs, path in ((1, None), (2, "stopped.ckpt")):
        model = toys.Regression(torch.optim.AdamW)
        model.register_buffer("phase", torch.tensor([1j]))
        trainer = toys.trainer(max_epochs=epochs, **options)
        trainer.fit(model, toys.loader(32), ckpt_path=path)
        trainer.save_checkpoint("stopped.ckpt")
    expected = toys.Regression(torch.optim.AdamW).double()
    toys.plain_fit(expected, [[part.double() for part in batch] for batch in toys.loader(32, 16)], epochs=2)
    toys.assert_same_weights(model.net, expected.net, tolerance=1e-9)
    assert model.phase.item() == 1j


@pytest.mark.skipif(not hasattr(os, "fork"), reason="each API is hidden in a forked process")
def test_training_goes_on_without_each_private_api():
    from tests.accelerators.substitution import run_python

    run_python("-m", "tests.test_internals")


def test_this_torch_needs_no_fall_back():
    from accel import internals

    assert check_answers()
    assert internals.version(torch.ones(1)) == 0
    assert internals.step_observers(torch.optim.SGD([nn.Parameter(torch.ones(1))])) == 0
    assert internals.fused_adam_kernels() is not None


def test_what_cannot_be_known_gets_the_cautious_answer():
    from accel import internals

    with torch.inference_mode():
        assert internals.version(torch.ones(1)) is None
    assert not internals.after_backward(print)


@pytest.mark.parametrize("renamed", [False, True])
def test_stop_workers_ends_persistent_workers(renamed):
    from accel import internals

    others = set(multiprocessing.active_children())
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert len(list(loader)) == 2
    (worker,) = set(multiprocessing.active_children()) - others
    if renamed:
        vars(loader)["_kept"] = vars(loader).pop("_iterator")
    internals.stop_workers(loader)
    assert not worker.is_alive()


def test_layer_versions_travel_with_a_state_dict():
    from accel import internals

    state = nn.BatchNorm1d(2).state_dict()
    twin = OrderedDict(state)
    assert internals.state_dict_metadata(twin) is None
    internals.set_state_dict_metadata(twin, internals.state_dict_metadata(state))
    assert internals.state_dict_metadata(twin) == {"": {"version": 2}}


if __name__ == "__main__":
    import_module("torch._dynamo")  # Once for all the processes: it takes seconds.
    failed = []
    for api in PRIVATE:
        process = multiprocessing.get_context("fork").Process(target=train_without, args=(api,), name=api)
        process.start()
        process.join()
        if process.exitcode:
            failed.append(api)
    sys.exit(f"accel fails without {failed}" if failed else 0)
