"""A rank's two numbers: its place among all processes, and its place among the data-parallel replicas."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topology:
    """Dealing, weights, metrics and seeds go by the replica. Files, logs and messages go by the rank."""

    rank: int = 0
    world_size: int = 1
    replica: int = 0
    replicas: int = 1
