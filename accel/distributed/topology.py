"""A rank's two numbers: its place among all processes, and its place among the data-parallel replicas."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")

REPLICA_DIMENSION = "data_parallel"


@dataclass(frozen=True)
class Topology:
    """Dealing, weights, metrics and seeds go by the replica. Files, logs and messages go by the rank."""

    rank: int = 0
    world_size: int = 1
    replica: int = 0
    replicas: int = 1

    @property
    def ranks_per_replica(self) -> int:
        """More than one under tensor parallelism. The ranks of a replica are consecutive."""
        return self.world_size // self.replicas

    def one_per_replica(self, of_ranks: list[T]) -> list[T]:
        """Of a list with an entry for each rank, those of each replica's first rank."""
        return of_ranks[:: self.ranks_per_replica]

    @classmethod
    def from_mesh(cls, mesh: "DeviceMesh") -> "Topology":
        """`mesh` holds all ranks, and has a dimension named `REPLICA_DIMENSION`."""
        replicas = mesh.get_group(REPLICA_DIMENSION)
        return cls(mesh.get_rank(), mesh.size(), replicas.rank(), replicas.size())
