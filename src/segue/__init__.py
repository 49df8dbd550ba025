"""Segue: a training engine for PyTorch in which a run is a function of its config."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from segue import dist
    from segue.config.annotations import Interval, Position
    from segue.config.spec import Component
    from segue.data.transforms import Rows
    from segue.datasets.images import read_image
    from segue.durations import Progress
    from segue.engine.best import BestScore
    from segue.engine.context import Context
    from segue.engine.task import Scored, Task
    from segue.errors import ConfigError, InputError, SegueError, Stopped
    from segue.federated.method import Client, Method
    from segue.lifelong.base import Lifelong
    from segue.models.composed import Feature, Layers
    from segue.optim.schedules import Schedule
    from segue.registry import lookup, register
    from segue.run.api import Result, train
    from segue.runtime.strategy import Strategy
    from segue.use.predictor import Predictor, load

# Each is imported on first use, so that `segue --help` does not wait for torch.
_HOMES = {
    "BestScore": "engine.best",
    "Client": "federated.method",
    "Component": "config.spec",
    "ConfigError": "errors",
    "Context": "engine.context",
    "Feature": "models.composed",
    "InputError": "errors",
    "Interval": "config.annotations",
    "Layers": "models.composed",
    "Lifelong": "lifelong.base",
    "Method": "federated.method",
    "Position": "config.annotations",
    "Predictor": "use.predictor",
    "Progress": "durations",
    "Result": "run.api",
    "Rows": "data.transforms",
    "Schedule": "optim.schedules",
    "Scored": "engine.task",
    "SegueError": "errors",
    "Stopped": "errors",
    "Strategy": "runtime.strategy",
    "Task": "engine.task",
    "load": "use.predictor",
    "lookup": "registry",
    "read_image": "datasets.images",
    "register": "registry",
    "train": "run.api",
}

__all__ = [
    "BestScore",
    "Client",
    "Component",
    "ConfigError",
    "Context",
    "Feature",
    "InputError",
    "Interval",
    "Layers",
    "Lifelong",
    "Method",
    "Position",
    "Predictor",
    "Progress",
    "Result",
    "Rows",
    "Schedule",
    "Scored",
    "SegueError",
    "Stopped",
    "Strategy",
    "Task",
    "dist",
    "load",
    "lookup",
    "read_image",
    "register",
    "train",
]


def __getattr__(name: str) -> Any:
    if name == "dist":
        return import_module("segue.dist")
    if name not in _HOMES:
        raise AttributeError(f"module 'segue' has no attribute {name!r}")
    return getattr(import_module(f"segue.{_HOMES[name]}"), name)
