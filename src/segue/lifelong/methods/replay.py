"""Plain replay."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from segue._utils import trees
from segue._utils.notices import warn
from segue.data.fields import target_of
from segue.engine.context import Context
from segue.errors import InputError
from segue.lifelong.base import LifelongMethod, TaskData


class Replay(LifelongMethod):
    """Keeps `memory` random samples, as many from each earlier task, and joins as many as it has to each batch.

    Args:
        memory: How many samples are kept in all.

    Example:
        lifelong: {type: replay, memory: 200}
    """

    def __init__(self, memory: PositiveInt = 500) -> None:
        super().__init__()
        self.memory = memory

    def choose(self, ctx: Context, data: TaskData) -> Iterator[np.ndarray]:
        """Groups of the task's indices that get equal room, each with its most valuable first."""
        yield np.random.permutation(len(data))

    def remember(self, ctx: Context, data: TaskData) -> None:
        old_sizes = self.state.get("sizes", [])
        groups = list(self.choose(ctx, data))
        sizes = self._fit_into_memory([*old_sizes, *map(len, groups)])

        old_rows: list[int] = []
        start = 0
        for old_size, size in zip(old_sizes, sizes, strict=False):
            old_rows += range(start, start + size)
            start += old_size
        new_sizes = sizes[len(old_sizes) :]
        new_indices = np.concatenate([group[:size] for group, size in zip(groups, new_sizes, strict=True)])

        batches = []
        if old_rows:
            # The memory may be from a checkpoint that was written on a CPU.
            batches.append(trees.to_device(trees.take(self.state["samples"], old_rows), ctx.device))
        if len(new_indices):
            batches += data.only(new_indices).batches()
        self.state = self.state | {"sizes": sizes, "samples": trees.concatenate(batches, fields=True)}

    def replay(self, count: int) -> Any:
        if "samples" not in self.state:
            return None
        held = sum(self.state["sizes"])
        rows = torch.randperm(held)[torch.arange(count) % held]
        return trees.take(self.state["samples"], rows.tolist())

    def _fit_into_memory(self, sizes: list[int]) -> list[int]:
        """The spare places go to the first groups, so a group's room never grows back."""
        count = len(sizes)
        if count > self.memory:
            warn(f"a memory of {self.memory} has no room for the latest {count - self.memory} of {count} classes")
        room, spare = divmod(self.memory, count)
        return [min(size, room + 1 if position < spare else room) for position, size in enumerate(sizes)]


def labels_in(batch: Any) -> Tensor:
    labels = target_of(batch)
    if not isinstance(labels, Tensor) or labels.ndim != 1 or labels.is_floating_point():
        raise InputError("this method keeps samples by class, and needs samples of (input, class number)")
    return labels
