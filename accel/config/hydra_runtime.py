"""What Hydra gives a running job: `${hydra:...}` and `${now:...}`. They work without Hydra."""

import os
import time
import warnings
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

from accel.config.faults import report
from accel.config.merge import merge
from accel.config.parsing import Node, wrap
from accel.distributed.cluster import detect_cluster
from accel.distributed.launch import join
from accel.notices import notice

_START = "ACCEL_CONFIG_TIME"


def with_hydra_section(tree: Node, path: Path) -> Node:
    """`tree`, with what a job would find under `hydra`."""
    name = path.stem
    defaults = {
        "run": {"dir": "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"},
        "job": {"name": name, "config_name": name, "override_dirname": ""},
    }
    runtime = {"runtime": {"cwd": os.getcwd(), "output_dir": "${accel.absolute:${hydra.run.dir}}"}}
    own = tree.children.get("hydra", Node({}, tree.origin))
    section = merge(merge(wrap(defaults, tree.origin), own), wrap(runtime, tree.origin))
    job = section.value["job"].plain() or {}
    if str(section.children.get("mode", section).value).upper().endswith("MULTIRUN"):
        report(own.error("accel does one run, not a sweep. Remove this, and start each run yourself.", "hydra.mode"))
    if job.get("chdir"):
        notice("hydra.job.chdir is not applied: relative paths start at the working folder.")
    os.environ.update({name: str(value) for name, value in (job.get("env_set") or {}).items()})
    return replace(tree, value=tree.value | {"hydra": section})


def project_root(path: Path) -> list[Path]:
    """The folder above a config that the usual template marks, and whose script names in PROJECT_ROOT."""
    roots = [folder for folder in path.resolve().parents if (folder / ".project-root").exists()][:1]
    if roots:
        os.environ.setdefault("PROJECT_ROOT", str(roots[0]))
    return roots


def register_resolvers() -> None:
    from omegaconf import OmegaConf

    started: list[datetime] = []

    def now(pattern: str) -> str:
        if not started:
            started.append(datetime.fromtimestamp(_start_time()))
        return started[0].strftime(pattern)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # OmegaConf 2.4 deprecates the only method that 2.3 has for this.
        OmegaConf.register_new_resolver("now", now, replace=True)
        OmegaConf.register_new_resolver("accel.absolute", lambda path: os.path.abspath(str(path)), replace=True)


def _start_time() -> float:
    """Rank 0's, because every rank must name the same output folder."""
    cluster = detect_cluster()
    if cluster is None or cluster.world_size == 1:
        os.environ[_START] = str(time.time())
    elif cluster.launcher != "accel":
        nodes = cluster.world_size // cluster.local_world_size
        store = join(cluster.local_world_size, nodes, timedelta(minutes=30)).store
        if cluster.rank == 0:
            store.compare_set(_START, "", str(time.time()))
        return float(store.get(_START))
    return float(os.environ.setdefault(_START, str(time.time())))
