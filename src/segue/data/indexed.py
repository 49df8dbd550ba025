"""The stream of a dataset with indices. Its position is arithmetic on the step, so seeking loads nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from segue._utils.randomness import reseed
from segue._utils.seeds import derive, nth
from segue.data import datasets
from segue.data.batches import Batch, Cut
from segue.data.collation import stack
from segue.data.pipeline import Pipeline
from segue.data.workers import Workers
from segue.errors import InputError, SegueError


@dataclass(slots=True)
class _Job:
    batch: Batch
    indices: np.ndarray
    sample_seed: int
    position: int


class _Reader:
    """The part that runs in the workers."""

    def __init__(self, dataset: Any, pipeline: Pipeline) -> None:
        self.dataset, self.pipeline, self.epoch = dataset, pipeline, -1
        plain = not pipeline.transforms and pipeline.collate is stack
        self.gather = datasets.gather_of(dataset) if plain else None

    def __getitem__(self, job: _Job) -> Batch | SegueError:
        try:
            return self.read(job)
        except SegueError as error:
            return error

    def read(self, job: _Job) -> Batch:
        if job.batch.epoch != self.epoch:
            self.epoch = job.batch.epoch
            for member in datasets.members(self.dataset):
                if hasattr(member, "set_epoch"):
                    member.set_epoch(self.epoch)
        gather = partial(self._gather, job.indices) if self.gather and not self.pipeline.observer else None
        return self.pipeline.fill(job.batch, partial(self._sample, job), gather)

    def _gather(self, indices: np.ndarray, rows: range | list[int]) -> Any:
        assert self.gather
        return self.gather(indices[rows.start : rows.stop] if isinstance(rows, range) else indices[rows])

    def _sample(self, job: _Job, row: int) -> Any:
        seed = nth(job.sample_seed, job.position + row)
        return self.pipeline.sample(self.dataset, job.indices.item(row), seed, self._name)

    def _name(self, index: int) -> str:
        member, inner = datasets.locate(self.dataset, index)
        files = datasets.files_of(member)
        return f"sample {inner} ({files[inner]})" if files else f"sample {inner}"


class _Jobs:
    """The DataLoader's sampler. One run of it crosses epochs, so workers prefetch across them."""

    def __init__(self, stream: "IndexedStream") -> None:
        self.stream, self.steps = stream, range(0)

    def __iter__(self) -> Iterator[_Job]:
        return map(self.stream.job, self.steps)


class IndexedStream:
    def __init__(
        self, dataset: Any, sampler: Any, pipeline: Pipeline, cut: Cut, seed: int, drop_last: bool, workers: int
    ) -> None:
        self.dataset, self.sampler, self.pipeline, self.cut, self.seed = dataset, sampler, pipeline, cut, seed
        self._orders: dict[int, tuple[np.ndarray, int]] = {}
        self.size = datasets.length_of(sampler) or len(self._order(0))
        self.steps_per_epoch: int = (math.floor if drop_last else math.ceil)(self.size / cut.batch_size)
        if not self.steps_per_epoch:
            raise InputError(
                f"its {self.size} samples do not fill one batch of {cut.batch_size}, and short ones are dropped"
            )
        self._reader, self._jobs = _Reader(dataset, pipeline), _Jobs(self)
        pinned = pipeline.device.type == "cuda"
        options = {"sampler": self._jobs, "persistent_workers": True, "pin_memory": pinned}
        self._workers = Workers(self._reader, workers, **options) if workers else None

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        self._jobs.steps = range(start, stop)
        if self._workers and self.cut.parts_at:
            return map(self.pipeline.finish, map(self._cut_as_main, self._jobs.steps, self._workers))
        return map(self.pipeline.finish, self._workers or map(self._reader.read, self._jobs))

    def _cut_as_main(self, step: int, batch: Batch) -> Batch:
        """Workers read ahead, before an iterable main stream knows that its batch is short."""
        assert self.cut.parts_at
        return batch if batch.cut_into == self.cut.parts_at(step) else self._reader.read(self.job(step))

    def one_pass(self) -> Iterator[Batch]:
        return self.batches(0, self.steps_per_epoch)

    def parts_at(self, step: int) -> int:
        position = step % self.steps_per_epoch * self.cut.batch_size
        return self.cut.count(min(self.cut.batch_size, self.size - position))

    def job(self, step: int) -> _Job:
        epoch, within = divmod(step, self.steps_per_epoch)
        if epoch not in self._orders:
            # Workers may be an epoch ahead of the step.
            self._orders = dict(list(self._orders.items())[-1:]) if hasattr(self.sampler, "state_dict") else {}
            self._orders[epoch] = self._order(epoch), derive(self.seed, "samples", epoch)
            if (given := len(self._orders[epoch][0])) != self.size:
                raise InputError(f"{self.pipeline.name}.sampler: gave {given} indices, not its length, {self.size}")
        order, sample_seed = self._orders[epoch]
        position = within * self.cut.batch_size
        indices = order[position : position + self.cut.batch_size]
        batch = Batch(self.cut(len(indices), step), len(indices), epoch, nth(self.seed, step))
        batch.cut_into = self.cut.parts_at(step) if self.cut.parts_at else None
        return _Job(batch, indices, sample_seed, position)

    def state_dict(self) -> dict[str, Any]:
        """Empty unless the sampler has state, since then its order cannot be drawn again."""
        return (
            {"sampler": self.sampler.state_dict(), "orders": self._orders}
            if hasattr(self.sampler, "state_dict")
            else {}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and hasattr(self.sampler, "load_state_dict"):
            self.sampler.load_state_dict(state["sampler"])
            self._orders = {epoch: each for epoch, each in state["orders"].items() if len(each[0]) == self.size}

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _order(self, epoch: int) -> np.ndarray:
        seed = derive(self.seed, "order", epoch)
        reseed(seed)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        elif hasattr(getattr(self.sampler, "generator", None), "manual_seed"):
            self.sampler.generator.manual_seed(seed)
        order = self.sampler.order() if callable(getattr(self.sampler, "order", None)) else list(self.sampler)
        if len(order) and np.ndim(order[0]):
            raise InputError(f"{self.pipeline.name}.sampler: must give single indices; Segue makes the batches")
        return np.asarray(order, dtype=np.int64)
