"""Reports the methods that a subclass defines for Lightning to call, and that accel would never call."""

import inspect
from typing import TYPE_CHECKING, Any

from accel.compat.attributes import entries
from accel.compat.originals import has_lightnings_code
from accel.errors import MisconfigurationException
from accel.notices import warn

if TYPE_CHECKING:
    from accel.trainer.trainer import Trainer

_SAVING = "`format_checkpoint_name`, `_save_checkpoint`, `_remove_checkpoint` or the public hooks"
_PUBLIC = "the public hooks"
# For each of accel's classes: Lightning's methods, private ones too, and what to override in their place.
_NEVER_CALLED = {
    "Trainer": (
        "_fit_impl _validate_impl _test_impl _predict_impl _teardown _run_stage _run_sanity_check",
        "`fit`, `validate`, `test`, `predict` or a Callback",
    ),
    "ModelCheckpoint": (
        "_save_topk_checkpoint _save_last_checkpoint _save_monitor_checkpoint _save_none_monitor_checkpoint "
        "_update_best_and_save _link_checkpoint _should_skip_saving_checkpoint _should_save_on_exception "
        "_should_save_on_train_epoch_end _should_remove_checkpoint _format_checkpoint_name _find_last_checkpoints "
        "_get_metric_interpolated_filepath_name _monitor_candidates check_monitor_top_k file_exists",
        _SAVING,
    ),
    "EarlyStopping": (
        "_validate_condition_metric _should_skip_check _evaluate_stopping_criteria _improvement_message monitor_op",
        "`_run_early_stopping_check` or the public hooks",
    ),
    "LearningRateMonitor": ("_extract_stats _get_optimizer_stats _extract_lr _extract_momentum", _PUBLIC),
    "Timer": ("_check_time_remaining", _PUBLIC),
    "ModelSummary": ("_summary", "`on_fit_start`"),
    "RichProgressBar": (
        "_init_progress _add_task _get_train_description _update_metrics _should_update train_description "
        "validation_description sanity_check_description test_description predict_description",
        "`get_metrics`, or the hooks of a subclass of ProgressBar",
    ),
}


def report(trainer: "Trainer") -> None:
    for owner in (trainer, trainer.strategy, trainer.profiler, *trainer.callbacks):
        own = [cls for cls in type(owner).__mro__ if not cls.__module__.startswith("accel.") and cls is not object]
        if not own or has_lightnings_code(type(owner)):
            continue
        instead = _never_called(type(owner))
        for cls in own:
            for name in sorted(vars(cls).keys() & instead.keys()):
                if not _is_used_by(own, name):
                    warn(f"accel never calls {cls.__name__}.{name}, so it has no effect. Use {instead[name]}.")
    if (
        "trainer" not in (parameters := inspect.signature(trainer.profiler.setup).parameters)
        and "log_dir" in parameters
    ):
        raise MisconfigurationException(
            f"{type(trainer.profiler).__name__}.setup has Lightning's arguments. accel calls `setup(trainer, stage)` "
            "and `teardown()`."
        )


def _never_called(cls: type) -> dict[str, str]:
    instead = {name: entry for name, entry in entries(cls).items() if isinstance(entry, str)}
    for base in cls.__mro__:
        if base.__module__.startswith("accel.") and base.__name__ in _NEVER_CALLED:
            names, advice = _NEVER_CALLED[base.__name__]
            instead |= dict.fromkeys(names.split(), advice)
    return instead


def _is_used_by(classes: list[type], name: str) -> bool:
    """Whether another method of the subclass names it, and so may call it itself."""
    members: list[Any] = [member for cls in classes for key, member in vars(cls).items() if key != name]
    return any(inspect.isfunction(member) and name in member.__code__.co_names for member in members)
