"""Decoders: maps by level in, maps by level out."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import nn

from segue.jobs.vision.models.composed import Feature, Layers, Maps, Specs, pooled, resized


class FPN(nn.Module):
    """A feature pyramid: every level gets `channels` channels, and what the coarser ones know."""

    def __init__(self, input_specs: Specs, layers: Layers, channels: PositiveInt = 128) -> None:
        super().__init__()
        self.lateral = nn.ModuleDict(
            {str(key): layers.conv(spec.channels, channels) for key, spec in input_specs.items()}
        )
        self.output = nn.ModuleDict({str(level): layers.block(channels, channels) for level in input_specs})
        self.output_specs = {level: Feature(channels, spec.stride) for level, spec in input_specs.items()}

    def forward(self, maps: Maps) -> Maps:
        found, above = {}, None
        for level in reversed(self.output_specs):
            own = self.lateral[str(level)](maps[level])
            above = own if above is None else own + resized(above, own)
            found[level] = self.output[str(level)](above)
        return found


class ASPP(nn.Module):
    """Atrous spatial pyramid pooling on the coarsest level."""

    def __init__(
        self,
        input_specs: Specs,
        layers: Layers,
        channels: PositiveInt = 128,
        rates: Sequence[PositiveInt] = (6, 12, 18),
    ) -> None:
        super().__init__()
        self.level, top = max(input_specs.items())
        atrous = [layers.block(top.channels, channels, 3, rate) for rate in rates]
        self.branches = nn.ModuleList([layers.block(top.channels, channels, 1), *atrous])
        # No norm here: a batch of one would give it a single value.
        self.whole = nn.Sequential(nn.Linear(top.channels, channels), layers.activation())
        self.merge = layers.block((len(rates) + 2) * channels, channels, 1)
        self.output_specs = {self.level: Feature(channels, top.stride)}

    def forward(self, maps: Maps) -> Maps:
        top = maps[self.level]
        found = [branch(top) for branch in self.branches]
        whole = self.whole(pooled(top))[(..., *[None] * (top.ndim - 2))].expand_as(found[0])
        return {self.level: self.merge(torch.cat([*found, whole], 1))}


class UNet(nn.Module):
    """Climbs from the coarsest level to the finest, joining each on the way and taking on its channel count."""

    def __init__(self, input_specs: Specs, layers: Layers) -> None:
        super().__init__()
        self.levels, self.blocks = sorted(input_specs, reverse=True), nn.ModuleList()
        for above, level in zip(self.levels, self.levels[1:], strict=False):
            own = input_specs[level].channels
            self.blocks.append(
                nn.Sequential(layers.block(input_specs[above].channels + own, own), layers.block(own, own))
            )
        self.output_specs = {self.levels[-1]: input_specs[self.levels[-1]]}

    def forward(self, maps: Maps) -> Maps:
        above = maps[self.levels[0]]
        for level, block in zip(self.levels[1:], self.blocks, strict=True):
            above = block(torch.cat([resized(above, maps[level]), maps[level]], 1))
        return {self.levels[-1]: above}
