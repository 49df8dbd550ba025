"""Heads. Each takes feature maps by level, and returns the model's output."""

from typing import Annotated

from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from segue.jobs.vision.models.composed import Layers, Maps, Specs, pooled, resized

Dropout = Annotated[float, Field(ge=0, lt=1)]


class Classification(nn.Module):
    """Class scores from the mean of the coarsest level.

    Args:
        input_specs: The levels of the part before. The model passes them.
        num_classes: The number of scores. Segue infers it from the data.
        dropout: The probability of dropout before the linear layer.

    Example:
        task:
          model:
            _delete_: true
            type: composed
            backbone: convnet
            head: {type: classification, dropout: 0.2}
    """

    def __init__(self, input_specs: Specs, num_classes: PositiveInt, dropout: Dropout = 0.0) -> None:
        super().__init__()
        self.level = max(input_specs)
        self.dropout = nn.Dropout(dropout)
        self.linear = nn.Linear(input_specs[self.level].channels, num_classes)

    def forward(self, maps: Maps) -> Tensor:
        features = pooled(maps[self.level])
        return self.linear(self.dropout(features))


class Segmentation(nn.Module):
    """Class scores for each pixel, from the sum of all levels at the size of the finest.

    Args:
        input_specs: The levels of the part before. The model passes them.
        layers: The model's kinds of norm and activation. The model passes them.
        num_classes: The number of scores for each pixel. Segue infers it from the data.
        channels: Each level is projected to this many channels before the sum.

    Example:
        task:
          type: segmentation
          model:
            _delete_: true
            type: composed
            backbone: convnet
            head: {type: segmentation, channels: 32}
        data:
          train: {dataset: shapes}
          val: {dataset: shapes}
    """

    def __init__(
        self, input_specs: Specs, layers: Layers, num_classes: PositiveInt, channels: PositiveInt = 64
    ) -> None:
        super().__init__()
        self.lateral = nn.ModuleDict(
            {str(level): layers.conv(spec.channels, channels) for level, spec in input_specs.items()}
        )
        self.block = layers.block(channels, channels)
        self.scores = layers.conv(channels, num_classes)

    def forward(self, maps: Maps) -> Tensor:
        projected = [lateral(maps[int(level)]) for level, lateral in self.lateral.items()]
        total = projected[0]
        for coarser in projected[1:]:
            total = total + resized(coarser, total)
        return self.scores(self.block(total))


class Embedding(nn.Module):
    """A vector from the mean of the coarsest level.

    Args:
        input_specs: The levels of the part before. The model passes them.
        size: A linear layer projects the vector to this size. By default it has one entry for each channel.
        normalize: Scale the vector to a length of 1.

    Example:
        task:
          model:
            _delete_: true
            type: composed
            backbone: convnet
            head: {type: embedding, size: 64}
    """

    def __init__(self, input_specs: Specs, size: PositiveInt | None = None, normalize: bool = True) -> None:
        super().__init__()
        self.level = max(input_specs)
        self.linear = nn.Linear(input_specs[self.level].channels, size) if size else nn.Identity()
        self.normalize = normalize

    def forward(self, maps: Maps) -> Tensor:
        vectors = self.linear(pooled(maps[self.level]))
        return functional.normalize(vectors) if self.normalize else vectors
