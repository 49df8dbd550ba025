"""The stream of an iterable dataset: its shards in turn, one sample from each."""

import dataclasses
import math
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

from segue import dist
from segue._utils.notices import say
from segue._utils.seeds import derive, nth
from segue.data.batches import Batch, Cut, MicroBatch
from segue.data.datasets import length_of
from segue.data.pipeline import Pipeline
from segue.data.shards import Block, Mark, Shards, asks_for, has_exact_state
from segue.data.workers import Workers
from segue.errors import InputError

_Item = tuple[Any, int, int]
"""A sample, its shard and its position there."""


class IterableStream:
    """Every process reads the whole stream and keeps its rows, unless the dataset splits itself by rank."""

    def __init__(
        self,
        dataset: Any,
        pipeline: Pipeline,
        cut: Cut,
        seed: int,
        drop_last: bool,
        workers: int,
        shards: int | str,
        limit: int | None,
    ) -> None:
        self.dataset, self.pipeline, self.cut, self.seed = dataset, pipeline, cut, seed
        self.drop_last, self.limit = drop_last, limit
        by_worker, by_rank = (True, True) if shards == "self" else asks_for(dataset)
        self.by_worker, self.by_rank = by_worker, by_rank and cut.ranks > 1
        self.shards = max(workers, 1) if by_worker else int(shards) if hasattr(dataset, "shard") else 1
        fitting = [count for count in range(1, workers + 1) if not count % self.shards or not self.shards % count]
        self.workers = max(fitting, default=0)
        if self.by_rank and (cut.parts_at or any(transform.mixes for transform in pipeline.batch_transforms)):
            raise InputError("a dataset that splits itself by rank can neither mix samples nor be a further stream")
        if self.by_rank and cut.batch_size < cut.ranks:
            raise InputError("a dataset that splits itself by rank needs a batch_size of at least one per process")
        sizes = [size for size in (length_of(dataset), limit) if size is not None]
        rounding = math.floor if drop_last else math.ceil
        self.steps_per_epoch = max(rounding(min(sizes) / cut.batch_size), 1) if sizes and length_of(dataset) else None
        self._pool: Workers | None = None
        self._filler: list[_Item] = []
        self._latest: dict[int, int] = {}
        self._start_pass(0)

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        for step in range(start, stop):
            batch = self._next(step)
            if batch is None and self._taken:
                self._start_pass(self._epoch + 1)
                batch = self._next(step)
            if batch is None:
                raise InputError(f"{self.pipeline.name}: pass {self._epoch + 1} over the dataset gave no batch")
            yield batch

    def one_pass(self) -> Iterator[Batch]:
        self._start_pass(0)
        step = 0
        while batch := self._next(step):
            yield batch
            step += 1

    def parts_at(self, step: int) -> int:
        """A guess for a step still to be read, since a pass's short last batch shows only when it comes."""
        return self.cut.count(self._latest.get(step, self.cut.batch_size))

    def state_dict(self) -> dict[str, Any]:
        own = {"turn": self._turn, "marks": [vars(mark).copy() for mark in self._marks]}
        return {"epoch": self._epoch, "taken": self._taken, "ranks": dist.all_gather(own) if self.by_rank else [own]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = len(state["ranks"]), len(state["ranks"][0]["marks"])
        if saved != (self.cut.ranks if self.by_rank else 1, self.shards):
            raise InputError(
                f"{self.pipeline.name}: this dataset's order depends on how it is split, so it resumes only as it was "
                f"saved: on {saved[0]} process(es), with {saved[1]} worker(s) or shard(s)"
            )
        self._start_pass(state["epoch"])
        own = state["ranks"][self.cut.rank if self.by_rank else 0]
        self._taken, self._turn, self._marks = state["taken"], own["turn"], [Mark(**mark) for mark in own["marks"]]
        if self._taken and not has_exact_state(self.dataset):
            say(f"{self.pipeline.name}: fast-forwarding {self._taken:,} samples; a `state_dict` would spare that")

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None

    def _start_pass(self, epoch: int) -> None:
        self.close()
        self._epoch, self._taken, self._turn = epoch, 0, 0
        self._marks = [Mark() for _ in range(self.shards)]
        self._source: Shards | None = None

    def _open(self, share: int) -> Shards:
        marks = [dataclasses.replace(mark) for mark in self._marks]
        block_size, seed = math.ceil(share / self.shards), derive(self.seed, self._epoch)
        source = Shards(self.dataset, self.pipeline, marks, block_size, seed, self._epoch, self.by_worker)
        if self.workers:
            self._pool = Workers(source, self.workers)
            self._arrivals = (block for message in self._pool for block in pickle.loads(message))
        self._readers = [source.blocks(shard) for shard in range(self.shards)]
        self._waiting: list[deque[Block]] = [deque() for _ in range(self.shards)]
        return source

    def _take(self, count: int) -> list[_Item]:
        items: list[_Item] = []
        while len(items) < count and not all(mark.done for mark in self._marks):
            shard, mark = self._turn, self._marks[self._turn]
            if not mark.done:
                waiting = self._waiting[shard]
                while not waiting:
                    arrived = next(self._arrivals if self.workers else self._readers[shard])
                    self._waiting[arrived.shard].append(arrived)
                block = waiting[0]
                found = mark.used < len(block.samples)
                if found:
                    items.append((block.samples[mark.used], shard, block.start + mark.used))
                    mark.used += 1
                if mark.used >= len(block.samples):
                    rest = mark.used - len(block.samples)
                    self._marks[shard] = dataclasses.replace(waiting.popleft().after, used=rest)
                if not found:
                    continue
            self._turn = (shard + 1) % self.shards
        return items

    def _next(self, step: int) -> Batch | None:
        cut = self.cut
        wanted = cut.batch_size if self.limit is None else min(cut.batch_size, self.limit - self._taken)
        share = len(range(cut.rank, wanted, cut.ranks)) if self.by_rank else wanted
        source = self._source = self._source or self._open(max(share, 1))
        items = self._take(share)
        counts = dist.all_gather(len(items)) if self.by_rank else [len(items)]
        total = sum(counts)
        if not total or (self.drop_last and total < cut.batch_size):
            return None
        self._taken, self._latest = self._taken + total, {step: total}
        if self.by_rank:
            parts, by_row = self._cut_own(items, counts)
        else:
            parts, by_row = cut(total, step), dict(enumerate(items))
        batch = Batch(parts, total, self._epoch, nth(self.seed, step))
        self.pipeline.fill(batch, lambda row: by_row[row][0] if self.workers else source.transformed(*by_row[row]))
        return self.pipeline.finish(batch)

    def _cut_own(self, items: list[_Item], counts: list[int]) -> tuple[list[MicroBatch], dict[int, _Item]]:
        """The processes' samples, one after the other, make the global batch."""
        cut, first = self.cut, sum(counts[: self.cut.rank])
        before = sum(map(cut.count, counts[: cut.rank]))
        rows = range(first, first + len(items))
        parts = [
            MicroBatch(before + i, rows[i * cut.width : (i + 1) * cut.width]) for i in range(cut.count(len(items)))
        ]
        self._filler = items[: cut.width] or self._filler
        missing = cut.count(max(counts)) - len(parts) if cut.lockstep else 0
        if missing and not self._filler:
            raise InputError(
                f"{self.pipeline.name}: rank {cut.rank} has no samples, and this strategy needs some on each"
            )
        spare = parts[0].rows if parts else range(min(len(self._filler), sum(counts)))
        parts += [MicroBatch(sum(counts), spare, filler=True) for _ in range(missing)]
        return parts, dict(zip(rows, items, strict=True)) if items else dict(enumerate(self._filler))
