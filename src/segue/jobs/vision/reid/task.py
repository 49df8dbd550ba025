"""The task of finding the same identity in other pictures."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from segue import Context, InputError, Task
from segue.jobs.vision.models.composed import Activation, Backbone, Layers, Norm, make_part, pooled, specs_of
from segue.jobs.vision.reid.ranking import ranking


def hard_triplet(embeddings: Tensor, identities: Tensor, margin: float) -> Tensor:
    """The batch-hard triplet loss: each sample's farthest positive should be `margin` nearer than its nearest negative.

    It is a mean over the samples that have both a positive and a negative in the batch.
    """
    distances = torch.cdist(embeddings.float(), embeddings.float(), compute_mode="donot_use_mm_for_euclid_dist")
    same_identity = identities[:, None] == identities[None]
    farthest_positive = distances.where(same_identity, 0).amax(1)
    nearest_negative = distances.where(~same_identity, torch.inf).amin(1)
    has_positive = same_identity.sum(1) > 1
    has_negative = ~same_identity.all(1)
    usable = has_positive & has_negative
    violations = (farthest_positive - nearest_negative + margin).where(usable, 0).relu()
    return violations.sum() / usable.sum().clamp(min=1)


class Embedder(nn.Module):
    """The mean of a backbone's coarsest level, through a BatchNorm neck."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        specs = specs_of(backbone)
        self.level = max(specs)
        self.backbone = backbone
        self.neck = nn.BatchNorm1d(specs[self.level].channels)
        self.neck.bias.requires_grad_(False)  # Cosines are taken about the origin.

    def forward(self, images: Tensor, with_neck: bool = True) -> Tensor:
        """Training gets its features from here too, without the neck, since `runtime.compile` compiles only this."""
        features = pooled(self.backbone(images)[self.level])
        return self.neck(features) if with_neck else features


class ReId(Task):
    """On samples of (image, identity, camera, is a query): smoothed cross-entropy after the neck, triplets before it.

    Training needs only the first two fields. The model embeds an image as the mean of the backbone's coarsest level,
    through a BatchNorm layer: the neck.

    Args:
        input_shape: An image's channels, height and width. Segue infers it from the data.
        num_classes: The number of training identities. Segue infers it from the data.
        backbone: Turns an image into feature maps by level.
        label_smoothing: The label smoothing of the cross-entropy.
        margin: The margin of the triplet loss. Null leaves that loss out.
        norm: The backbone's normalisation, unless it is `timm` or `torchvision`.
        activation: The backbone's activation, with the same exceptions.

    Example:
        task:
          _delete_: true
          type: reid
          backbone: {type: resnet, depth: 18, last_stride: 1}
        data:
          train:
            dataset: {type: market1501, root: data/market1501, split: train}
            sampler: identities
          val:
            dataset: {type: market1501, root: data/market1501, split: test}
    """

    compares_samples = True

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: PositiveInt,
        backbone: Backbone,
        label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.1,
        margin: NonNegativeFloat | None = 0.3,
        norm: Norm = "batch",
        activation: Activation = "relu",
    ) -> None:
        super().__init__()
        layers = Layers(norm, activation)
        self.model = Embedder(make_part(backbone, input_shape=tuple(input_shape), layers=layers))
        self.classifier = nn.Linear(self.model.neck.num_features, num_classes, bias=False)
        nn.init.normal_(self.classifier.weight, std=0.001)
        self.label_smoothing = label_smoothing
        self.margin = margin

    def loss(self, batch: Any, ctx: Context) -> dict[str, Tensor]:
        features = self.model(batch[0], with_neck=False)
        identities = batch[1]
        scores = self.classifier(self.model.neck(features))
        terms = {"identity": functional.cross_entropy(scores, identities, label_smoothing=self.label_smoothing)}
        if self.margin is not None:
            terms["triplet"] = hard_triplet(features, identities, self.margin)
        return terms

    def evaluate(self, batch: Any, ctx: Context) -> tuple[Tensor, ...]:
        if len(batch) != 4:
            raise InputError("reid scores samples of (image, identity, camera or -1, whether it is a query)")
        embeddings = self.model(batch[0])
        return embeddings, *batch[1:]

    def default_metrics(self) -> dict[str, Any]:
        # Under an empty name, the scores are logged as `val/mAP` and not as `val/ranking/mAP`.
        return {"": ranking}
