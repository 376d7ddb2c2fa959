import copy
import importlib.util
import io
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import accel
from accel.accelerators import CPUAccelerator
from accel.errors import MisconfigurationException
from tests.migration.helpers import python


class NoHalves(CPUAccelerator):
    """Hardware that accel has never heard of."""

    steps = 0

    def dtype_substitute(self, dtype, device):
        return (torch.bfloat16, "no float16") if dtype == torch.float16 else None

    def mark_step(self):
        self.steps += 1


def everything():
    modules = {
        name: module for name, module in sys.modules.items() if name.startswith(("torch", "multiproc", "thread"))
    }
    found = {(name, "__class__"): type(module) for name, module in modules.items()}
    for name, module in modules.items():
        for key, value in list(getattr(module, "__dict__", {}).items()):
            if issubclass(type(value), type):
                found |= {(name, key, member): thing for member, thing in vars(value).items() if callable(thing)}
            if callable(value):
                found[name, key] = value
    return found


def test_leaving_restores_everything_even_after_an_error():
    with accel.migrate("cpu"), torch.device("meta"):  # The first time imports modules.
        pass
    before = everything()
    with pytest.raises(KeyError), accel.migrate(NoHalves()):
        from torch.cuda import is_available

        torch.set_default_device("meta")
        torch.set_default_dtype(torch.float64)
        assert is_available() and importlib.util.find_spec("apex")
        raise KeyError
    after = everything()
    assert [key for key in before.keys() | after.keys() if before.get(key) is not after.get(key)] == []
    assert is_available() == torch.cuda.is_available() == (torch.cuda.device_count() > 0)
    assert torch.ones(1).half().dtype == torch.float16
    assert (torch.ones(1).device.type, torch.ones(1).dtype) == ("cpu", torch.float32)
    assert not torch.overrides._get_current_function_mode_stack() and torch.get_default_device().type == "cpu"
    assert torch.device("cuda") != torch.device("cuda:0") and hash(torch.device("cpu")) == hash(torch.device("cpu"))
    assert not {"apex", "apex.amp", "pynvml"} & set(sys.modules)


def test_devices_compare_by_card_and_hash_as_on_cuda():
    any_card, first = torch.device("cuda"), torch.device("cuda:0")
    earlier = {any_card: "any", first: "first"}
    with accel.migrate("cpu"):
        sent = torch.ones(1).to(any_card).device
        assert sent == any_card and earlier[sent] == "first"
        inside = {any_card: "any", sent: "first"}
    assert inside == earlier and sent != any_card
    with pytest.raises(TypeError, match="immutable"):
        torch.device.__eq__ = None


def test_another_layout_of_types_is_announced(monkeypatch):
    said = []
    monkeypatch.setattr("accel.migration.devices._WORDS_BEFORE_FLAGS", 18)
    monkeypatch.setattr("accel.migration.devices.notice", said.append)
    with accel.migrate("cpu"):
        assert torch.ones(1).cuda().device == torch.device("cuda:0") != torch.device("cuda")
    assert len(said) == 1 and "cannot change how devices compare" in said[0]


def test_importing_patches_nothing():
    code = "import torch, sys; from accel import migrate; print(type(torch.cuda) is type(sys), 'apex' in sys.modules)"
    assert python("-c", f"{code}; print(torch.ones(1).is_cuda)").stdout.split() == ["True", "False", "False"]


def test_substitutes_and_steps_come_from_the_accelerator():
    accelerator = NoHalves()
    with accel.migrate(accelerator):
        weight = torch.ones(2, device="cuda", dtype=torch.float16, requires_grad=True)
        assert weight.dtype == torch.bfloat16 and not torch.amp.GradScaler().is_enabled()
        checkpoint(torch.sum, weight, use_reentrant=True).backward()
        assert accelerator.steps == 1
        torch.optim.SGD([weight], lr=1).step()
        assert accelerator.steps == 2


def test_float16_data_that_exists_is_never_reread_as_bfloat16():
    x, file = torch.tensor([1.5], dtype=torch.float16), io.BytesIO()
    torch.save(x, file)
    with accel.migrate(NoHalves()):
        copies = torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(x), x.view(torch.int16).view(dtype=torch.half)
        assert [value.item() for value in copies] == [1.5] * 3


def test_the_report_has_the_line_the_count_and_the_outcome(capsys):
    with accel.migrate(NoHalves(), log="logs/rules.log"):
        for _ in range(3):
            line = sys._getframe().f_lineno + 1
            nn.Linear(1, 1, bias=False, device="cuda:1", dtype=torch.half)
        torch.ones(1).to("cpu").float()
    report = capsys.readouterr().err
    assert report.splitlines()[1:] == [
        f"  {__file__}:{line}: torch.empty x3, matched: cuda:1 -> cpu, float16 -> bfloat16"
    ]
    assert Path("logs/rules.log").read_text() == report


def test_a_log_that_cannot_be_written_stops_the_run_before_it_starts():
    with pytest.raises(MisconfigurationException, match="Cannot write the log"), accel.migrate("cpu", log="."):
        pytest.fail("the block ran")


def test_a_target_that_is_not_there_is_refused():
    with pytest.raises(MisconfigurationException, match="Did you mean 'hpu'"), accel.migrate("hpuu"):
        pass
    if not accel.accelerators.HPUAccelerator.is_available():
        with pytest.raises(MisconfigurationException, match="not available"), accel.migrate("hpu"):
            pass


def test_blocks_nest_and_report_once(capsys):
    with accel.migrate("cpu"):
        with accel.migrate():
            torch.ones(1).cuda()
        assert torch.ones(1).cuda().is_cuda
    assert capsys.readouterr().err.count("Migration to") == 1


