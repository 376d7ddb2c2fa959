"""Loggers, under Lightning's names. Each imports its library only when it is built."""

from accel.loggers.base import Logger
from accel.loggers.csv_logs import CSVLogger
from accel.loggers.mlflow import MLFlowLogger
from accel.loggers.tensorboard import TensorBoardLogger
from accel.loggers.wandb import WandbLogger

__all__ = ["CSVLogger", "Logger", "MLFlowLogger", "TensorBoardLogger", "WandbLogger"]


def __getattr__(name: str) -> object:
    if name in ("CometLogger", "LitLogger", "NeptuneLogger"):
        raise ImportError(f"accel has no {name}. Subclass accel.loggers.Logger, which needs four methods.")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
