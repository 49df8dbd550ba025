"""Scoring a split. Each process feeds its metrics all outputs in dataset order, so no metric needs to sync."""

import copy
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from segue import dist
from segue._utils import trees
from segue._utils.randomness import reseed
from segue._utils.seeds import derive
from segue.data.batches import MicroBatch
from segue.data.fields import describe_input
from segue.data.streams import Stream
from segue.engine import losses
from segue.engine.context import Context
from segue.engine.task import Scored, overrides
from segue.errors import InputError


class WholeSplit:
    """Makes a metric of a function, which gets the outputs of the whole split, concatenated in dataset order."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.higher_is_better = getattr(getattr(function, "func", function), "higher_is_better", None)
        self.reset()

    def reset(self) -> None:
        self.outputs: list[Any] = []

    def compute(self) -> Any:
        return _call(self.function, trees.concatenate(self.outputs))


class Evaluator:
    def __init__(
        self, name: str, stream: Stream, metrics: dict[str, Any], visualizers: dict[str, Any], with_loss: bool
    ) -> None:
        self.name, self.stream, self.visualizers, self.with_loss = name, stream, visualizers, with_loss
        self.metrics = {key: _adopt(key, metric, stream.pipeline.device) for key, metric in metrics.items()}
        self.input: dict[str, Any] | None = None
        """What the model's input looks like in this split."""
        self.limit: int | None = None
        """At most this many batches."""

    def run(self, ctx: Context) -> dict[str, Any]:
        scores = self._feed(ctx, self.metrics, self.limit)
        for name, metric in self.metrics.items():
            scores |= _scores(self._key(name, metric), metric)
        return scores

    def tables(self) -> dict[str, Any]:
        """What the metrics have that is too large for the log, such as a confusion matrix."""
        found = [metric.tables() for metric in self.metrics.values() if hasattr(metric, "tables")]
        return {name: table for each in found for name, table in each.items()}

    def rehearse(self, ctx: Context) -> dict[str, bool | None]:
        """Score one batch with copies of the metrics. Returns the names of the scores, with their directions."""
        metrics = copy.deepcopy(self.metrics)
        found: dict[str, bool | None] = {
            key: False if key.startswith(f"{self.name}/loss") else None for key in self._feed(ctx, metrics, 1)
        }
        for name, metric in metrics.items():
            key = self._key(name, metric)
            try:
                with warnings.catch_warnings(action="ignore"):
                    keys = list(_scores(key, metric))
            except (ValueError, RuntimeError, ArithmeticError, IndexError):
                keys = []
            keys = keys or [key, f"{key}/*"]  # One batch can be too little, as for a ranking.
            rising = getattr(metric, "higher_is_better", None)
            found |= {each: rising.get(each[len(key) + 1 :]) if isinstance(rising, dict) else rising for each in keys}
        return found

    def _key(self, name: str, metric: Any) -> str:
        return self.name if not name or getattr(metric, "names_itself", False) else f"{self.name}/{name}"

    def _feed(self, ctx: Context, metrics: dict[str, Any], limit: int | None) -> dict[str, Any]:
        with ctx.logging_as(self.name) as meter, evaluating(ctx.task):
            for metric in metrics.values():
                metric.reset()
            for number, batch in enumerate(itertools.islice(self.stream.one_pass(), limit)):
                ctx.log_skipped(batch)
                outputs = [(part.index, self._outputs(ctx, part, batch.seed), part.filler) for part in batch.parts]
                if number == 0 and outputs and dist.rank() == 0:
                    self._look_at(ctx, batch.parts[0].data, outputs[0][1])
                if metrics:
                    self._update(ctx, metrics, [(index, output) for index, output, filler in outputs if not filler])
            return meter.take()

    @torch.no_grad()
    def _look_at(self, ctx: Context, batch: Any, outputs: Any) -> None:
        self.input = describe_input(batch)
        for name, visualizer in self.visualizers.items():
            if (image := visualizer(batch, outputs, ctx)) is not None:
                ctx.log_image(f"{self.name}/{name}", image)

    @torch.no_grad()
    def _outputs(self, ctx: Context, part: MicroBatch, seed: int) -> Any:
        reseed(derive(seed, part.index), ctx.device)
        with ctx.runtime.precision.autocast(), ctx.meter.muted(part.filler):
            outputs = ctx.task.evaluate(part.data, ctx) if overrides(ctx.task, "evaluate") else None
            if isinstance(outputs, Scored):
                outputs, terms = outputs.outputs, losses.terms_of(outputs.losses)
            else:
                terms = self._losses(ctx, part) if self.with_loss else {}
        counts = losses.counts_of(ctx, part) if terms else {}
        for term, value in terms.items():
            count = losses.count_for(counts, term)
            if count is None:  # A sum is reported per sample, so that the batch size makes no difference.
                value, count = value / len(part.rows), len(part.rows)
            if count:
                ctx.meter.add_loss(0, term, value, count, losses.weight_of(ctx, term))
        return trees.map_tensors(
            lambda each: each.float() if each.dtype in (torch.bfloat16, torch.half) else each, outputs
        )

    def _losses(self, ctx: Context, part: MicroBatch) -> dict[str, Tensor]:
        terms: dict[str, Tensor] = {}
        for phase in ctx.optimization.phases:
            ctx.phase = phase.name
            found = losses.terms_of(ctx.task.loss(part.data, ctx))
            terms |= {phase.name if phase.name and term == "loss" else term: value for term, value in found.items()}
        ctx.phase = None
        return terms

    @torch.no_grad()
    def _update(self, ctx: Context, metrics: dict[str, Any], own: list[tuple[int, Any]]) -> None:
        everyones = sorted((entry for each in dist.all_gather(own) for entry in each), key=lambda entry: entry[0])
        for _, outputs in everyones:
            if outputs is None:
                raise InputError(
                    f"data.{self.name} has metrics, so the task needs an `evaluate` that returns their inputs"
                )
            for metric in metrics.values():
                if isinstance(metric, WholeSplit):
                    metric.outputs.append(trees.map_tensors(Tensor.cpu, outputs))
                else:
                    _call(metric.update, trees.to_device(outputs, ctx.device) if dist.size() > 1 else outputs)