def test_a_call_without_a_rule_is_named():
    with accel.migrate("cpu"):
        for call in (
            "torch.cuda.power_draw",
            "torch.cuda.MemPool",
            "torch.cuda.nccl.unique_id",
            "torch.cuda.FloatStorage",
        ):
            with pytest.raises(NotImplementedError, match=f"no rule that carries {call} to cpu"):
                eval(call)()
        with pytest.raises(NotImplementedError, match=r"torch\.cuda\.get_allocator_backend"):
            torch.cuda.memory.get_allocator_backend()


def test_a_script_may_patch_torch_cuda_itself():
    with accel.migrate("cpu"):
        ours = torch.cuda.is_available
        torch.cuda.is_available = lambda: "mine"
        assert torch.cuda.is_available() == "mine"
        torch.cuda.is_available = ours
        assert torch.cuda.is_available() is True
    assert torch.cuda.is_available is not ours


def test_a_scaler_behind_a_test_of_the_device_saves_small_gradients():
    with accel.migrate("cpu"):
        device = torch.device("cuda")
        layer, scaler = nn.Linear(8, 8).to(device), torch.amp.GradScaler(enabled=device.type == "cuda")
        with torch.autocast(layer.weight.device.type):
            output = layer(torch.ones(4, 8, device=device))
        scaler.scale(output.float().sum() * 1e-8).backward()
    assert output.dtype == torch.float16 and layer.weight.grad.count_nonzero() == 64


def half_on_gpu(_=None):
    return str(torch.ones(1, device="cuda").half().dtype)


def test_threads_are_covered_until_the_block_ends():
    with ThreadPoolExecutor(1) as pool:
        with accel.migrate(NoHalves()):
            assert pool.submit(half_on_gpu).result() == "torch.bfloat16"
        assert pool.submit(lambda: torch.ones(1).half().dtype).result() == torch.float16


def test_a_timer_thread_is_covered_too():
    seen = []
    with accel.migrate(NoHalves()):
        timer = threading.Timer(0, lambda: seen.append(half_on_gpu()))
        timer.start()
        timer.join()
    assert seen == ["torch.bfloat16"]


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=pytest.mark.slow) for m in ("spawn", "forkserver"))]
)
def test_loader_workers_are_covered_and_counted(method, capsys):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"no {method} here")
    with accel.migrate(NoHalves()):
        half_on_gpu()
        loader = DataLoader(range(2), collate_fn=half_on_gpu, num_workers=1, multiprocessing_context=method)
        assert list(loader) == ["torch.bfloat16"] * 2
    assert "torch.Tensor.half x3" in capsys.readouterr().err


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_and_hooks_are_covered(reentrant):
    def block(x):
        with torch.autocast("cuda"):
            return (x.cuda() @ torch.full((2, 2), 3.0, device="cuda")).half().square()

    with accel.migrate(NoHalves()):
        x = torch.ones(1, 2, requires_grad=True)
        x.register_hook(lambda gradient: gradient + torch.ones(1, device="cuda"))
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    assert x.grad.tolist() == [[73, 73]]


def test_a_replayed_graph_trains_as_eager_steps_do():
    def run(graphed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Linear(4, 1)).cuda()
        optimizer, batches, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(3, 5, 3), torch.zeros(5, 3)

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        graph = torch.cuda.CUDAGraph()
        if graphed:
            with torch.cuda.graph(graph):
                step()
        for batch in batches:
            x.copy_(batch)
            graph.replay() if graphed else step()
        return model.state_dict()

    with accel.migrate("cpu"):
        torch.testing.assert_close(run(graphed=True), run(graphed=False))


def by_device(x, device):
    with torch.autocast(x.device.type, enabled=False):
        return x + torch.ones(1, device=x.device) if x.is_cuda and x.device.type == "cuda" and x.device == device else x


@pytest.mark.slow
def test_compiled_code_is_migrated():
    def function(x):
        x = x.cuda() + torch.arange(2, device="cuda").to("cuda:0", torch.float32)
        with torch.autocast("cuda"):
            y = x @ torch.eye(2, device=torch.device("cuda"))
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            return y, x.half()
        return None

    with accel.migrate(NoHalves()):
        compiled = torch.compile(function, backend="aot_eager")
        for _ in range(3):
            assert [(y.dtype, y.tolist()) for y in compiled(torch.ones(1, 2))] == [(torch.bfloat16, [[1, 2]])] * 2
        branch = torch.compile(by_device, backend="aot_eager", fullgraph=True)
        assert branch(torch.ones(1), torch.device("cuda")).tolist() == [2]
        whole = torch.compile(nn.Linear(2, 2), backend="aot_eager", fullgraph=True)
        whole(torch.ones(2)).sum().backward()
    torch.compiler.reset()


class CudaModule(accel.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(self.layer.weight)

    def training_step(self, batch):
        assert self.device.type == "cuda" and batch.device == self.device
        self.seen = batch.cuda().half().dtype
        return (self.layer(batch.cuda()) - torch.ones(1, device="cuda")).square().mean()

    def configure_optimizers(self):
        import apex

        return apex.optimizers.FusedAdam(self.parameters(), lr=0.1)


def test_the_trainer_migrates_a_module(capsys):
    model = CudaModule()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    accel.Trainer(accelerator=NoHalves(), migrate=True, max_steps=1, **quiet).fit(model, DataLoader(torch.ones(4, 1)))
    assert (model.seen, model.layer.weight.item()) == (torch.bfloat16, pytest.approx(0.1))
    fired = [line.split()[1] for line in capsys.readouterr().err.splitlines() if line.startswith(f"  {__file__}")]
    assert "apex.optimizers.FusedAdam" in fired and "torch.Tensor.cuda" in fired
    assert not torch.ones(1).is_cuda
