"""The Plan: how a run will use the hardware, decided from what was asked and what is there."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from accel import internals
from accel.accelerators import Accelerator
from accel.accelerators import registry as accelerators
from accel.distributed.cluster import Cluster, check_cluster, count_nodes, detect_cluster
from accel.engine.optimizers import searches
from accel.engine.precision import dtype_of, parse_precision, with_dtype
from accel.errors import MisconfigurationException, if_lightnings
from accel.notices import Change
from accel.strategies import SingleDeviceStrategy, Strategy
from accel.strategies import registry as strategies


@dataclass(frozen=True)
class Plan:
    """How a run will use the hardware, and what it uses in place of what was asked."""

    accelerator: str
    devices: tuple[str, ...]
    """One entry for each device used on this node."""
    strategy: str
    backend: str | None
    precision: str
    changes: tuple[Change, ...]
    num_nodes: int
    loss_scaling: bool
    compile_backend: str | None
    simulated: bool
    settings: tuple[str, ...] = ()
    """What the accelerator changes for the whole process, and a simulation that goes unused."""

    def as_dict(self) -> dict[str, Any]:
        changes = [asdict(change) for change in self.changes]
        return {**vars(self), "devices": list(self.devices), "changes": changes, "settings": list(self.settings)}

    @property
    def _headline(self) -> str:
        nodes = f" on each of {self.num_nodes} nodes" if self.num_nodes > 1 else ""
        parts = [
            f"{len(self.devices)} x {self.accelerator}{' (simulated)' if self.simulated else ''}{nodes}",
            f"strategy {self.strategy}" + (f" over {self.backend}" if self.backend else ""),
            f"precision {self.precision}" + (" with loss scaling" if self.loss_scaling else ""),
        ]
        return ", ".join(parts + ([f"compiled with {self.compile_backend}"] if self.compile_backend else []))

    def __str__(self) -> str:
        return "\n".join([f"Plan: {self._headline}", *(f"  {line}" for line in (*self.settings, *self.changes))])


def make_plan(
    accelerator: str | Accelerator = "auto",
    devices: Any = "auto",
    strategy: str | Strategy = "auto",
    precision: str | int | None = None,
    num_nodes: int | str = 1,
    compile: bool | Literal["step"] = False,
) -> tuple[Plan, Strategy]:
    """Decide from the accelerator's answers alone: this builds no model, starts no process and moves no tensor."""
    num_nodes = count_nodes(num_nodes)
    if not isinstance(compile, bool) and compile != "step":
        raise MisconfigurationException(
            f"compile is False, True (the forward pass) or 'step' (with backward and the update), not {compile!r}."
        )
    changes: list[Change] = []
    hardware = accelerators.stand_in_for(accelerator) or accelerators.resolve(accelerator)
    if accelerators.stand_in_for(accelerator) and accelerator != "auto":
        asked = accelerator if isinstance(accelerator, str) else accelerator.name()
        changes.append(Change("accelerator", asked, hardware.name(), "the program is being migrated"))
        devices = "auto" if str(devices) == "-1" else devices  # All GPUs are not all cores.
    cluster = detect_cluster()
    parsed, chosen = _choose_devices(hardware, devices, cluster)
    splitter = _choose_strategy(strategy, hardware, len(chosen) * num_nodes, changes)
    if cluster is not None and not splitter.single_process:
        check_cluster(cluster, len(chosen), num_nodes)
    elif cluster is not None and cluster.launcher != "accel":
        check_cluster(cluster, 1, num_nodes)
    splitter.assign_devices(hardware, parsed, chosen, num_nodes, cluster)

    device = splitter.root_device
    requested = parse_precision(precision)
    name = choose_precision(requested, hardware, device, changes)
    splitter.assign_precision(name)
    if compile == "step" and (obstacle := hardware.compile_obstacle(device)):
        changes.append(Change("compile", "step", "nothing", obstacle))
        compile = False
    elif compile == "step" and (obstacle := _whole_step_obstacle(splitter, name)):
        changes.append(forward_only(obstacle))
    if compile and hardware.compile_backend != Accelerator.compile_backend:
        reason = f"the compile backend for {hardware.name()}"
        changes.append(Change("compile", Accelerator.compile_backend, hardware.compile_backend, reason))
    settings = hardware.process_settings()
    if unused := accelerators.unused_simulation(hardware):
        settings = [f"the simulated {unused} is not used; to rehearse on it, set accelerator to 'auto'", *settings]
    plan = Plan(
        accelerator=hardware.name(),
        devices=tuple(map(str, chosen)),
        strategy=strategies.name_of(splitter),
        backend=splitter.process_group_backend,
        precision=name,
        changes=tuple(changes),
        num_nodes=num_nodes,
        loss_scaling=name == "16-mixed",
        compile_backend=hardware.compile_backend if compile else None,
        simulated=hardware.simulated,
        settings=tuple(settings),
    )
    return plan, splitter


