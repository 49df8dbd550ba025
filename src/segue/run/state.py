"""One map from names to things with a `state_dict`. It is all that checkpointing sees."""

import sys
from typing import Any

from torch import nn

from segue import dist
from segue._utils import trees
from segue.checkpoint.writing import encode_state
from segue.config.nodes import dotted
from segue.config.spec import Spec, walk
from segue.data.iterable import IterableStream
from segue.errors import InputError, describe
from segue.run.assembly import Training

_OTHER_KINDS = ("average", "federated_method", "gradient_transform", "strategy")


class State:
    def __init__(self, training: Training, **further: Any) -> None:
        ctx = training.ctx
        parts: dict[str, Any] = {
            "task": ctx.task,
            "task_metrics": _MetricsInside(ctx.task),
            "optimizers": ctx.optimization,
            "scaler": ctx.runtime.precision.scaler,
            "average": training.average,
            "position": ctx,
            "meter": ctx.meter,
            "best": training.best,
            "loop": training.step,
            "lifelong": training.lifelong if training.streams else None,  # In a federation, each client has its own.
            **{dotted(path): part for path, part in (training.schedules | training.listeners).items()},
            **{f"gradient_transforms.{i}": each for i, each in enumerate(ctx.optimization.gradient_transforms)},
            "lifelong.before": training.hooks.named.get("lifelong"),
            **further,
        }
        for path, spec in walk(training.stage.settings):
            if isinstance(spec, Spec) and spec.kind in _OTHER_KINDS:
                parts.setdefault(dotted(path), training.builder.built.get(spec.path))
        for stream in training.streams.values():
            name = stream.pipeline.name
            parts[name], parts[f"{name}.collate"] = stream, stream.pipeline.collate
            parts[f"{name}.dataset"] = None if isinstance(stream, IterableStream) else stream.dataset
            for key in ("transforms", "batch_transforms"):
                parts |= {f"{name}.{key}.{i}": each.transform for i, each in enumerate(getattr(stream.pipeline, key))}
        for split, evaluator in training.evaluators.items():
            parts[f"data.{split}"] = evaluator
            parts |= {f"data.{split}.metrics.{name}": metric for name, metric in evaluator.metrics.items()}
        self.parts = {name: part for name, part in parts.items() if hasattr(part, "state_dict")}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A part that is new since the save starts afresh."""
        for name, part in self.parts.items():
            try:
                if name in state:
                    part.load_state_dict(state[name])
            except Exception as error:
                raise InputError(f"the saved state of {name} does not fit: {describe(error)}") from error

    def check(self) -> None:
        """Say now, and not at the first save, what cannot be saved."""
        for name, part in self.parts.items():
            if not hasattr(part, "load_state_dict"):
                raise InputError(f"{name} has a state_dict but no load_state_dict, so it could not be resumed")
        encode_state(self.state_dict())


class _MetricsInside:
    """torchmetrics leaves a metric's running state out of the `state_dict` of the module that holds it."""

    def __init__(self, task: nn.Module) -> None:
        base = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        self.metrics: dict[str, Any] = {name: each for name, each in task.named_modules() if isinstance(each, base)}

    def state_dict(self) -> dict[str, Any]:
        """By rank, since each has seen its own samples."""
        own = {name: {"_update_count": each.update_count, **each.metric_state} for name, each in self.metrics.items()}
        return {"ranks": dist.all_gather(own) if own else []}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = saved["ranks"][dist.rank()] if dist.rank() < len(saved["ranks"]) else {}
        for name in state.keys() & self.metrics.keys():
            for key, value in trees.to_device(state[name], self.metrics[name].device).items():
                setattr(self.metrics[name], key, value)
            self.metrics[name]._computed = None
