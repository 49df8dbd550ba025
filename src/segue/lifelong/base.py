"""What a method against forgetting can do, and what it is given to remember a task by."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from segue._utils import trees
from segue.data.batches import BatchSplitter
from segue.data.fields import describe_input
from segue.data.indexed import IndexedStream
from segue.data.transforms import Rows
from segue.engine.context import Context
from segue.protocols import State


class TaskData:
    """A task's training data, in order and without random batch transforms. Segue passes it to `remember`.

    Example:
        >>> def remember(self, ctx, data):
        ...     self.state["examples"] = data.some(16)
    """

    def __init__(self, stream: IndexedStream, indices: np.ndarray | None = None) -> None:
        self._stream = stream
        self._indices = np.arange(len(stream.dataset)) if indices is None else indices

    def __len__(self) -> int:
        return len(self._indices)

    def only(self, indices: np.ndarray) -> "TaskData":
        """A part of the data.

        Args:
            indices: The samples to keep, in the order wanted.
        """
        return TaskData(self._stream, self._indices[indices])

    def batches(self, size: int | None = None) -> Iterator[Any]:
        """The collated samples before the batch transforms, which is how they are kept for replay.

        Args:
            size: The samples in each batch; by default as many as in one of training's passes.
        """
        stream = self._stream
        pipeline = dataclasses.replace(stream.pipeline, batch_transforms=[])
        splitter = BatchSplitter(size or stream.splitter.micro_batch_size)
        for batch in IndexedStream(stream.dataset, self._indices, pipeline, splitter, stream.seed).one_pass():
            for micro_batch in batch.micro_batches:
                yield micro_batch.data

    def for_model(self, batch: Any) -> Any:
        """Apply the batch transforms. Those that draw for each sample are left out, unless they change its shape.

        Args:
            batch: One of `batches`.
        """
        pipeline = self._stream.pipeline
        size = len(trees.tensors(batch)[0])
        for transform in pipeline.batch_transforms:
            if transform.mixes:
                continue
            transformed = transform(batch, Rows(torch.arange(size), size, pipeline.device))
            only_augments = transform.takes_rows and describe_input(transformed) == describe_input(batch)
            if not only_augments:
                batch = transformed
        return batch

    def some(self, count: int) -> list[Any]:
        """Samples at random, each as a batch of one that is ready for the model.

        Args:
            count: How many, if the task has that many.
        """
        chosen = self.only(np.random.permutation(len(self))[:count])
        return [self.for_model(batch) for batch in chosen.batches(1)]


class LifelongMethod:
    """The base class of methods against forgetting.

    Keep all that outlives a task in `self.state`. In a federation one object serves every client in turn, and its
    state is swapped between them.

    Example:
        >>> class StayClose(LifelongMethod):
        ...     def remember(self, ctx, data):
        ...         self.state = {key: value.detach().clone() for key, value in ctx.task.named_parameters()}
        ...
        ...     def loss(self, batch, ctx):
        ...         moved = [(ctx.task.get_parameter(key) - old).square().sum() for key, old in self.state.items()]
        ...         return {"distance": sum(moved)} if moved else {}
    """

    def __init__(self) -> None:
        self.state: State = {}

    def prepare(self, task: nn.Module) -> None:
        """Called once before the stage trains. It may attach hooks to the task's modules.

        Args:
            task: The task, which this keeps as `self.task`.
        """
        self.task = task

    def loss(self, batch: Any, ctx: Context) -> dict[str, Tensor]:
        """Further loss terms. It is called after the task's own `loss`.

        Args:
            batch: The micro-batch, with any replayed samples.
            ctx: The running stage.
        """
        return {}

    def replay(self, count: int) -> Any:
        """Earlier samples as a batch that is joined to the step's own, or None.

        Args:
            count: How many samples to give, which is the size of the step's batch.
        """
        return None

    def remember(self, ctx: Context, data: TaskData) -> None:
        """Called when a task has ended, with the networks in evaluation mode.

        Args:
            ctx: The running stage.
            data: The training data of the task that has ended.
        """

    def state_dict(self) -> State:
        """What is checkpointed, and handed to the next stage."""
        return self.state

    def load_state_dict(self, state: State) -> None:
        """Take over a state.

        Args:
            state: What `state_dict` gave, perhaps in an earlier stage whose head had fewer classes.
        """
        self.state = dict(state)

    def close(self) -> None:
        """Take off whatever `prepare` attached."""