def check_optimizers(optimizers: list[Optimizer], strategy: Strategy, loss_scaling: bool) -> None:
    """The one refusal that `make_plan` cannot give, since optimizers are built on the placed module's parameters."""
    obstacles = {}
    if strategy.sharded:
        obstacles[f"the {strategies.name_of(strategy)} strategy"] = "strategy='ddp'"
    if loss_scaling:
        obstacles["the loss scaler of 16-mixed"] = "precision='bf16-mixed' or '32-true'"
    if obstacles and (optimizer := next(filter(searches, optimizers), None)):
        raise MisconfigurationException(
            f"The Plan cannot run {type(optimizer).__name__}, which evaluates the loss again inside its step, with "
            f"{' or '.join(obstacles)}. Use {', and '.join(obstacles.values())}."
        )


def forward_only(reason: str) -> Change:
    """What `compile="step"` becomes where it does what `compile=True` does."""
    return Change("compile", "step", "forward and backward, each by itself", reason)


def _whole_step_obstacle(strategy: Strategy, precision: str) -> str | None:
    if type(strategy) is not SingleDeviceStrategy:
        return f"the {strategies.name_of(strategy)} strategy takes part in the backward pass"
    if precision == "16-mixed":
        return "the loss scaler decides between the backward pass and the update; bf16-mixed needs none"
    if not internals.traces_backward():
        return f"torch {torch.__version__} cannot trace a backward pass; 2.13 can"
    return None


def _choose_devices(hardware: Accelerator, devices: Any, cluster: Cluster | None) -> tuple[Any, list[torch.device]]:
    launched = cluster.local_world_size if cluster and cluster.launcher != "accel" else 0
    if isinstance(devices, str) and devices.strip().lower() == "auto":
        devices = launched or hardware.default_device_count()
    if cluster and launched > 1 and str(devices) == str(launched):
        # A scheduler can show each process only some of the node's devices, numbered from 0. torchrun shows all or one.
        visible = hardware.auto_device_count()
        if visible == 1 or (1 < visible < launched and cluster.launcher != "torchrun"):
            parsed = hardware.parse_devices(visible)
            own = hardware.get_parallel_devices(parsed)
            turns = [rank % visible for rank in range(launched)]
            indices = [parsed[turn] for turn in turns] if isinstance(parsed, list) else None
            return indices, [torch.device(own[turn]) for turn in turns]
    parsed = hardware.parse_devices(devices)
    chosen = hardware.get_parallel_devices(parsed)
    if not chosen:
        raise MisconfigurationException(f"devices={devices!r} selects no {hardware.name()} device.")
    return parsed, [torch.device(device) for device in chosen]


def _choose_strategy(request: str | Strategy, hardware: Accelerator, count: int, changes: list[Change]) -> Strategy:
    own = hardware.distributed_strategy
    if isinstance(request, str):
        name = request.strip().lower()
        if name == "auto":
            name = (own or "ddp") if count > 1 else "single_device"
        elif name in strategies.DDP_NAMES and own not in (None, "ddp"):
            changes.append(Change("strategy", name, own, f"the data-parallel strategy for {hardware.name()}"))
            name = own
        request = strategies.lookup(name)()
    elif not isinstance(request, Strategy):
        raise MisconfigurationException(
            f"strategy is a name or an accel Strategy, not {request!r}.{if_lightnings(request)}"
        )
    if obstacle := request.obstacle(hardware, count):
        raise MisconfigurationException(
            f"The {strategies.name_of(request)} strategy cannot run on {count} x {hardware.name()}: {obstacle}"
        )
    return request


def choose_precision(requested: str, hardware: Accelerator, device: torch.device, changes: list[Change]) -> str:
    name = requested
    if name == "auto":
        name = hardware.fastest_precision(device)
        changes.append(Change("precision", "auto", name, f"the fastest safe choice on this {hardware.name()}"))
    tried = {torch.float32}  # Every device has it, and asking could start a driver.
    while (dtype := dtype_of(name)) not in tried and (substitute := hardware.dtype_substitute(dtype, device)):
        tried.add(dtype)
        changes.append(Change("precision", name, name := with_dtype(name, substitute[0]), substitute[1]))
    if name == "16-mixed" and (obstacle := hardware.loss_scaling_obstacle(device)):
        # Unscaled float16 gradients underflow without a word, so take a dtype that needs no scaler.
        name = "32-true" if hardware.dtype_substitute(torch.bfloat16, device) else "bf16-mixed"
        changes.append(Change("precision", "16-mixed", name, f"float16 needs a loss scaler, but {obstacle}"))
    return name
