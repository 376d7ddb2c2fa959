"""Who started this process, and its place among the ranks, read from the environment."""

import os
import re
import socket
import struct
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from accel.errors import MisconfigurationException

_MPI_VARIABLES = (  # Rank, world size, local rank, local size.
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI.
)
PROGRAM = "the program's own process group"
_SHELL_JOB_NAMES = ("bash", "zsh", "sh", "interactive")
_FIRST_RESERVED_STEP = 0xFFFFFFF0  # SLURM numbers its batch, extern and interactive steps above this.
_SIZE_OPTIONS = {
    "torchrun": "torchrun --nnodes={nodes} --nproc-per-node={devices}",
    "slurm": "srun --nodes={nodes} --ntasks-per-node={devices}",
    "mpi": "mpirun -n {world}, {devices} on each node",
    "ray": "ScalingConfig(num_workers={world}), {devices} on each node",
    "environment": "WORLD_SIZE={world} LOCAL_WORLD_SIZE={devices}",
}


@dataclass(frozen=True)
class Cluster:
    launcher: str
    """One of "accel", "torchrun", "slurm", "mpi", "ray", "environment" for any other's variables, or `PROGRAM`."""
    rank: int
    local_rank: int
    node_rank: int
    world_size: int
    local_world_size: int
    """0 for `PROGRAM`, which tells nothing of nodes."""

    def variables(self) -> dict[str, str]:
        """This place under torchrun's names, which other libraries read too."""
        return {
            "ACCEL_LAUNCHER": self.launcher,
            "RANK": str(self.rank),
            # torchrun's own stays: with --virtual-local-rank it is the index of the one card that the process sees.
            **({} if self.launcher == "torchrun" else {"LOCAL_RANK": str(self.local_rank)}),
            "GROUP_RANK": str(self.node_rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),
        }


def detect_cluster(environ: Mapping[str, str] = os.environ) -> Cluster | None:
    """This process's place, or None where no launcher started it."""
    if environ.get("ACCEL_RANK_PID", str(os.getpid())) != str(os.getpid()):
        return None  # A program that a rank started inherits the variables, but is no rank.
    # The innermost launcher wins: torchrun and mpirun both run inside SLURM jobs.
    cluster = _from_torch_variables(environ) or _from_mpi(environ) or _from_slurm(environ)
    if cluster and not (
        cluster.rank < cluster.world_size and cluster.local_rank < cluster.local_world_size <= cluster.world_size
    ):
        raise MisconfigurationException(
            f"The launcher's variables ({cluster.launcher}) do not fit together: rank {cluster.rank} of "
            f"{cluster.world_size}, local rank {cluster.local_rank} of {cluster.local_world_size}. Correct them."
        )
    return cluster or _from_process_group()


def count_nodes(num_nodes: object) -> int:
    """What the argument `num_nodes` stands for."""
    if isinstance(num_nodes, str) and num_nodes.strip().lower() == "auto":
        cluster = detect_cluster()
        return cluster.world_size // cluster.local_world_size if cluster and cluster.local_world_size else 1
    if isinstance(num_nodes, bool) or not isinstance(num_nodes, int) or num_nodes < 1:
        raise MisconfigurationException(f"num_nodes is a whole number from 1 up or 'auto', not {num_nodes!r}.")
    return num_nodes


