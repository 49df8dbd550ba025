"""Heads: maps by level in, the model's output out."""

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from segue.jobs.vision.models.composed import Layers, Maps, Specs, pooled, resized
from segue.parts.models import Dropout


class Classification(nn.Module):
    """Class scores from the mean of the coarsest level."""

    def __init__(self, input_specs: Specs, num_classes: PositiveInt, dropout: Dropout = 0.0) -> None:
        super().__init__()
        self.level, top = max(input_specs.items())
        self.dropout, self.linear = nn.Dropout(dropout), nn.Linear(top.channels, num_classes)

    def forward(self, maps: Maps) -> Tensor:
        return self.linear(self.dropout(pooled(maps[self.level])))


class Segmentation(nn.Module):
    """Class scores for each pixel, from the sum of all levels at the size of the finest."""

    def __init__(
        self, input_specs: Specs, layers: Layers, num_classes: PositiveInt, channels: PositiveInt = 64
    ) -> None:
        super().__init__()
        self.lateral = nn.ModuleDict(
            {str(key): layers.conv(spec.channels, channels) for key, spec in input_specs.items()}
        )
        self.block, self.scores = layers.block(channels, channels), layers.conv(channels, num_classes)

    def forward(self, maps: Maps) -> Tensor:
        total, *coarser = (lateral(maps[int(level)]) for level, lateral in self.lateral.items())
        for each in coarser:
            total = total + resized(each, total)
        return self.scores(self.block(total))


class Embedding(nn.Module):
    """A vector from the mean of the coarsest level: projected to `size` if given, and of length 1 if `normalize`."""

    def __init__(self, input_specs: Specs, size: PositiveInt | None = None, normalize: bool = True) -> None:
        super().__init__()
        self.level, top = max(input_specs.items())
        self.linear, self.normalize = nn.Linear(top.channels, size) if size else nn.Identity(), normalize

    def forward(self, maps: Maps) -> Tensor:
        vectors = self.linear(pooled(maps[self.level]))
        return functional.normalize(vectors) if self.normalize else vectors
