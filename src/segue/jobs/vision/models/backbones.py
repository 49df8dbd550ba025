"""Backbones. Each returns its maps by level, and declares their channels and strides as `output_specs`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from segue._utils.extras import require
from segue.errors import InputError, suggest
from segue.jobs.vision.models.composed import Feature, Layers, Maps, Specs

_BLOCKS = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


def _by_level(features: Iterable[Feature]) -> Specs:
    """A level is the logarithm of the stride, or the next number where two have one stride."""
    specs: Specs = {}
    for feature in features:
        specs[max(round(math.log2(feature.stride)), max(specs, default=-1) + 1)] = feature
    return specs


def _require_images(input_shape: Sequence[int]) -> None:
    if len(input_shape) != 3:
        raise InputError(f"needs images of shape (channels, height, width), and the input is {tuple(input_shape)}")


class ConvNet(nn.Module):
    """A small backbone for images, or for clips of (channels, frames, height, width). Each width halves the image."""

    def __init__(
        self,
        input_shape: Sequence[int],
        layers: Layers,
        widths: Sequence[PositiveInt] = (32, 64, 128),
        depth: PositiveInt = 1,
        last_stride: Literal[1, 2] = 2,
    ) -> None:
        super().__init__()
        if len(input_shape) not in (3, 4):
            raise InputError(f"needs images or clips, and the input has the shape {tuple(input_shape)}")
        channels, stride, features = input_shape[0], 1, []
        for index, width in enumerate(widths):
            stage = nn.Sequential(*(layers.block(width if more else channels, width) for more in range(depth)))
            if index < len(widths) - 1 or last_stride == 2:
                pool = nn.MaxPool2d(2, ceil_mode=True) if layers.dims == 2 else nn.MaxPool3d((1, 2, 2), ceil_mode=True)
                stage[-1].insert(2, pool)  # type: ignore[operator]
                stride *= 2
            self.add_module(str(index), stage)
            features.append(Feature(channels := width, stride))
        self.output_specs = _by_level(features)
        if layers.dims == 2:
            self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, inputs: Tensor) -> Maps:
        return {
            level: (inputs := stage(inputs)) for level, stage in zip(self.output_specs, self.children(), strict=True)
        }


class ResNet(nn.Module):
    """torchvision's blocks under its key names. The `small` stem keeps the size, as for 32 x 32 images."""

    def __init__(
        self,
        input_shape: Sequence[int],
        layers: Layers,
        depth: Literal[10, 18, 34, 50, 101, 152] = 18,
        width: PositiveInt = 64,
        last_stride: Literal[1, 2] = 2,
        stem: Literal["standard", "small"] = "standard",
    ) -> None:
        from torchvision.models.resnet import BasicBlock, Bottleneck

        super().__init__()
        _require_images(input_shape)
        small, block = stem == "small", Bottleneck if depth >= 50 else BasicBlock
        self.conv1 = nn.Conv2d(input_shape[0], width, *((3, 1, 1) if small else (7, 2, 3)), bias=False)
        self.bn1, self.relu = layers.norm(width), layers.activation()
        self.maxpool = nn.Identity() if small else nn.MaxPool2d(3, 2, 1)
        features = [Feature(width, 1 if small else 4)]
        for index, (count, stride) in enumerate(zip(_BLOCKS[depth], (1, 2, 2, last_stride), strict=True)):
            before, inner = features[-1].channels, width * 2**index
            after, shortcut = inner * block.expansion, None
            if stride != 1 or before != after:
                shortcut = nn.Sequential(nn.Conv2d(before, after, 1, stride, bias=False), layers.norm(after))
            blocks = [block(before, inner, stride, shortcut, norm_layer=layers.norm)]
            blocks += [block(after, inner, norm_layer=layers.norm) for _ in range(count - 1)]
            for each in blocks:
                each.relu = layers.activation()
            self.add_module(f"layer{index + 1}", nn.Sequential(*blocks))
            features.append(Feature(after, features[-1].stride * stride))
        self.output_specs = _by_level(features[1:])
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")

    def forward(self, images: Tensor) -> Maps:
        maps = self.maxpool(self.relu(self.bn1(self.conv1(images))))
        return {level: (maps := getattr(self, f"layer{i + 1}")(maps)) for i, level in enumerate(self.output_specs)}


class Timm(nn.Module):
    """A timm model's feature maps, with its own norm and activation. `options` go to `timm.create_model`."""

    first_weights = ("pretrained",)

    def __init__(
        self, input_shape: Sequence[int], name: str, pretrained: bool = False, options: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        _require_images(input_shape)
        timm, name = require("timm"), name.removeprefix("timm/")
        if ":" not in name and not timm.is_model(name):
            raise InputError(f"timm has no model {name!r}.{suggest(name.partition('.')[0], timm.list_models(), 3)}")
        settings = {"in_chans": input_shape[0], **(options or {})}
        if getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
            settings.setdefault("img_size", tuple(input_shape[1:]))
        try:
            self.net = timm.create_model(name, pretrained, features_only=True, **settings)
            info = self.net.feature_info
            self.output_specs = _by_level(map(Feature, info.channels(), info.reduction()))
        except RuntimeError as error:
            if "features_only" not in str(error):
                raise
            # It has no maps to give, so its pooled features stand as a map of one pixel.
            self.net = timm.create_model(name, pretrained, num_classes=0, **settings)
            self.output_specs = _by_level([Feature(self.net.head_hidden_size, input_shape[-1])])

    def forward(self, images: Tensor) -> Maps:
        maps = self.net(images)
        if isinstance(maps, Tensor):
            maps = [maps[:, :, None, None]]
        elif getattr(self.net, "output_fmt", None) == "NHWC":
            maps = [each.permute(0, 3, 1, 2) for each in maps]
        return dict(zip(self.output_specs, maps, strict=True))


class Torchvision(nn.Module):
    """A convolutional torchvision model up to its pooling, with its own norm and activation."""

    first_weights = ("weights",)

    def __init__(self, input_shape: Sequence[int], name: str, weights: str | None = None) -> None:
        from torchvision import models

        super().__init__()
        _require_images(input_shape)
        if name not in (known := models.list_models(models)):
            raise InputError(f"torchvision has no model {name!r}.{suggest(name, known, 3)}")
        if name.startswith(("vit", "swin", "maxvit", "inception", "googlenet")):
            raise InputError(f"{name} is no plain chain of convolutional stages; take it from the `timm` backbone")
        if input_shape[0] not in (1, 3):
            raise InputError(f"{name} takes grey or RGB images, and the input has {input_shape[0]} channels")
        for key, child in models.get_model(name, weights=weights).named_children():
            if key in ("avgpool", "classifier", "fc"):
                break
            self.add_module(key, child)
        with torch.no_grad():
            shapes = [maps.shape for maps in self.eval()._each(torch.zeros(1, 3, 256, 256))]
        self.train()
        last = {2 ** round(math.log2(256 / shape[-1])): index for index, shape in enumerate(shapes)}
        self.output_specs = _by_level(Feature(shapes[index][1], stride) for stride, index in last.items())
        self._levels = dict(zip(last.values(), self.output_specs, strict=True))

    def _each(self, maps: Tensor) -> Iterable[Tensor]:
        for name, child in self.named_children():
            for stage in child.children() if name in ("features", "layers", "trunk_output") else [child]:
                yield (maps := stage(maps))

    def forward(self, images: Tensor) -> Maps:
        stages = enumerate(self._each(images.expand(-1, 3, -1, -1)))
        return {self._levels[index]: maps for index, maps in stages if index in self._levels}
