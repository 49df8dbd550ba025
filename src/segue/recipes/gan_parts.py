"""The task and the hook of gan.yaml."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

import segue

NOISE = 64


@segue.register("task", "gan")
class Gan(segue.Task):
    """A generator and a discriminator for 28 x 28 grey images in [-1, 1], with the non-saturating loss."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.model = nn.Sequential(
            nn.Linear(NOISE, 2 * width * 7 * 7, bias=False),
            nn.Unflatten(1, (2 * width, 7, 7)),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * width, width, 4, 2, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.ConvTranspose2d(width, 1, 4, 2, 1),
            nn.Tanh(),
        )
        self.discriminator = nn.Sequential(
            nn.Conv2d(1, width, 4, 2, 1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 2 * width, 4, 2, 1),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(2 * width * 7 * 7, 1),
        )

    def loss(self, batch: Any, ctx: segue.Context) -> Tensor:
        real = batch[0]
        with torch.set_grad_enabled(ctx.phase == "generator"):
            fake = self.model(torch.randn(len(real), NOISE, device=real.device))
        if ctx.phase == "generator":
            return softplus(-self.discriminator(fake)).mean()
        return softplus(self.discriminator(fake)).mean() + softplus(-self.discriminator(real)).mean()


@segue.register("hook", "sample_grid")
class SampleGrid:
    """Draws the same 64 samples after each epoch."""

    watches_only = True

    @torch.no_grad()
    def on_epoch_end(self, ctx: segue.Context) -> None:
        from torchvision.utils import save_image

        noise = torch.randn(64, NOISE, generator=torch.Generator().manual_seed(0)).to(ctx.device)
        generator = ctx.task.get_submodule("model").eval()
        images = generator(noise)
        generator.train()
        if segue.dist.rank() == 0:
            save_image(images / 2 + 0.5, ctx.out / f"samples-{ctx.step}.png")
