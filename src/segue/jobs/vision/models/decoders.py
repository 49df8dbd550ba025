"""Decoders. Each takes feature maps by level, and returns other maps by level."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from pydantic import PositiveInt
from torch import nn

from segue.jobs.vision.models.composed import Feature, Layers, Maps, Specs, pooled, resized


class FPN(nn.Module):
    """A feature pyramid: every level gets `channels` channels, and the coarser levels are added to it.

    Args:
        input_specs: The backbone's levels. The model passes them.
        layers: The model's kinds of norm and activation. The model passes them.
        channels: The channels of every level of the output.

    Example:
        task:
          model:
            _delete_: true
            type: composed
            backbone: convnet
            decoder: {type: fpn, channels: 64}
            head: classification
    """

    def __init__(self, input_specs: Specs, layers: Layers, channels: PositiveInt = 128) -> None:
        super().__init__()
        self.lateral = nn.ModuleDict(
            {str(level): layers.conv(spec.channels, channels) for level, spec in input_specs.items()}
        )
        self.output = nn.ModuleDict({str(level): layers.block(channels, channels) for level in input_specs})
        self.output_specs = {level: Feature(channels, spec.stride) for level, spec in input_specs.items()}

    def forward(self, maps: Maps) -> Maps:
        outputs = {}
        coarser = None
        for level in reversed(self.output_specs):
            merged = self.lateral[str(level)](maps[level])
            if coarser is not None:
                merged = merged + resized(coarser, merged)
            outputs[level] = self.output[str(level)](merged)
            coarser = merged
        return outputs


class ASPP(nn.Module):
    """Atrous spatial pyramid pooling on the coarsest level.

    Args:
        input_specs: The backbone's levels. The model passes them.
        layers: The model's kinds of norm and activation. The model passes them.
        channels: The channels of each branch, and of the output.
        rates: The dilation of each 3 x 3 branch.

    Example:
        task:
          model:
            _delete_: true
            type: composed
            backbone: convnet
            decoder: {type: aspp, channels: 64, rates: [2, 4]}
            head: classification
    """

    def __init__(
        self,
        input_specs: Specs,
        layers: Layers,
        channels: PositiveInt = 128,
        rates: Sequence[PositiveInt] = (6, 12, 18),
    ) -> None:
        super().__init__()
        self.level = max(input_specs)
        coarsest = input_specs[self.level]
        atrous = [layers.block(coarsest.channels, channels, size=3, dilation=rate) for rate in rates]
        pointwise = layers.block(coarsest.channels, channels, size=1)
        self.branches = nn.ModuleList([pointwise, *atrous])
        # The branch for the whole image has no norm, since a batch of one would give it a single value.
        self.whole = nn.Sequential(nn.Linear(coarsest.channels, channels), layers.activation())
        self.merge = layers.block((len(self.branches) + 1) * channels, channels, size=1)
        self.output_specs = {self.level: Feature(channels, coarsest.stride)}

    def forward(self, maps: Maps) -> Maps:
        coarsest = maps[self.level]
        branch_outputs = [branch(coarsest) for branch in self.branches]
        whole_image = self.whole(pooled(coarsest))
        spatial_axes = [None] * (coarsest.ndim - 2)
        at_every_pixel = whole_image[(..., *spatial_axes)].expand_as(branch_outputs[0])
        joined = torch.cat([*branch_outputs, at_every_pixel], 1)
        return {self.level: self.merge(joined)}


class UNet(nn.Module):
    """Climbs from the coarsest level to the finest, joining each on the way and taking on its channel count.

    Args:
        input_specs: The backbone's levels. The model passes them.
        layers: The model's kinds of norm and activation. The model passes them.

    Example:
        task:
          model: {_delete_: true, type: composed, backbone: convnet, decoder: unet, head: classification}
    """

    def __init__(self, input_specs: Specs, layers: Layers) -> None:
        super().__init__()
        self.levels = sorted(input_specs, reverse=True)
        self.blocks = nn.ModuleList()
        for coarser_level, level in pairwise(self.levels):
            channels = input_specs[level].channels
            joined_channels = input_specs[coarser_level].channels + channels
            self.blocks.append(nn.Sequential(layers.block(joined_channels, channels), layers.block(channels, channels)))
        finest_level = self.levels[-1]
        self.output_specs = {finest_level: input_specs[finest_level]}

    def forward(self, maps: Maps) -> Maps:
        hidden = maps[self.levels[0]]
        for level, block in zip(self.levels[1:], self.blocks, strict=True):
            skip = maps[level]
            hidden = block(torch.cat([resized(hidden, skip), skip], 1))
        return {self.levels[-1]: hidden}
