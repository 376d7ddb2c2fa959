"""The Engine on the simulated devices and on XLA's real runtime."""

import pytest

from tests.strategies import runner

PROGRAM = """
import sys, torch, accel
from tests.engine.loops import adamw, engine, network, plain, resumable, train
from tests.toys import assert_same_weights, loader

name, devices = sys.argv[1], int(sys.argv[2])
if name != "xla":
    accel.simulate(name, devices)

def started(**arguments):
    fabric = engine(accelerator=name, devices=devices, **arguments)
    fabric.launch()
    return fabric

def on_host(state):
    return {key: value.cpu() for key, value in state.items()}

with started().init_module():
    assert torch.nn.Linear(1, 1).weight.device.type != "cpu"
actual = train(started(), network(), loader(), clip=0.3)
assert next(actual.parameters()).device.type != "cpu"
assert_same_weights(on_host(actual.state_dict()), plain(network(), loader(37, 8 * devices), clip=0.3), 1e-5)
run = lambda **options: resumable(started(precision="bf16-mixed"), loader(19, 4, shuffle=True), **options)
expected = run()
run(save_at=2)
assert_same_weights(on_host(run(load="at.ckpt")), on_host(expected))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "devices"), [("cuda", 2), ("hpu", 2), ("xpu", 1), ("mps", 1)])
def test_simulated(name, devices):
    result = runner.run(["-c", PROGRAM, name, devices])
    assert result.status == 0, result.output


@pytest.mark.xla
@pytest.mark.parametrize("devices", [1, 2])
def test_xla(devices):
    result = runner.run(["-c", PROGRAM, "xla", devices], {"CPU_NUM_DEVICES": devices})
    assert result.status == 0, result.output
