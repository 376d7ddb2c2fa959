"""Callbacks, under Lightning's names."""

from accel.callbacks.base import Callback, Checkpoint
from accel.callbacks.early_stopping import EarlyStopping
from accel.callbacks.model_checkpoint import ModelCheckpoint
from accel.callbacks.model_summary import ModelSummary, RichModelSummary
from accel.callbacks.monitors import DeviceStatsMonitor, LearningRateMonitor
from accel.callbacks.progress import ProgressBar, RichProgressBar, TQDMProgressBar
from accel.callbacks.throughput import ThroughputMonitor
from accel.callbacks.timer import Timer

__all__ = [
    "Callback",
    "Checkpoint",
    "DeviceStatsMonitor",
    "EarlyStopping",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "ProgressBar",
    "RichModelSummary",
    "RichProgressBar",
    "TQDMProgressBar",
    "ThroughputMonitor",
    "Timer",
]

_AVERAGING = "Update a torch.optim.swa_utils.AveragedModel in a Callback's on_train_batch_end."
_FINETUNING = "Call requires_grad_ in on_train_epoch_start, and give the optimizer every parameter from the start."
_ALTERNATIVES = {
    "BackboneFinetuning": _FINETUNING,
    "BaseFinetuning": _FINETUNING,
    "BasePredictionWriter": "Write from a Callback's on_predict_batch_end, or use what `predict` returns.",
    "BatchSizeFinder": "Try sizes with `fast_dev_run=True`.",
    "EMAWeightAveraging": _AVERAGING,
    "GradientAccumulationScheduler": "Use a fixed `accumulate_grad_batches`, and resume with another value.",
    "LambdaCallback": "Subclass Callback.",
    "LearningRateFinder": "Run a short fit with an ExponentialLR and a LearningRateMonitor.",
    "ModelPruning": "Call torch.nn.utils.prune from a Callback.",
    "OnExceptionCheckpoint": "Use ModelCheckpoint(save_on_exception=True).",
    "SpikeDetection": "Use EarlyStopping(divergence_threshold=...).",
    "StochasticWeightAveraging": _AVERAGING,
    "WeightAveraging": _AVERAGING,
}


def __getattr__(name: str) -> object:
    if name in _ALTERNATIVES:  # `from ... import` would swallow the message of an AttributeError.
        raise ImportError(f"accel has no {name}. {_ALTERNATIVES[name]}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
