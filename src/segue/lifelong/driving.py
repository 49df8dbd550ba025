"""How the engine drives a method against forgetting."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from segue import dist
from segue._utils import trees
from segue._utils.randomness import reseed
from segue._utils.seeds import derive
from segue.data.batches import Batch, MicroBatch
from segue.data.indexed import IndexedStream
from segue.data.pipeline import Pipeline
from segue.engine.context import Context
from segue.engine.evaluation import evaluating
from segue.lifelong.base import LifelongMethod, TaskData


def end_task(method: LifelongMethod, ctx: Context, stream: IndexedStream) -> None:
    """Every process does all of it, and so remembers the same."""
    with dist.alone(), evaluating(ctx.task), ctx.meter.muted(True):
        ctx.reseed("remember")
        method.remember(ctx, TaskData(stream))


def with_replay(batches: Iterator[Batch], method: LifelongMethod, pipeline: Pipeline) -> Iterator[Batch]:
    """Old samples share the forward pass with the new: BatchNorm would otherwise tell the two apart."""
    for batch in batches:
        reseed(seed := derive(batch.seed, "replay"))
        if (old := method.replay(batch.total)) is not None:
            parts = [MicroBatch(p.index, p.rows, loaded=pipeline.needed(p.rows, batch.total)) for p in batch.parts]
            for part in parts:
                part.data = trees.take(old, list(part.loaded))
            replayed = pipeline.finish(Batch(parts, batch.total, batch.epoch, seed))
            for part, extra in zip(batch.parts, replayed.parts, strict=True):
                part.data = trees.concatenate([part.data, extra.data], fields=True)
        yield batch


def try_out(method: LifelongMethod, ctx: Context, stream: IndexedStream) -> None:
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

    def __init__(self, method: LifelongMethod, stream: IndexedStream) -> None:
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