@contextmanager
def evaluating(task: nn.Module) -> Iterator[None]:
    """Evaluation mode, and afterwards each module's own mode again, whoever set it."""
    modes = [(module, module.training) for module in task.modules()]
    task.eval()
    try:
        yield
    finally:
        task.train()
        for module, training in modes:
            module.training = training


def _adopt(name: str, metric: Any, device: torch.device) -> Any:
    if not hasattr(metric, "update"):
        if not callable(metric):
            raise InputError(f"the metric {name!r} is neither a function nor has update, compute and reset")
        return WholeSplit(metric)
    for method in ("compute", "reset"):
        if not hasattr(metric, method):
            raise InputError(f"the metric {name!r} has no {method}()")
    if isinstance(metric, nn.Module):
        for module in metric.to(device).modules():
            if hasattr(module, "distributed_available_fn"):
                module.distributed_available_fn = _never  # type: ignore[assignment]  # It has seen everything already.
    return metric


def _never() -> bool:
    return False


def _call(function: Callable[..., Any], outputs: Any) -> Any:
    if isinstance(outputs, tuple):
        return function(*outputs)
    if isinstance(outputs, Mapping):
        parameters = inspect.signature(function).parameters
        if named := {key: value for key, value in outputs.items() if key in parameters}:
            return function(**named)
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return function(**outputs)
    return function(outputs)


def _scores(name: str, metric: Any) -> dict[str, Any]:
    if (score := metric.compute()) is None:
        raise InputError(f"the metric {name} returned None")
    return _flatten(name, score)


def _flatten(name: str, score: Any) -> dict[str, Any]:
    if isinstance(score, Mapping):
        return {key: value for part, each in score.items() for key, value in _flatten(f"{name}/{part}", each).items()}
    plain = trees.map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, score)
    return {name: plain[0] if isinstance(plain, list) and len(plain) == 1 else plain}
