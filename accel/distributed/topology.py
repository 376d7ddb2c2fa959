"""A rank's two numbers: its place among all processes, and its place among the data-parallel replicas."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

REPLICA_DIMENSION = "data_parallel"


@dataclass(frozen=True)
class Topology:
    """Dealing, weights, metrics and seeds go by the replica. Files, logs and messages go by the rank."""

    rank: int = 0
    world_size: int = 1
    replica: int = 0
    replicas: int = 1

    @classmethod
    def from_mesh(cls, mesh: "DeviceMesh") -> "Topology":
        """`mesh` holds all ranks, and has a dimension named `REPLICA_DIMENSION`."""
        replicas = mesh.get_group(REPLICA_DIMENSION)
        return cls(mesh.get_rank(), mesh.size(), replicas.rank(), replicas.size())
