"""What makes a run repeatable: one seed on every rank, and the resolved config beside its logs."""

import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from accel.callbacks.base import Callback
from accel.checkpoint.atomic import numbered
from accel.checkpoint.files import read_checkpoint
from accel.checkpoint.storage import AnyPath, any_path, is_url, writing
from accel.config.loading import Config
from accel.distributed.cluster import detect_cluster
from accel.distributed.launch import join
from accel.trainer.finding import apply_storage_options, last_checkpoint

if TYPE_CHECKING:
    from accel.trainer.module import Module
    from accel.trainer.trainer import Trainer

_SEED_KEY = "seed_everything"


def seed_all_ranks(config: Config) -> None:
    """Seed from the config; else from the checkpoint, whose data was split with that seed; else by rank 0's draw."""
    cluster = detect_cluster()
    if not config.draws_seed:
        config.seed()
    elif cluster is None or cluster.world_size == 1:
        _choose_seed(config)
    elif cluster.launcher == "accel":  # Rank 0 had seeded before it started this process.
        config.seed_everything = int(os.environ["PL_GLOBAL_SEED"])
        config.seed()
    else:
        nodes = cluster.world_size // cluster.local_world_size
        store = join(cluster.local_world_size, nodes, timedelta(minutes=30)).store
        if cluster.rank == 0:
            _choose_seed(config)
            store.set(_SEED_KEY, str(config.seed_everything))
        config.seed_everything = int(store.get(_SEED_KEY))
        config.seed()


def _choose_seed(config: Config) -> None:
    path = last_checkpoint(config.build_trainer()) if config.ckpt_path == "last" else config.ckpt_path
    if is_url(config.ckpt_path):
        apply_storage_options(config.build_trainer(), path)
    if path:
        config.seed_everything = read_checkpoint(path, weights_only=config.switches.get("weights_only")).get(_SEED_KEY)
    config.seed()


class RecordConfig(Callback):
    """Saves the resolved config once the run has begun, and its seed in each checkpoint."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.path: str | None = None

    def on_save_checkpoint(self, trainer: "Trainer", pl_module: "Module", checkpoint: dict[str, Any]) -> None:
        if self.config.seed_everything is not False:
            checkpoint[_SEED_KEY] = self.config.seed_everything

    def on_fit_start(self, trainer: "Trainer", pl_module: "Module") -> None:
        if self.path or not trainer.is_global_zero or trainer.fast_dev_run:
            return
        if self.config.ckpt_path == "last":
            # "last" means another file each time. A resumed fit ends as one that never stopped, so it needs none.
            resolved = None if trainer.state.fn == "fit" else trainer.ckpt_path
            self.config.ckpt_path = resolved and str(resolved)
        self.path = _save(any_path(trainer.log_dir), self.config.to_yaml(absolute_paths=True).encode())

    on_validation_start = on_test_start = on_predict_start = on_fit_start


def _save(folder: AnyPath, content: bytes) -> str:
    """Never overwrites: without a logger the folder is the user's own, and may hold the config that was run."""
    path = next(path for path in numbered(folder / "config.yaml") if not path.exists() or path.read_bytes() == content)
    with writing(path) as file:
        file.write(content)
    return str(path)
