"""Batch transforms that mix each sample with its partner in the global batch, and give soft targets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from segue._utils import trees
from segue.data.transforms import Rows
from segue.errors import InputError
from segue.jobs.vision.transforms.geometry import Probability, inside


@dataclass
class MixUp:
    """With probability `p`, blends two images and their targets, by a share drawn from Beta(alpha, alpha)."""

    num_classes: PositiveInt
    alpha: PositiveFloat = 0.2
    p: Probability = 1.0
    mixes = True

    def __call__(self, batch: Any, rows: Rows) -> Any:
        fields = trees.branches(batch) or {}
        if len(fields) != 2:
            raise InputError("mixing needs samples of (image, target); a `pick` transform can choose those two")
        images, targets = fields.values()
        if not targets.is_floating_point():
            targets = torch.nn.functional.one_hot(targets, self.num_classes).float()
        drawn = torch.from_numpy(np.random.beta(self.alpha, self.alpha, rows.total))[rows.index].float().to(rows.device)
        partners = rows.partners()
        images, share = self.mix(images, images[partners], drawn * (rows.rand() < self.p), rows)
        return trees.rebuild(batch, dict(zip(fields, (images, _blend(targets, targets[partners], share)), strict=True)))

    def mix(self, images: Tensor, others: Tensor, share: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """The mixed images, and the share that the partner really has in each."""
        return _blend(images, others, share), share


@dataclass
class CutMix(MixUp):
    """With probability `p`, pastes a box from the partner, and blends the targets by its area."""

    alpha: PositiveFloat = 1.0

    def mix(self, images: Tensor, others: Tensor, share: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        side, centre = share.sqrt(), rows.rand(2)
        box = inside(images, centre[:, 0] - side / 2, centre[:, 1] - side / 2, side, side)
        return torch.where(box, others, images), box.flatten(1).float().mean(1)


def _blend(own: Tensor, other: Tensor, share: Tensor) -> Tensor:
    return own + (other - own) * share.view(-1, *[1] * (own.ndim - 1))
