"""Lightning's attributes that accel's classes do not have themselves: each is worked out, or names its alternative.

Python asks here only when an object lacks the name, so a subclass may still use any of them for its own ends.
"""

import os
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from accel.callbacks import EarlyStopping
from accel.checkpoint.storage import any_path, writing

Entry = str | Callable[[Any], Any]
"""What to use instead, or a function that gives the value for an object."""


def _each(names: str, entry: Entry) -> dict[str, Entry]:
    return dict.fromkeys(names.split(), entry)


def _method(function: Callable[..., Any]) -> Entry:
    return lambda owner: partial(function, owner)


def _sampler_arguments(strategy: Any) -> dict[str, int] | None:
    if strategy.single_process:
        return None
    topology = strategy.communicator.topology
    if topology.replicas == 1 and not strategy.sharded:  # The ranks may not have met yet.
        return {"num_replicas": strategy.world_size, "rank": strategy.global_rank}
    return {"num_replicas": topology.replicas, "rank": topology.replica}


def _to_yaml(saver: Any, filepath: str | os.PathLike[str] | None = None) -> None:
    import yaml

    scores = {path: score.item() for path, score in saver.best_k_models.items()}
    with writing(any_path(filepath or os.path.join(saver.dirpath, "best_k_models.yaml"))) as file:
        file.write(yaml.safe_dump(scores).encode())


def _is_among_the_best(saver: Any, trainer: Any, current: Any = None) -> bool:
    if current is None:
        return False
    if not 0 <= saver.save_top_k <= len(saver.best_k_models):
        return True
    return trainer.strategy.broadcast(
        bool(current < saver.kth_value if saver.mode == "min" else current > saver.kth_value)
    )


_COMPARISONS = {"min": torch.lt, "max": torch.gt}
_BAR = "`get_metrics` for what the bar shows, or a subclass of ProgressBar that draws a bar of its own"
_LOOPS = "`num_val_batches`, `num_test_batches` and the hooks' arguments"
_HOOKS = "a Callback, or the module's hook of that name"
_NEW = "the methods that docs/new-hardware.md lists"