def check_cluster(cluster: Cluster, devices: int, num_nodes: int) -> None:
    if cluster.launcher == PROGRAM:
        if cluster.world_size % devices or num_nodes not in (1, cluster.world_size // devices):
            raise MisconfigurationException(
                f"devices={devices} and num_nodes={num_nodes} do not fit the {cluster.world_size} ranks of the process "
                "group that the program has started. Set devices to the number of ranks on each node."
            )
        return
    if cluster.local_world_size != devices:
        problem = f"devices={devices}, but {cluster.local_world_size} process(es) were started on this node"
        remedy = f"Set devices={cluster.local_world_size}"
    elif cluster.world_size % devices:
        problem = f"devices={devices}, but the {cluster.world_size} processes are spread unevenly over the nodes"
        remedy = "Give every node the same number of processes"
    elif (nodes := cluster.world_size // devices) != num_nodes:
        problem = f"num_nodes={num_nodes}, but the {cluster.world_size} process(es) were started on {nodes} node(s)"
        remedy = f"Set num_nodes={nodes} or 'auto'"
    else:
        return
    options = _SIZE_OPTIONS.get(cluster.launcher, "a separate script")
    options = options.format(nodes=num_nodes, devices=devices, world=devices * num_nodes)
    raise MisconfigurationException(f"The Trainer has {problem} by {cluster.launcher}. {remedy}, or use {options}.")


def meeting_point(cluster: Cluster, environ: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """The host and port of rank 0's store, for ranks that accel did not start."""
    host, port = environ.get("MASTER_ADDR"), 29500
    if not host and cluster.world_size == cluster.local_world_size:
        host = "127.0.0.1"
    # Jobs, and steps of one job, can share a node. The range ends below Linux's ephemeral ports.
    if cluster.launcher == "mpi" and (job := job_name(cluster, environ)):
        port = 15000 + zlib.crc32(job.encode()) % 14000
    elif cluster.launcher == "slurm":
        port = 15000 + (_number(environ, "SLURM_JOB_ID", 0) * 31 + _number(environ, "SLURM_STEP_ID", 0)) % 14000
        hosts = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
        host = host or _first_host(hosts or "")
    if not host:
        raise MisconfigurationException(
            "The ranks are on several nodes and cannot find each other. Set MASTER_ADDR to the host of rank 0 for all "
            "of them (Open MPI: mpirun -x MASTER_ADDR=HOST)."
        )
    port = _number(environ, "MASTER_PORT", port)
    if not 0 < port < 2**16:
        raise MisconfigurationException(f"MASTER_PORT={port} is no port. Choose one from 1024 to 65535.")
    return host, port


def job_name(cluster: Cluster, environ: Mapping[str, str] = os.environ) -> str:
    """What the ranks of this job share and those of another do not. Empty where the launcher tells of nothing."""
    if cluster.launcher == "slurm":
        return f"{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
    if cluster.launcher != "mpi":
        return ""
    # Open MPI 4 numbers its jobs in 16 bits, but also draws a key for each.
    if name := environ.get("PMIX_NAMESPACE", "") + environ.get("OMPI_MCA_orte_precondition_transports", ""):
        return f"{zlib.crc32(name.encode()):x}"
    if sys.platform == "linux":
        # MPICH names no job, but one proxy on each node holds the other end of every rank's socket, and each proxy's
        # command says where the job's mpiexec listens.
        kind = socket.AF_UNIX, socket.SOCK_STREAM
        with suppress(KeyError, ValueError, OSError), socket.fromfd(int(environ["PMI_FD"]), *kind) as link:
            proxy = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
            if cluster.world_size == cluster.local_world_size:
                return str(proxy)
            words = Path(f"/proc/{proxy}/cmdline").read_text().split("\0")
            return dict(pairwise(words))["--control-port"]
    return ""


def array_task(environ: Mapping[str, str] = os.environ) -> int | None:
    """This job's index in a SLURM job array."""
    return _number(environ, "SLURM_ARRAY_TASK_ID") if environ.get("SLURM_ARRAY_TASK_ID", "").strip() else None


def _from_torch_variables(environ: Mapping[str, str]) -> Cluster | None:
    if not (environ.get("RANK") and environ.get("WORLD_SIZE")):
        return None
    launcher = environ.get("ACCEL_LAUNCHER") or ("torchrun" if "TORCHELASTIC_RUN_ID" in environ else "environment")
    rank, world = _number(environ, "RANK"), _number(environ, "WORLD_SIZE")
    if launcher == "environment" and _is_ray_train_worker():
        launcher = "ray"
    elif launcher == "environment" and (outer := _behind_wrapper(environ, rank, world)):
        return outer
    local_size = _number(environ, "LOCAL_WORLD_SIZE", world if "LOCAL_RANK" in environ else 1)
    node = _number(environ, "NODE_RANK" if launcher == "ray" else "GROUP_RANK", rank // max(local_size, 1))
    local_rank = _number(environ, "LOCAL_RANK", 0)
    if launcher == "torchrun" and not local_rank and 0 < rank - node * local_size < local_size:
        local_rank = rank - node * local_size  # With --virtual-local-rank, LOCAL_RANK is 0 for all.
    return Cluster(launcher, rank, local_rank, node, world, local_size)


def _behind_wrapper(environ: Mapping[str, str], rank: int, world: int) -> Cluster | None:
    """The place that mpirun or srun gave, where a script has only copied it to RANK and WORLD_SIZE."""
    # `srun bash wrapper.sh` names its job after the shell.
    outer = _from_mpi(environ) or _from_slurm({**environ, "SLURM_JOB_NAME": ""})
    if outer is None or outer.world_size != world:
        return None
    if environ.get("LOCAL_WORLD_SIZE"):  # The script describes the nodes itself, so it may arrange the ranks anew.
        is_alike = _number(environ, "LOCAL_WORLD_SIZE") == outer.local_world_size and rank == outer.rank
        return outer if is_alike and not environ.get("MASTER_ADDR") else None
    if rank != outer.rank:
        raise MisconfigurationException(
            f"RANK={rank}, but {outer.launcher} started this process as rank {outer.rank}. Unset RANK, or export it "
            "in each task and not before them. To number the ranks anew, also set LOCAL_RANK and LOCAL_WORLD_SIZE."
        )
    return outer


def _is_ray_train_worker() -> bool:
    ray = sys.modules.get("ray")
    return ray is not None and "ray.train" in sys.modules and ray.is_initialized() and _has_process_group()


def _has_process_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def _from_process_group() -> Cluster | None:
    if not _has_process_group() or (dist := sys.modules["torch.distributed"]).get_world_size() == 1:
        return None
    return Cluster(PROGRAM, dist.get_rank(), 0, 0, dist.get_world_size(), 0)


def _from_mpi(environ: Mapping[str, str]) -> Cluster | None:
    for names in _MPI_VARIABLES:
        if all(name in environ for name in names):
            rank, world, local_rank, local_size = (_number(environ, name) for name in names)
            node, place = divmod(rank, max(local_size, 1))
            if place != local_rank:  # The ranks were dealt round the nodes, not in blocks.
                node = rank % max(world // max(local_size, 1), 1)
            return Cluster("mpi", rank, local_rank, node, world, local_size)
    return None


def _from_slurm(environ: Mapping[str, str]) -> Cluster | None:
    if "SLURM_PROCID" not in environ or "SLURM_NTASKS" not in environ or _is_slurm_shell(environ):
        return None
    world = _number(environ, "SLURM_STEP_NUM_TASKS", _number(environ, "SLURM_NTASKS"))
    rank, node = _number(environ, "SLURM_PROCID"), _number(environ, "SLURM_NODEID", 0)
    layout = environ.get("SLURM_STEP_TASKS_PER_NODE") or environ.get("SLURM_TASKS_PER_NODE", "")
    local_size = _tasks_on_node(layout, node) or world // max(_number(environ, "SLURM_NNODES", 1), 1)
    return Cluster("slurm", rank, _number(environ, "SLURM_LOCALID", rank), node, world, local_size)


def _is_slurm_shell(environ: Mapping[str, str]) -> bool:
    """Whether the variables belong to an interactive shell or a batch script, which has no sibling tasks."""
    if "SLURM_STEP_ID" not in environ and environ.get("ENVIRONMENT") == "BATCH":
        return True
    if environ.get("SLURM_TASK_PID") == str(os.getpid()):  # `srun python`, also when typed in such a shell.
        return False
    return (
        environ.get("SLURM_JOB_NAME") in _SHELL_JOB_NAMES
        or "SLURM_PTY_PORT" in environ
        or not 0 <= int(environ.get("SLURM_STEP_ID") or 0) < _FIRST_RESERVED_STEP
    )


def _tasks_on_node(layout: str, node: int) -> int | None:
    """Reads SLURM's "4(x2),3": four tasks on each of two nodes, then three."""
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return None


def _first_host(hosts: str) -> str:
    """Reads SLURM's "rack[2-3]-gpu[07,09],login"."""
    return re.split(r"[,\s]", re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts.strip()))[0]


def _number(environ: Mapping[str, str], name: str, default: int = 0) -> int:
    text = environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise MisconfigurationException(
            f"{name}={text!r} in the environment is not a whole number. Correct or unset it."
        )
    return int(text) if text else default
