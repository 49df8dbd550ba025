"""A compact coarse-to-fine network. One set of weights serves every level, so a larger image just has more levels."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

_SMALLEST = 10
"""The coarsest level's shorter side has at least this many pixels."""


def resize_flow(flow: Tensor, size: torch.Size | list[int]) -> Tensor:
    if list(flow.shape[2:]) == list(size):
        return flow
    ratios = flow.new_tensor([size[1] / flow.shape[3], size[0] / flow.shape[2]])
    return functional.interpolate(flow, list(size), mode="bilinear") * ratios[:, None, None]


def warp(maps: Tensor, flow: Tensor) -> Tensor:
    """What `maps` has where the flow points; zero beyond its edge."""
    height, width = maps.shape[2:]
    across, down = (torch.arange(side, device=flow.device) + 0.5 for side in (width, height))
    places = torch.stack([(across + flow[:, 0]) / width, (down[:, None] + flow[:, 1]) / height], -1)
    # Half precision cannot tell the pixels of a wide image apart.
    return functional.grid_sample(maps.float(), 2 * places.float() - 1, align_corners=False).to(maps.dtype)


def correlate(first: Tensor, second: Tensor, down: int, across: int) -> Tensor:
    """The products of features at each offset of up to `down` rows and `across` columns, row by row."""
    height, width = first.shape[2:]
    padded = functional.pad(second, (across, across, down, down))
    windows = (padded[:, :, y : y + height, x : x + width] for y in range(2 * down + 1) for x in range(2 * across + 1))
    return torch.stack([(first * window).sum(1) for window in windows], 1)


def _detail(maps: Tensor) -> Tensor:
    """Less the surroundings' mean, which is taken at a sixth of the size, where it is cheap."""
    coarse = functional.interpolate(
        maps, [max(side // 6, 1) for side in maps.shape[2:]], mode="bilinear", antialias=True
    )
    return maps - functional.interpolate(coarse, maps.shape[2:], mode="bilinear")


def _unit(features: Tensor) -> Tensor:
    return features * (features.square().sum(1, keepdim=True) + 1e-4).rsqrt()


class Refiner(nn.Module):
    """Improves a flow at half the size of the images that it is given."""

    offsets: Tensor
    window: Tensor

    def __init__(self, width: int, radius: int, disparity: bool) -> None:
        super().__init__()
        self.reach = (0, 2 * radius) if disparity else (radius, radius)
        offsets = torch.cartesian_prod(*(torch.arange(-each, each + 1.0) for each in self.reach)).flip(1)
        self.register_buffer("offsets", offsets, persistent=False)
        self.register_buffer("window", torch.full((len(offsets), 1, 3, 3), 1 / 9), persistent=False)
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 16, 4, 2, 1, padding_mode="replicate"), nn.LeakyReLU(0.1), nn.Conv2d(16, 24, 3, padding=1)
        )
        self.decoder = nn.Sequential(nn.Conv2d(len(offsets) + 4 + 8, width, 3, padding=1))
        for dilation in (2, 4, 1):
            self.decoder.extend([nn.LeakyReLU(0.1), nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)])
        self.decoder.extend([nn.LeakyReLU(0.1), nn.Conv2d(width, 3, 3, padding=1)])
        self.sharpness, self.disparity = nn.Parameter(torch.tensor([2.5])), disparity
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def encode(self, images: Tensor) -> Tensor:
        return self.encoder(4 * _detail(images))

    def forward(self, features: Tensor, flow: Tensor) -> Tensor:
        first, second = features.chunk(2)
        moved = warp(second[:, 8:], flow)
        costs = correlate(_unit(first[:, 8:].contiguous()), _unit(moved.contiguous()), *self.reach)
        costs = costs.contiguous(memory_format=torch.channels_last)
        # The likeliest offset, and the flow's departure from its surroundings: neither depends on its size.
        chances = (
            functional.conv2d(costs, self.window, padding=1, groups=len(self.offsets)) * self.sharpness.exp()
        ).softmax(1)
        guess, detail = torch.einsum("nkhw,kc->nchw", chances, self.offsets), _detail(flow)
        decoded = self.decoder(torch.cat([2 * costs - 1, guess, detail, first[:, :8]], 1))
        change = decoded[:, :2] + guess * decoded[:, 2:].sigmoid()
        return flow + (change * change.new_tensor([1, 0])[:, None, None] if self.disparity else change)


class Pyramid(nn.Module):
    """Warps, correlates within `radius` and refines, from the coarsest level up to half the images' size.

    Of several `networks`, only the last trains. Each further one goes over the two finest levels again, from the flow
    of the one before. With `disparity` the search is along the rows. Evaluation refines each level `passes` times.
    """

    def __init__(
        self,
        width: PositiveInt = 32,
        radius: PositiveInt = 2,
        networks: PositiveInt = 1,
        passes: PositiveInt = 2,
        disparity: bool = False,
    ) -> None:
        super().__init__()
        self.networks = nn.ModuleList(Refiner(width, radius, disparity) for _ in range(networks))
        self.networks[:-1].requires_grad_(False)
        self.passes, self.disparity = passes, disparity

    def forward(self, first: Tensor, second: Tensor) -> list[Tensor]:
        """The last network's flows, each in its own level's pixels."""
        levels = [torch.cat([first, second]).contiguous(memory_format=torch.channels_last)]
        while min(levels[0].shape[2:]) >= 4 * _SMALLEST:
            size = [2 * (side // 4) for side in levels[0].shape[2:]]
            levels.insert(0, functional.interpolate(levels[0], size, mode="bilinear", antialias=True))
        flow = first.new_zeros(len(first), 2, 1, 1)
        for number, network in enumerate(self.networks):
            flows = []
            for images in levels[-2:] if number else levels:
                features = network.encode(images)  # type: ignore[operator]
                flow = resize_flow(flow.detach(), features.shape[2:])
                for _ in range(1 if self.training else self.passes):
                    flow = network(features, flow)
                flows.append(flow)
        return flows
