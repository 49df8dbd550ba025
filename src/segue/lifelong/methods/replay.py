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
    """Keeps `memory` random samples, as many from each earlier task, and joins as many as it has to each batch."""

    def __init__(self, memory: PositiveInt = 500) -> None:
        super().__init__()
        self.memory = memory

    def choose(self, ctx: Context, data: TaskData) -> Iterator[np.ndarray]:
        """Groups of the task's indices that get equal room, each with its most valuable first."""
        yield np.random.permutation(len(data))

    def remember(self, ctx: Context, data: TaskData) -> None:
        sizes, groups = self.state.get("sizes", []), list(self.choose(ctx, data))
        count = len(sizes) + len(groups)
        room = [self.memory // count + (index < self.memory % count) for index in range(count)]
        if count > self.memory:
            warn(f"a memory of {self.memory} has no room for the latest {count - self.memory} of {count} classes")
        # The spare places go to the first groups, so a group's room never grows back.
        kept = [min(size, most) for size, most in zip([*sizes, *map(len, groups)], room, strict=True)]
        old = [
            start + row
            for start, size in zip(np.cumsum([0, *sizes]).tolist(), kept[: len(sizes)], strict=False)
            for row in range(size)
        ]
        new = np.concatenate([group[:size] for group, size in zip(groups, kept[len(sizes) :], strict=True)])
        parts = [
            # The memory may be from a checkpoint that was written on a CPU.
            *([trees.to_device(trees.take(self.state["samples"], old), ctx.device)] if old else []),
            *(data.only(new).batches() if len(new) else ()),
        ]
        self.state = self.state | {"sizes": kept, "samples": trees.concatenate(parts, fields=True)}

    def replay(self, count: int) -> Any:
        if "samples" not in self.state:
            return None
        held = sum(self.state["sizes"])
        return trees.take(self.state["samples"], torch.randperm(held)[torch.arange(count) % held].tolist())


def labels_in(batch: Any) -> Tensor:
    labels = target_of(batch)
    if not isinstance(labels, Tensor) or labels.ndim != 1 or labels.is_floating_point():
        raise InputError("this method keeps samples by class, and needs samples of (input, class number)")
    return labels
