"""What a method against forgetting can do, and what it is given to remember a task by."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from segue._utils import trees
from segue.data.batches import Cut
from segue.data.fields import describe_input
from segue.data.indexed import IndexedStream
from segue.data.transforms import Rows
from segue.engine.context import Context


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


class LifelongMethod:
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