BY_CLASS: dict[str, dict[str, Entry]] = {
    "Trainer": {
        **_each("validate_loop test_loop", _LOOPS),
        "precision_plugin": "`trainer.precision` or `trainer.plan`",
        "scaler": "`on_before_optimizer_step`, which sees unscaled gradients",
        "received_sigterm": "a callback's `on_exception`",
        # Optuna's pruning callback reads the first, and subclasses of Lightning's monitors the second.
        "_accelerator_connector": lambda trainer: SimpleNamespace(is_distributed=not trainer.strategy.single_process),
        "_logger_connector": lambda trainer: SimpleNamespace(should_update_logs=trainer.run_state.is_logging_step),
        "val_check_batch": "`val_check_interval` and `num_training_batches`",
        "early_stopping_callbacks": lambda trainer: [c for c in trainer.callbacks if isinstance(c, EarlyStopping)],
        "distributed_sampler_kwargs": lambda trainer: _sampler_arguments(trainer.strategy),
    },
    "Engine": _each("init_tensor sharded_model", "`init_module`"),
    "DataModule": {"name": lambda datamodule: None},
    "EarlyStopping": {
        "mode_dict": lambda stopper: dict(_COMPARISONS),
        "order_dict": lambda stopper: {"min": "<", "max": ">"},
        "monitor_op": lambda stopper: _COMPARISONS[stopper.mode],
    },
    "ModelCheckpoint": {
        "to_yaml": _method(_to_yaml),
        "check_monitor_top_k": _method(_is_among_the_best),
        "file_exists": _method(
            lambda saver, filepath, trainer: trainer.strategy.broadcast(any_path(filepath).exists())
        ),
    },
    "LearningRateMonitor": _each("last_momentum_values last_weight_decay_values", "`trainer.callback_metrics`"),
    "ModelSummary": {"summarize": "a Callback that prints its own table in `on_fit_start`"},
    "ThroughputMonitor": {"kwargs": "the arguments that you passed"},
    "ProgressBar": {
        "train_description": lambda bar: "Training",
        "validation_description": lambda bar: "Validation",
        "sanity_check_description": lambda bar: "Sanity Checking",
        "test_description": lambda bar: "Testing",
        "predict_description": lambda bar: "Predicting",
        **_each(
            "total_val_batches_current_dataloader total_test_batches_current_dataloader "
            "total_predict_batches_current_dataloader has_dataloader_changed reset_dataloader_idx_tracker",
            "`trainer.num_val_batches`, `num_test_batches` or `num_predict_batches` with the hook's `dataloader_idx`",
        ),
    },
    "RichProgressBar": {
        "is_disabled": lambda bar: not bar.is_enabled,
        **_each(
            "configure_columns progress refresh train_progress_bar val_progress_bar val_sanity_check_bar "
            "test_progress_bar train_progress_bar_id val_progress_bar_id val_sanity_progress_bar_id "
            "test_progress_bar_id predict_progress_bar_id",
            _BAR,
        ),
    },
    "TQDMProgressBar": {
        "process_position": lambda bar: 0,
        **_each(
            "BAR_FORMAT predict_progress_bar init_train_tqdm init_validation_tqdm init_sanity_tqdm init_test_tqdm "
            "init_predict_tqdm",
            _BAR,
        ),
    },
    "Logger": {"LOGGER_JOIN_CHAR": lambda logger: "-"},
    "TensorBoardLogger": {
        "NAME_HPARAMS_FILE": lambda logger: "hparams.yaml",
        "sub_dir": lambda logger: logger._sub_dir,
        "hparams": "the module's `hparams`",
    },
    "WandbLogger": {
        "add_file_policy": lambda logger: logger._file_policy,
        "use_artifact": "`logger.experiment.use_artifact`",
        "download_artifact": "`logger.experiment.use_artifact(name).download()`",
    },
    "Profiler": {"local_rank": "`trainer.local_rank`"},
    "SimpleProfiler": {
        "extended": lambda profiler: profiler._extended,
        **_each("current_actions recorded_durations start_time", "`summary()`"),
    },
    "PyTorchProfiler": _each(
        "AVAILABLE_SORT_KEYS STEP_FUNCTIONS function_events profiler", "`on_trace_ready`, which gets torch's profiler"
    ),
    "Strategy": {
        "model": lambda strategy: strategy.lightning_module,
        "is_distributed": lambda strategy: not strategy.single_process,
        "distributed_sampler_kwargs": _sampler_arguments,
        "num_processes": lambda strategy: strategy.world_size // strategy.num_nodes,
        **_each("optimizers lr_scheduler_configs", "the Trainer's attribute of that name"),
        **_each("precision_plugin setup_precision_plugin mixed_precision mixed_precision_config", "`trainer.plan`"),
        **_each("cluster_environment launcher set_world_ranks", "`global_rank`, `local_rank` and `world_size`"),
        **_each("register_strategies get_registered_strategies", "`accel.strategies.register`"),
        **_each("strategy_name sharding_strategy cpu_offload kwargs", "`trainer.plan`"),
        **_each("tensor_init_context model_sharded_context", "`trainer.init_module`"),
        **_each("block_backward_sync handles_gradient_accumulation", "`accumulate_grad_batches`"),
        **_each("training_step validation_step test_step predict_step", "`wrap_step`"),
        **_each("setup model_to_device configure_ddp determine_ddp_device_ids", f"`setup_module`, among {_NEW}"),
        "setup_distributed": "`init_process_group`",
        "setup_optimizers": "the module's `configure_optimizers`",
        "process_dataloader": "`batch_to_device`",
        **_each("pre_backward post_backward", "`backward`"),
        **_each(
            "lightning_module_state_dict optimizer_state load_model_state_dict load_optimizer_state_dict "
            "lightning_restore_optimizer restore_checkpoint_after_setup",
            "`save_checkpoint` and `load_checkpoint`, or the module's `on_save_checkpoint` and `on_load_checkpoint`",
        ),
        **_each(
            "optimizer_step post_training_step on_train_start on_train_end on_train_batch_start on_validation_start "
            "on_validation_end on_test_start on_test_end on_predict_start on_predict_end",
            _HOOKS,
        ),
    },
}


def entries(cls: type) -> dict[str, Entry]:
    """Those of the class and of its bases in accel."""
    own = [base for base in reversed(cls.__mro__) if base.__module__.startswith("accel.")]
    return {name: entry for base in own for name, entry in BY_CLASS.get(base.__name__, {}).items()}
