"""A step's global batch, and how it is cut into micro-batches among the processes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from segue._utils import trees


@dataclass(slots=True)
class MicroBatch:
    index: int
    """Its place among all micro-batches of the step, over all processes."""
    rows: range | list[int]
    filler: bool = False
    """It only keeps this process in step with the others, and counts for nothing."""
    data: Any = None
    loaded: range | list[int] = field(default_factory=list)
    """The rows that `data` holds: its own and, until the batch transforms have run, those that they mix in."""


@dataclass(slots=True)
class Batch:
    """This process's share of a global batch."""

    parts: list[MicroBatch]
    total: int
    epoch: int
    seed: int
    skipped: list[str] = field(default_factory=list)
    cut_into: int | None = None
    """For a further stream: how many parts it has over all processes."""

    def pin_memory(self) -> "Batch":
        for part in self.parts:
            part.data = trees.map_tensors(Tensor.pin_memory, part.data)
        return self


@dataclass(frozen=True)
class Cut:
    """Micro-batches are cut from the global batch and dealt out in turn, so their bounds ignore who runs them."""

    batch_size: int
    micro_batch_size: int | None = None
    rank: int = 0
    ranks: int = 1
    lockstep: bool = False
    """Every process must make the same number of passes."""
    parts_at: Callable[[int], int] | None = None
    """For a further stream: how many parts the main one has at a step."""

    @property
    def width(self) -> int:
        return min(self.micro_batch_size or self.batch_size, math.ceil(self.batch_size / self.ranks))

    def count(self, total: int) -> int:
        return math.ceil(total / self.width)

    def __call__(self, total: int, step: int) -> list[MicroBatch]:
        if self.parts_at:
            count = self.parts_at(step)
            edges = [part * total // count for part in range(count + 1)]
        else:
            edges = [*range(0, total, self.width), total]
        count = len(edges) - 1
        parts = [
            MicroBatch(index, range(edges[index], edges[index + 1])) for index in range(self.rank, count, self.ranks)
        ]
        if self.lockstep and len(parts) < math.ceil(count / self.ranks):
            parts.append(MicroBatch(count + self.rank, range(edges[1]), filler=True))
        return parts
