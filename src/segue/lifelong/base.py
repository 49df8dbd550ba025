"""What a method against forgetting can do, and what it is given to remember a task by."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from segue import dist, trees
from segue.data.batches import Batch, Cut, MicroBatch
from segue.data.indexed import IndexedStream
from segue.data.pipeline import Pipeline
from segue.data.transforms import Rows, describe_input
from segue.engine.context import Context
from segue.engine.evaluation import evaluating
from segue.randomness import reseed
from segue.seeds import derive


class TaskData:
    """A task's training data, in order and without augmentation by the batch."""

    def __init__(self, stream: IndexedStream, indices: Any = None) -> None:
        self._stream, self._indices = stream, np.arange(len(stream.dataset)) if indices is None else indices

    def __len__(self) -> int:
        return len(self._indices)

    def only(self, indices: np.ndarray) -> "TaskData":
        return TaskData(self._stream, self._indices[indices])

    def batches(self, size: int | None = None) -> Iterator[Any]:
        """Before the batch transforms, which is how samples are kept for replay."""
        stream, order = self._stream, self._indices
        pipeline, cut = dataclasses.replace(stream.pipeline, batch_transforms=[]), Cut(size or stream.cut.width)
        for batch in IndexedStream(stream.dataset, order, pipeline, cut, stream.seed, False, 0).one_pass():
            yield from (part.data for part in batch.parts)

    def for_model(self, batch: Any) -> Any:
        """After the batch transforms, of which those that draw for each sample count only if they change its size."""
        pipeline, size = self._stream.pipeline, len(trees.tensors(batch)[0])
        for transform in pipeline.batch_transforms:
            if not transform.mixes:
                changed = transform(batch, Rows(torch.arange(size), size, pipeline.device))
                batch = batch if transform.takes_rows and describe_input(changed) == describe_input(batch) else changed
        return batch

    def some(self, count: int) -> list[Any]:
        """Up to `count` samples at random, each as a batch of one for the model."""
        return [self.for_model(batch) for batch in self.only(np.random.permutation(len(self))[:count]).batches(1)]


class Lifelong:
    """Keep all that outlives a task in `state`. In a federation, one object serves every client in turn."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}

    def prepare(self, task: nn.Module) -> None:
        self.task = task

    def loss(self, batch: Any, ctx: Context) -> dict[str, Tensor]:
        """Further loss terms. It is called after the task's own `loss`."""
        return {}

    def replay(self, count: int) -> Any:
        """`count` earlier samples as a batch, to be joined to the step's own; or None."""
        return None

    def remember(self, ctx: Context, data: TaskData) -> None:
        """A task has ended. The networks are in evaluation mode."""

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = dict(state)

    def close(self) -> None:
        """Take off whatever `prepare` attached."""


def end_task(method: Lifelong, ctx: Context, stream: IndexedStream) -> None:
    """Every process does all of it, and so remembers the same."""
    with dist.alone(), evaluating(ctx.task), ctx.meter.muted(True):
        ctx.reseed("remember")
        method.remember(ctx, TaskData(stream))


def with_replay(batches: Iterator[Batch], method: Lifelong, pipeline: Pipeline) -> Iterator[Batch]:
    """Old samples share the forward pass with the new: BatchNorm would otherwise tell the two apart."""
    for batch in batches:
        reseed(seed := derive(batch.seed, "replay"))
        if (old := method.replay(batch.total)) is not None:
            parts = [
                MicroBatch(p.index, p.rows, data=trees.take(old, list(p.rows)), loaded=p.rows) for p in batch.parts
            ]
            replayed = pipeline.finish(Batch(parts, batch.total, batch.epoch, seed))
            for part, extra in zip(batch.parts, replayed.parts, strict=True):
                part.data = trees.concatenate([part.data, extra.data], fields=True)
        yield batch


def try_out(method: Lifelong, ctx: Context, stream: IndexedStream) -> None:
    """On a few samples, what would otherwise fail only once a whole task has trained."""
    before, data = method.state_dict(), TaskData(stream)
    with dist.alone(), evaluating(ctx.task), ctx.meter.muted(True):
        method.load_state_dict({})
        method.remember(ctx, data.only(np.arange(min(len(data), 2))))
        if (old := method.replay(1)) is not None:
            trees.concatenate([old, next(data.only(np.array([len(data) - 1])).batches())], fields=True)
    method.load_state_dict(before)


class AcrossStages:
    """The hook that makes a stage's end a task's. If the stage is then extended, that end is taken back."""

    def __init__(self, method: Lifelong, stream: IndexedStream) -> None:
        self.method, self.stream = method, stream
        self.before: dict[str, Any] | None = None

    def on_step_start(self, ctx: Context) -> None:
        if self.before is not None:
            self.method.load_state_dict(self.before)
            self.before = None

    def on_stage_end(self, ctx: Context) -> None:
        self.on_step_start(ctx)
        self.before = dict(self.method.state_dict())
        end_task(self.method, ctx, self.stream)

    def state_dict(self) -> dict[str, Any]:
        return {"before": self.before}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.before = state["before"]
