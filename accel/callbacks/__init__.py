"""Callbacks, under Lightning's names."""

from accel.callbacks.accumulation import GradientAccumulationScheduler
from accel.callbacks.base import Callback, Checkpoint
from accel.callbacks.early_stopping import EarlyStopping
from accel.callbacks.finetuning import BackboneFinetuning, BaseFinetuning
from accel.callbacks.lambda_function import LambdaCallback
from accel.callbacks.model_checkpoint import ModelCheckpoint
from accel.callbacks.model_summary import ModelSummary, RichModelSummary
from accel.callbacks.monitors import DeviceStatsMonitor, LearningRateMonitor
from accel.callbacks.prediction_writer import BasePredictionWriter
from accel.callbacks.progress import ProgressBar, RichProgressBar, TQDMProgressBar
from accel.callbacks.throughput import ThroughputMonitor
from accel.callbacks.timer import Timer
from accel.callbacks.weight_averaging import EMAWeightAveraging, WeightAveraging

__all__ = [
    "BackboneFinetuning",
    "BaseFinetuning",
    "BasePredictionWriter",
    "Callback",
    "Checkpoint",
    "DeviceStatsMonitor",
    "EMAWeightAveraging",
    "EarlyStopping",
    "GradientAccumulationScheduler",
    "LambdaCallback",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "ProgressBar",
    "RichModelSummary",
    "RichProgressBar",
    "TQDMProgressBar",
    "ThroughputMonitor",
    "Timer",
    "WeightAveraging",
]

_ALTERNATIVES = {
    "BatchSizeFinder": "Call `accel.tuner.Tuner(trainer).scale_batch_size(model)` before `fit`.",
    "LearningRateFinder": "Call `accel.tuner.Tuner(trainer).lr_find(model)` before `fit`.",
    "ModelPruning": "Call torch.nn.utils.prune from a Callback.",
    "OnExceptionCheckpoint": "Use ModelCheckpoint(save_on_exception=True).",
    "SpikeDetection": "Use EarlyStopping(divergence_threshold=...).",
    "StochasticWeightAveraging": "Use WeightAveraging with a `should_update`, and torch.optim.swa_utils.SWALR.",
}


def __getattr__(name: str) -> object:
    if name in _ALTERNATIVES:  # `from ... import` would swallow the message of an AttributeError.
        raise ImportError(f"accel has no {name}. {_ALTERNATIVES[name]}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
