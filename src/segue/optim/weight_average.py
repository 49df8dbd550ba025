"""An average of the weights, kept beside the live ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from segue._utils import torch_private
from segue.optim.freezing import frozen_keys


class WeightAverage:
    """`share` maps the number of earlier updates to the share that the newest weights get."""

    def __init__(self, task: nn.Module, share: Callable[[int], float], start: int, every: int, buffers: bool) -> None:
        self.share = share
        self.start = start
        self.every = every
        self._by_key: dict[str, Tensor] = {}
        """The averages under the task's own keys. A tied tensor has one average under several keys."""
        self._places: list[tuple[nn.Module, str]] = []
        """Where each live tensor is. A module may replace a buffer, so they are looked up afresh each time."""

        averages: dict[int, Tensor] = {}
        for key, module, name in _averaged_places(task, buffers):
            live = getattr(module, name)
            if id(live) not in averages:
                # At least fp32, since in half precision a small share would round away.
                averages[id(live)] = live.detach().to(torch.promote_types(live.dtype, torch.float32), copy=True)
                self._places.append((module, name))
            self._by_key[key] = averages[id(live)]
        self._averages = list(averages.values())

        # One fused call takes tensors of one class, and sharded parameters sit beside whole buffers.
        self._indices_by_class: dict[type, list[int]] = {}
        for index, average in enumerate(self._averages):
            self._indices_by_class.setdefault(type(average), []).append(index)

    @torch.no_grad()
    def update(self, step: int) -> None:
        """`step` counts the completed steps. Until `start`, the average equals the live weights."""
        share = 1.0
        if step > self.start:
            updates, steps_since_update = divmod(step - self.start, self.every)
            if steps_since_update:
                return
            share = self.share(updates - 1)
        live = self._live_tensors()
        for indices in self._indices_by_class.values():
            averages = [self._averages[index] for index in indices]
            targets = [live[index].to(self._averages[index].dtype) for index in indices]
            torch_private.lerp_all(averages, targets, share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The task has the averaged weights inside the block, and its own again after it."""
        kept = [tensor.detach().clone() for tensor in self._live_tensors()]
        self._assign(self._averages)
        try:
            yield
        finally:
            self._assign(kept)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._by_key)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for key, average in self._by_key.items():
            if key in state:
                average.copy_(state[key])

    def _live_tensors(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._places]

    @torch.no_grad()
    def _assign(self, values: list[Tensor]) -> None:
        for tensor, value in zip(self._live_tensors(), values, strict=True):
            tensor.copy_(value)


def _averaged_places(task: nn.Module, with_buffers: bool) -> Iterator[tuple[str, nn.Module, str]]:
    """The key, module and attribute of each floating-point tensor that is checkpointed and not frozen."""
    moving_keys = task.state_dict(keep_vars=True).keys() - frozen_keys(task)
    for prefix, module in task.named_modules(remove_duplicate=False):
        tensors: list[tuple[str, Tensor]] = list(module.named_parameters(recurse=False))
        if with_buffers:
            tensors += module.named_buffers(recurse=False)
        for name, tensor in tensors:
            key = f"{prefix}.{name}".lstrip(".")
            if key in moving_keys and tensor.is_floating_point():
                yield key, module, name
