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
    from segue.engine.step import StandardStep
    from segue.engine.task import Scored, Task
    from segue.errors import ConfigError, InputError, SegueError, Stopped
    from segue.federated.method import Client, FederatedMethod, Reply, Server
    from segue.lifelong.base import LifelongMethod, TaskData
    from segue.models.composed import Feature, Layers, make_part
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
    "FederatedMethod": "federated.method",
    "InputError": "errors",
    "Interval": "config.annotations",
    "Layers": "models.composed",
    "LifelongMethod": "lifelong.base",
    "Position": "config.annotations",
    "Predictor": "use.predictor",
    "Progress": "durations",
    "Reply": "federated.method",
    "Result": "run.api",
    "Rows": "data.transforms",
    "Schedule": "optim.schedules",
    "Scored": "engine.task",
    "SegueError": "errors",
    "Server": "federated.method",
    "StandardStep": "engine.step",
    "Stopped": "errors",
    "Strategy": "runtime.strategy",
    "Task": "engine.task",
    "TaskData": "lifelong.base",
    "load": "use.predictor",
    "lookup": "registry",
    "make_part": "models.composed",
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
    "FederatedMethod",
    "InputError",
    "Interval",
    "Layers",
    "LifelongMethod",
    "Position",
    "Predictor",
    "Progress",
    "Reply",
    "Result",
    "Rows",
    "Schedule",
    "Scored",
    "SegueError",
    "Server",
    "StandardStep",
    "Stopped",
    "Strategy",
    "Task",
    "TaskData",
    "dist",
    "load",
    "lookup",
    "make_part",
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
