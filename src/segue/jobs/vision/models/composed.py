"""A model made of a backbone, a decoder and a head, each built from what the one before declares."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import Annotated, Any, Literal

from torch import Tensor, nn
from torch.nn import functional

from segue.config.spec import Component
from segue.errors import InputError

Backbone = Annotated[Any, Component("backbone")]
Norm = Literal["batch", "group", "instance", "none"]
Activation = Literal["relu", "gelu", "silu", "leaky_relu", "hardswish"]
Maps = dict[int, Tensor]
_ACTIVATIONS = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
    "hardswish": nn.Hardswish,
}


@dataclass(frozen=True)
class Feature:
    """One level of a part's `output_specs`."""

    channels: int
    stride: int


Specs = dict[int, Feature]


@dataclass(frozen=True)
class Layers:
    """The norm and the activation that a model's parts share, for images (`dims` 2) or clips (3)."""

    norm_name: str = "batch"
    activation_name: str = "relu"
    dims: int = 2

    def norm(self, channels: int) -> nn.Module:
        if self.norm_name == "group":
            return nn.GroupNorm(gcd(32, max(channels // 2, 1), channels), channels)
        if self.norm_name == "none":
            return nn.Identity()
        return getattr(nn, f"{self.norm_name.capitalize()}Norm{self.dims}d")(channels, affine=True)

    def activation(self) -> nn.Module:
        return _ACTIVATIONS[self.activation_name]()

    def conv(self, before: int, after: int, size: int = 1, dilation: int = 1, bias: bool = True) -> nn.Module:
        """A convolution that keeps the size."""
        return getattr(nn, f"Conv{self.dims}d")(before, after, size, 1, dilation * (size // 2), dilation, bias=bias)

    def block(self, before: int, after: int, size: int = 3, dilation: int = 1) -> nn.Sequential:
        convolution = self.conv(before, after, size, dilation, bias=self.norm_name == "none")
        return nn.Sequential(convolution, self.norm(after), self.activation())


class Composed(nn.Module):
    """`backbone`, an optional `decoder`, and `head`. A head's maps are brought to the size of the input."""

    def __init__(
        self,
        input_shape: Sequence[int],
        backbone: Backbone,
        head: Annotated[Any, Component("head")],
        decoder: Annotated[Any, Component("decoder")] | None = None,
        norm: Norm = "batch",
        activation: Activation = "relu",
    ) -> None:
        super().__init__()
        layers = Layers(norm, activation, len(input_shape) - 1)
        self.backbone = make_part(backbone, input_shape=tuple(input_shape), layers=layers)
        self.decoder = decoder and make_part(decoder, input_specs=specs_of(self.backbone), layers=layers)
        last = self.backbone if self.decoder is None else self.decoder
        self.head = make_part(head, input_specs=specs_of(last), layers=layers)

    def forward(self, inputs: Tensor) -> Any:
        maps = self.backbone(inputs)
        outputs = self.head(maps if self.decoder is None else self.decoder(maps))
        return resized(outputs, inputs) if isinstance(outputs, Tensor) and outputs.ndim == inputs.ndim > 2 else outputs


def make_part(part: Any, **known: Any) -> nn.Module:
    """From a config, a part arrives as a function of what its factory may ask for. From Python it may be live."""
    return part if isinstance(part, nn.Module) else part(**known)


def specs_of(part: nn.Module) -> Specs:
    specs = getattr(part, "output_specs", None)
    if not isinstance(specs, dict) or not specs:
        raise InputError(f"{type(part).__name__} needs `output_specs`: a segue.Feature for each level that it returns")
    return {level: Feature(*each) if isinstance(each, tuple) else each for level, each in sorted(specs.items())}


def resized(maps: Tensor, like: Tensor) -> Tensor:
    mode = ("linear", "bilinear", "trilinear")[maps.ndim - 3]
    return maps if maps.shape[2:] == like.shape[2:] else functional.interpolate(maps, like.shape[2:], mode=mode)


def pooled(maps: Tensor) -> Tensor:
    return maps.mean(tuple(range(2, maps.ndim))) if maps.ndim > 2 else maps
