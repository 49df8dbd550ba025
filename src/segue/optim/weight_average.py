"""An average of the weights, kept beside the live ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from segue.optim.freezing import frozen_keys


class WeightAverage:
    """`share` maps the number of earlier updates to the share that the newest weights get."""

    def __init__(self, task: nn.Module, share: Callable[[int], float], start: int, every: int, buffers: bool) -> None:
        self.share, self.start, self.every = share, start, every
        frozen, state = frozen_keys(task), task.state_dict(keep_vars=True)
        copies: dict[int, Tensor] = {}
        self.tensors: dict[str, Tensor] = {}
        # A module may replace a buffer, so the live tensors are looked up afresh each time.
        self._places: list[tuple[nn.Module, str]] = []
        for prefix, module in task.named_modules(remove_duplicate=False):
            named = [*module.named_parameters(recurse=False), *(module.named_buffers(recurse=False) if buffers else ())]
            for name, tensor in named:
                key = f"{prefix}.{name}".lstrip(".")
                if key in state and key not in frozen and tensor.is_floating_point():
                    if id(tensor) not in copies:
                        # In half precision a small share would round away.
                        copies[id(tensor)] = tensor.detach().to(
                            torch.promote_types(tensor.dtype, torch.float32), copy=True
                        )
                        self._places.append((module, name))
                    self.tensors[key] = copies[id(tensor)]
        self._averages = list(copies.values())
        # One fused call takes tensors of one class, and sharded parameters sit beside whole buffers.
        classes = dict.fromkeys(map(type, self._averages))
        self._alike = [[i for i, each in enumerate(self._averages) if type(each) is cls] for cls in classes]

    @torch.no_grad()
    def update(self, step: int) -> None:
        """`step` counts the completed steps."""
        if step > self.start and (step - self.start) % self.every:
            return
        share = self.share((step - self.start) // self.every - 1) if step > self.start else 1.0
        live = self._live()
        for group in self._alike:
            averages = [self._averages[i] for i in group]
            torch._foreach_lerp_(averages, [live[i].to(self._averages[i].dtype) for i in group], share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The task has the averaged weights inside the block, and its own again after it."""
        kept = [tensor.detach().clone() for tensor in self._live()]
        self._assign(self._averages)
        try:
            yield
        finally:
            self._assign(kept)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.tensors)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, tensor in self.tensors.items():
            if key in state:
                tensor.copy_(state[key])

    def _live(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._places]

    @torch.no_grad()
    def _assign(self, values: list[Tensor]) -> None:
        for tensor, value in zip(self._live(), values, strict=True):
            tensor.copy_(value)
