"""Reading one pass of an iterable dataset as numbered shards, in blocks, from a saved position."""

import copy
import itertools
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from segue import protocols
from segue._utils import torch_private, trees
from segue._utils.randomness import reseed
from segue._utils.seeds import derive, nth
from segue.data.pipeline import Pipeline, one_thread
from segue.data.wrappers import AnyDataset
from segue.errors import SegueError
from segue.protocols import State


@dataclass
class ShardPosition:
    """A place in a shard. Checkpoints hold it under these field names."""

    read: int = 0
    """The samples before the current block."""
    state: State | None = None
    """The dataset's own state after those, if it has one."""
    used: int = 0
    """The further samples that have been trained on."""
    done: bool = False


@dataclass
class Block:
    """Consecutive samples of one shard, about as many as one step takes from it."""

    shard: int
    start: int
    samples: list[Any]
    position_after: ShardPosition


def has_exact_state(dataset: AnyDataset) -> bool:
    offers = protocols.ask(protocols.Dataset, dataset)
    return bool(offers.state_dict and offers.load_state_dict) and not _has_hugging_face_shuffle_buffer(dataset)


def state_before_reading(dataset: AnyDataset) -> State | None:
    """None also for a dataset whose state comes into being with its first pass."""
    with suppress(Exception):
        if has_exact_state(dataset):
            return copy.deepcopy(dataset.state_dict())
    return None


def _has_hugging_face_shuffle_buffer(dataset: AnyDataset) -> bool:
    """The state of such a stream leaves out what the buffer holds."""
    inner = getattr(dataset, "_ex_iterable", None)
    while inner is not None and "BufferShuffled" not in type(inner).__name__:
        inner = getattr(inner, "ex_iterable", None)
    return inner is not None


@dataclass
class ShardReader(IterableDataset[bytes | SegueError]):
    """With more workers than shards, several read the same shard, and each transforms its turn of the blocks."""

    dataset: AnyDataset
    pipeline: Pipeline
    positions: list[ShardPosition]
    block_size: int
    seed: int
    epoch: int
    splits_by_worker: bool
    first_state: State | None
    """The dataset's own state before any pass, if it has one."""

    def __iter__(self) -> Iterator[bytes | SegueError]:
        """In a worker: pickled lists of transformed blocks, with one from each of the worker's shards."""
        worker = get_worker_info()
        assert worker is not None
        if not self.splits_by_worker:
            torch_private.hide_worker_info()  # The dataset must not split again what is split for it.
        shard_count = len(self.positions)
        turn, first_shard = divmod(worker.id, shard_count)
        workers_per_shard = max(worker.num_workers // shard_count, 1)
        own_shards = range(first_shard, shard_count, worker.num_workers)
        sources = [self.blocks(shard, turn, workers_per_shard, transform=True) for shard in own_shards]
        try:
            for blocks in itertools.zip_longest(*sources):
                present = [block for block in blocks if block]
                # Pickled here, because shared memory would take a file descriptor for each tensor of each sample.
                yield pickle.dumps(trees.map_tensors(Tensor.clone, present))
        except SegueError as error:
            yield error

    def blocks(self, shard: int, turn: int = 0, turns: int = 1, transform: bool = False) -> Iterator[Block]:
        """Of every `turns` blocks from the shard's position on, the one whose number is `turn`."""
        position = self.positions[shard]
        if position.done:
            return
        is_stateful = has_exact_state(self.dataset)
        dataset = self._open(shard, is_stateful)
        samples = self._samples_from(position, dataset, shard)
        for number in itertools.count():
            start = position.read + number * self.block_size
            with one_thread():
                block = list(itertools.islice(samples, self.block_size))
            done = len(block) < self.block_size
            if number % turns == turn:
                state = copy.deepcopy(dataset.state_dict()) if is_stateful and not done else None
                if transform:
                    block = [self.transform(sample, shard, start + offset) for offset, sample in enumerate(block)]
                yield Block(shard, start, block, ShardPosition(read=start + len(block), state=state, done=done))
            if done:
                return

    def samples(self) -> Iterator[Any]:
        """The first shard's samples, untransformed."""
        return self._seeded_samples(self._open(0, has_exact_state(self.dataset)), 0, 0)

    def transform(self, sample: Any, shard: int, position: int) -> Any:
        seed = derive(self.seed, "transform", shard, position)
        return self.pipeline.load_sample([sample], 0, seed, lambda _: f"sample {position} of shard {shard}")

    def _open(self, shard: int, is_stateful: bool) -> AnyDataset:
        """Each pass starts from a copy, as it does in a worker, so that `workers` makes no difference."""
        dataset = self._copy_with_state() if is_stateful else copy.copy(self.dataset)
        if len(self.positions) > 1 and not self.splits_by_worker:
            dataset = dataset.shard(len(self.positions), shard)
        if set_epoch := protocols.ask(protocols.Dataset, dataset).set_epoch:
            reseed(derive(self.seed, "set_epoch"))
            set_epoch(self.epoch)
        return dataset

    def _copy_with_state(self) -> AnyDataset:
        try:
            return copy.deepcopy(self.dataset)
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError):
            # It holds something such as an open file, so only its state can be put back.
            dataset = copy.copy(self.dataset)
            if self.first_state is not None:
                dataset.load_state_dict(copy.deepcopy(self.first_state))
            return dataset

    def _samples_from(self, position: ShardPosition, dataset: AnyDataset, shard: int) -> Iterator[Any]:
        """Go to the position by loading the dataset's state or, without one, by reading up to there."""
        if position.state is not None:
            dataset.load_state_dict(copy.deepcopy(position.state))
            return self._seeded_samples(dataset, shard, position.read)
        samples = self._seeded_samples(dataset, shard, 0)
        with one_thread():
            for _ in itertools.islice(samples, position.read):
                pass
        return samples

    def _seeded_samples(self, dataset: AnyDataset, shard: int, first: int) -> Iterator[Any]:
        # A dataset that splits itself may shuffle first, and then all its copies must draw alike.
        seed = derive(self.seed, "read", 0 if self.splits_by_worker else shard)
        reseed(seed)
        self.pipeline.pass_generators.seed(seed)
        iterator = iter(dataset)
        with suppress(StopIteration):
            for position in itertools.count(first):
                reseed(nth(seed, position))
                yield next(iterator)
