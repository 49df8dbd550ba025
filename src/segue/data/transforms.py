"""How a transform is called. Its signature says what it is given."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from segue._utils import trees
from segue.data.fields import input_key, input_of
from segue.errors import SegueError, describe

_WHOLE = ("sample", "batch")
_IMAGE = ("image", "images", "img", "pic", "tensor")


@dataclass
class Rows:
    """Which rows of the step's global batch a batch transform is given.

    A transform with a `rows` argument finds the global generators seeded alike for all micro-batches of a step. If it
    draws for the whole batch and uses its own rows, as `rand` does, the split of the batch makes no difference.
    """

    index: Tensor
    total: int
    device: torch.device

    def rand(self, *shape: int) -> Tensor:
        """Uniform numbers in [0, 1), of shape (rows, *shape)."""
        return torch.rand(self.total, *shape)[self.index].to(self.device, non_blocking=self.device.type == "cuda")

    def partners(self) -> Tensor:
        """For a transform with `mixes = True`: where each row's partner is. Row i is paired with row total - 1 - i."""
        wanted = self.total - 1 - self.index
        found = torch.searchsorted(self.index, wanted).clamp(max=len(self.index) - 1)
        return torch.where(self.index[found] == wanted, found, torch.arange(len(found))).to(self.device)


class Applied:
    """A transform gets the input alone, unless its first argument is named `sample` or `batch`."""

    def __init__(self, transform: Callable[..., Any]) -> None:
        self.transform = transform
        try:
            names = list(
                inspect.signature(transform.forward if isinstance(transform, nn.Module) else transform).parameters
            )
        except ValueError:
            names = []
        first = next(iter(names), None)
        self.takes_rows = "rows" in names
        self.draws = getattr(transform, "draws", True)
        self.mixes = bool(getattr(transform, "mixes", False))
        self._torchvision = type(transform).__module__.startswith("torchvision.transforms.v2")
        parts = list(transform.modules()) if self._torchvision and isinstance(transform, nn.Module) else []
        self._whole = first in _WHOLE or any(type(part).__name__ in ("MixUp", "CutMix") for part in parts)
        self._finds_image = first in _IMAGE

    def on_input(self, inputs: Any, stand_in: Any) -> Any:
        """For a sample without a target. A transform that only rearranges a sample's fields has nothing to do."""
        if getattr(getattr(self.transform, "func", self.transform), "rearranges", False):
            return inputs
        rows = Rows(torch.arange(len(inputs)), len(inputs), inputs.device) if self.takes_rows else None
        if not self._whole:
            return self(inputs, rows)
        try:
            return input_of(self((inputs, stand_in), rows))
        except Exception as error:
            raise SegueError(f"a transform needs more of a sample than its input: {describe(error)}") from error

    def __call__(self, data: Any, rows: Rows | None = None) -> Any:
        call = partial(self.transform, rows=rows) if self.takes_rows else self.transform
        items = None if self._whole else trees.branches(data)
        if not items or not (isinstance(data, tuple | list) or self._finds_image or self._torchvision):
            return call(data)
        key = input_key(items)
        if self._torchvision and any(map(_moves_with_image, trees.leaves([v for k, v in items.items() if k != key]))):
            return call(data)
        items[key] = call(items[key])
        return trees.rebuild(data, items)


def _moves_with_image(leaf: Any) -> bool:
    """torchvision's masks, boxes and further images."""
    return isinstance(leaf, Image.Image) or type(leaf).__module__.startswith("torchvision.tv_tensors")
