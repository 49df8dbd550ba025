"""Calling a method against forgetting while a task trains, and when it ends."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from segue._utils import trees
from segue._utils.randomness import reseed
from segue._utils.seeds import derive
from segue.data.batches import Batch, MicroBatch
from segue.data.indexed import IndexedStream
from segue.data.pipeline import Pipeline
from segue.engine.context import Context, engine_of, reseed_for
from segue.engine.task import evaluating
from segue.lifelong.base import LifelongMethod, TaskData
from segue.protocols import State
from segue.runtime.topology import hiding_other_processes


def with_replay(batches: Iterator[Batch], method: LifelongMethod, pipeline: Pipeline) -> Iterator[Batch]:
    """Old samples share the forward pass with the new: BatchNorm would otherwise tell the two apart."""
    for batch in batches:
        seed = derive(batch.seed, "replay")
        reseed(seed)
        old_samples = method.replay(batch.global_size)
        if old_samples is not None:
            replayed = Batch([], batch.global_size, batch.epoch, seed)
            for micro_batch in batch.micro_batches:
                rows = pipeline.rows_to_load(micro_batch.rows, batch.global_size)
                data = trees.take(old_samples, list(rows))
                replayed.micro_batches.append(MicroBatch(micro_batch.index, micro_batch.rows, False, data, rows))
            pipeline.finish(replayed)
            for new, old in zip(batch.micro_batches, replayed.micro_batches, strict=True):
                new.data = trees.concatenate([new.data, old.data], fields=True)
        yield batch


def end_task(method: LifelongMethod, ctx: Context, stream: IndexedStream) -> None:
    with _remembering(ctx):
        reseed_for(ctx, "remember")
        method.remember(ctx, TaskData(stream))


def try_out(method: LifelongMethod, ctx: Context, stream: IndexedStream) -> None:
    """Remember and replay a few samples, which would otherwise fail only once a whole task has trained."""
    state_before = method.state_dict()
    data = TaskData(stream)
    with _remembering(ctx):
        method.load_state_dict({})
        method.remember(ctx, data.only(np.arange(min(len(data), 2))))
        old_sample = method.replay(1)
        if old_sample is not None:
            last_sample = next(data.only(np.array([len(data) - 1])).batches())
            trees.concatenate([old_sample, last_sample], fields=True)
    method.load_state_dict(state_before)


@contextmanager
def _remembering(ctx: Context) -> Iterator[None]:
    """Every process goes through all of the data by itself, and so remembers the same."""
    with hiding_other_processes(), evaluating(ctx.task), engine_of(ctx).meter.muted():
        yield


class RememberAtStageEnd:
    """The hook that ends a task with its stage. If the stage is later made longer, that end is taken back."""

    def __init__(self, method: LifelongMethod, stream: IndexedStream) -> None:
        self._method = method
        self._stream = stream
        self._state_before_end: State | None = None

    def on_step_start(self, ctx: Context) -> None:
        self._take_back_end()

    def on_stage_end(self, ctx: Context) -> None:
        self._take_back_end()
        self._state_before_end = dict(self._method.state_dict())
        end_task(self._method, ctx, self._stream)

    def state_dict(self) -> State:
        return {"before": self._state_before_end}

    def load_state_dict(self, state: State) -> None:
        self._state_before_end = state["before"]

    def _take_back_end(self) -> None:
        if self._state_before_end is not None:
            self._method.load_state_dict(self._state_before_end)
            self._state_before_end = None
