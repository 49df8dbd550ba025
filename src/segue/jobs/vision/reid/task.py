"""Re-identification: finding the same identity in other pictures."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from segue.engine.context import Context
from segue.engine.task import Task
from segue.errors import InputError
from segue.jobs.vision.models.composed import Activation, Backbone, Layers, Norm, make_part, pooled, specs_of
from segue.jobs.vision.reid.ranking import ranking
from segue.parts.models import Dropout


def hard_triplet(embeddings: Tensor, identities: Tensor, margin: float) -> Tensor:
    """For each sample that has both: how much its farthest match is not `margin` nearer than its nearest other."""
    distances = torch.cdist(embeddings.float(), embeddings.float(), compute_mode="donot_use_mm_for_euclid_dist")
    same = identities[:, None] == identities[None]
    farthest, nearest = distances.where(same, 0).amax(1), distances.where(~same, torch.inf).amin(1)
    usable = (same.sum(1) > 1) & ~same.all(1)
    return (farthest - nearest + margin).where(usable, 0).relu().sum() / usable.sum().clamp(min=1)


class Embedder(nn.Module):
    """The mean of a backbone's coarsest level, through a BatchNorm neck."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.level, top = max(specs_of(backbone).items())
        self.backbone, self.neck = backbone, nn.BatchNorm1d(top.channels)
        self.neck.bias.requires_grad_(False)  # Cosines are taken about the origin.

    def forward(self, images: Tensor, with_neck: bool = True) -> Tensor:
        """Training goes through here too, since `runtime.compile` compiles nothing else."""
        features = pooled(self.backbone(images)[self.level])
        return self.neck(features) if with_neck else features


class ReId(Task):
    """On samples of (image, identity, camera, is a query): smoothed cross-entropy after the neck, triplets before it.

    A `margin` of null leaves the triplet loss out. Training needs only the first two fields.
    """

    compares_samples = True

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: PositiveInt,
        backbone: Backbone,
        label_smoothing: Dropout = 0.1,
        margin: NonNegativeFloat | None = 0.3,
        norm: Norm = "batch",
        activation: Activation = "relu",
    ) -> None:
        super().__init__()
        self.model = Embedder(make_part(backbone, input_shape=tuple(input_shape), layers=Layers(norm, activation)))
        self.classifier = nn.Linear(self.model.neck.num_features, num_classes, bias=False)
        nn.init.normal_(self.classifier.weight, std=0.001)
        self.label_smoothing, self.margin = label_smoothing, margin

    def loss(self, batch: Any, ctx: Context) -> dict[str, Tensor]:
        features, identities = self.model(batch[0], with_neck=False), batch[1]
        scores = self.classifier(self.model.neck(features))
        terms = {"identity": functional.cross_entropy(scores, identities, label_smoothing=self.label_smoothing)}
        return terms if self.margin is None else terms | {"triplet": hard_triplet(features, identities, self.margin)}

    def evaluate(self, batch: Any, ctx: Context) -> tuple[Tensor, ...]:
        if len(batch) != 4:
            raise InputError("reid scores samples of (image, identity, camera or -1, whether it is a query)")
        return self.model(batch[0]), *batch[1:]

    def default_metrics(self) -> dict[str, Any]:
        return {"": ranking}
