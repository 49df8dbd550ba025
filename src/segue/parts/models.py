"""Small networks, each a `backbone` and a linear `head`."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

Dropout = Annotated[float, Field(ge=0, lt=1)]


class MLP(nn.Module):
    """A multilayer perceptron on the flattened input. For regression, `num_classes` is the number of outputs."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: PositiveInt,
        widths: Sequence[PositiveInt] = (128,),
        dropout: Dropout = 0.0,
    ) -> None:
        super().__init__()
        sizes = [math.prod(input_shape), *widths]
        self.backbone = nn.Sequential()
        for before, after in zip(sizes, widths, strict=False):
            self.backbone.extend([nn.Linear(before, after), nn.ReLU(), *([nn.Dropout(dropout)] if dropout else [])])
        self.head = nn.Linear(sizes[-1], num_classes)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.backbone(inputs.reshape(len(inputs), -1)))


class ConvNet(nn.Module):
    """One block per width: `depths` convolutions with BatchNorm, then a halving of the image."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: PositiveInt,
        widths: Sequence[PositiveInt] = (32, 64, 128),
        depths: PositiveInt | Sequence[PositiveInt] = 1,
        pooling: Literal["flatten", "mean"] = "flatten",
        dropout: Dropout = 0.0,
    ) -> None:
        super().__init__()
        if len(input_shape) != 3:
            raise ValueError(f"needs images of shape (channels, height, width), and the input is {tuple(input_shape)}")
        depths = [depths] * len(widths) if isinstance(depths, int) else depths
        if len(depths) != len(widths):
            raise ValueError(f"has {len(widths)} widths but {len(depths)} depths")
        channels, height, width = input_shape
        self.backbone = nn.Sequential()
        for wide, deep in zip(widths, depths, strict=True):
            block = nn.Sequential()
            for layer in range(deep):
                block.extend([nn.Conv2d(channels, wide, 3, padding=1, bias=False), nn.BatchNorm2d(wide)])
                if layer == deep - 1 and min(height, width) > 1:
                    block.append(nn.MaxPool2d(2))  # Before the ReLU: the same result from a quarter of the work.
                    height, width = height // 2, width // 2
                block.append(nn.ReLU(inplace=True))
                channels = wide
            self.backbone.append(block)
        self.pooling, self.dropout = pooling, nn.Dropout(dropout)
        self.head = nn.Linear(channels * (height * width if pooling == "flatten" else 1), num_classes)
        self.backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone(images)
        return self.head(self.dropout(features.flatten(1) if self.pooling == "flatten" else features.mean((2, 3))))
