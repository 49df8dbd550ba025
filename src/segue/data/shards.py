"""Reading one pass of an iterable dataset as numbered shards, in blocks, from a saved position."""

import copy
import inspect
import itertools
import pickle
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils import worker as worker_state

from segue._utils import trees
from segue._utils.randomness import reseed
from segue._utils.seeds import derive, nth
from segue.data.pipeline import Pipeline, one_thread
from segue.errors import SegueError


@dataclass
class Mark:
    """A place in a shard: the dataset's own state after `read` samples, and how many further ones are used up."""

    read: int = 0
    state: Any = None
    used: int = 0
    done: bool = False


@dataclass
class Block:
    shard: int
    start: int
    samples: list[Any]
    after: Mark


def asks_for(dataset: Any, depth: int = 4) -> tuple[bool, bool]:
    """Whether the code of the dataset, or of one that it wraps, asks for its worker, and for its rank."""
    if hasattr(dataset, "shard"):
        return False, False
    source = ""
    for owner in type(dataset).__mro__:
        if not owner.__module__.startswith(("torch.", "builtins", "typing", "collections")):
            for member in vars(owner).values():
                source += " ".join(_names_in(getattr(inspect.unwrap(member), "__code__", None), member)) + " "
    held = [
        each
        for value in getattr(dataset, "__dict__", {}).values()
        for each in (value[:100] if isinstance(value, list | tuple) else [value])
    ]
    found = [asks_for(each, depth - 1) for each in held if depth and isinstance(each, IterableDataset)]
    found.append(("get_worker_info" in source, bool(re.search(r"\b(get_rank|RANK|dist rank)\b", source))))
    return any(each[0] for each in found), any(each[1] for each in found)


def _names_in(code: Any, function: Any, follow: bool = True) -> Iterator[str]:
    """The names and strings that a function uses, with those of the module-level helpers that it calls."""
    if code is None:
        return
    yield from code.co_names
    for constant in code.co_consts:
        yield from (
            _names_in(constant, function, follow) if inspect.iscode(constant) else ["RANK"] * (constant == "RANK")
        )
    for name in code.co_names if follow else ():
        if inspect.isfunction(helper := getattr(function, "__globals__", {}).get(name)):
            yield from ["get_rank"] if helper.__module__ == "segue.dist" and name == "rank" else ()
            yield from _names_in(helper.__code__, helper, False)


def has_exact_state(dataset: Any) -> bool:
    # The state of a Hugging Face stream leaves out what its shuffle buffer holds.
    inner = getattr(dataset, "_ex_iterable", None)
    while inner is not None and "BufferShuffled" not in type(inner).__name__:
        inner = getattr(inner, "ex_iterable", None)
    return inner is None and hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")


@dataclass
class Shards(IterableDataset[Any]):
    """With more workers than shards, several read the same shard and each transforms its turn of the blocks."""

    dataset: Any
    pipeline: Pipeline
    marks: list[Mark]
    block_size: int
    seed: int
    epoch: int
    by_worker: bool

    def __iter__(self) -> Iterator[bytes | SegueError]:
        info = get_worker_info()
        assert info is not None
        if not self.by_worker:
            worker_state._worker_info = None  # The dataset must not split what is split for it.
        count = len(self.marks)
        turns = max(info.num_workers // count, 1)
        lanes = [
            self.blocks(shard, info.id // count, turns, True)
            for shard in range(info.id % count, count, info.num_workers)
        ]
        try:
            # An ended lane keeps its turn, so that no worker runs ahead of another.
            for blocks in itertools.zip_longest(*lanes):
                # Shared memory would take a file descriptor for each tensor of each sample.
                yield pickle.dumps(trees.map_tensors(Tensor.clone, [block for block in blocks if block]))
        except SegueError as error:
            yield error

    def blocks(self, shard: int, turn: int = 0, turns: int = 1, transform: bool = False) -> Iterator[Block]:
        mark = self.marks[shard]
        if mark.done:
            return
        stateful = has_exact_state(self.dataset)
        dataset = self._open(shard, stateful)
        if mark.state is not None:
            dataset.load_state_dict(copy.deepcopy(mark.state))
        samples = self._samples(dataset, shard, mark.read if mark.state is not None else 0)
        if mark.state is None:
            with one_thread():
                for _ in itertools.islice(samples, mark.read):
                    pass
        for number in itertools.count():
            start = mark.read + number * self.block_size
            with one_thread():
                block = list(itertools.islice(samples, self.block_size))
            done = len(block) < self.block_size
            if number % turns == turn:
                state = copy.deepcopy(dataset.state_dict()) if stateful and not done else None
                if transform:
                    block = [self.transformed(sample, shard, start + i) for i, sample in enumerate(block)]
                yield Block(shard, start, block, Mark(start + len(block), state, 0, done))
            if done:
                return

    def transformed(self, sample: Any, shard: int, position: int) -> Any:
        seed = derive(self.seed, "transform", shard, position)
        return self.pipeline.sample([sample], 0, seed, lambda _: f"sample {position} of shard {shard}")

    def _open(self, shard: int, stateful: bool) -> Any:
        """Each pass starts from a copy, as it does in a worker, so that `workers` makes no difference."""
        dataset = copy.deepcopy(self.dataset) if stateful else copy.copy(self.dataset)
        if len(self.marks) > 1 and not self.by_worker:
            dataset = dataset.shard(len(self.marks), shard)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(self.epoch)
        return dataset

    def _samples(self, dataset: Any, shard: int, first: int) -> Iterator[Any]:
        # A dataset that splits itself may shuffle first, and then all its copies must draw alike.
        seed = derive(self.seed, "read", 0 if self.by_worker else shard)
        reseed(seed)
        iterator = iter(dataset)
        with suppress(StopIteration):
            for position in itertools.count(first):
                reseed(nth(seed, position))
                yield next(iterator)
