"""The task and the hook of gan.yaml."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

import segue

NOISE = 64
"""The length of the noise vector from which the generator makes an image."""


@segue.register("task", "gan")
class Gan(segue.Task):
    """A generator and a discriminator for 28 x 28 grey images in [-1, 1], with the non-saturating loss.

    The generator is `model`, so that it is what `model.safetensors` holds. The config needs the phases `generator` and
    `discriminator`, as gan.yaml has them.

    Args:
        width: The number of channels next to the image in both networks. Their inner layers have twice as many.

    Example:
        imports: [segue.recipes.gan_parts]
        task: {_delete_: true, type: gan, width: 64}
    """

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
        """The loss of the network that the current phase trains."""
        real = batch[0]
        trains_generator = ctx.phase == "generator"
        with torch.set_grad_enabled(trains_generator):
            fake = self.model(torch.randn(len(real), NOISE, device=real.device))
        if trains_generator:
            return softplus(-self.discriminator(fake)).mean()
        fake_loss = softplus(self.discriminator(fake)).mean()
        real_loss = softplus(-self.discriminator(real)).mean()
        return fake_loss + real_loss


@segue.register("hook", "sample_grid")
class SampleGrid:
    """Draws 64 samples from the same noise after each epoch, into `samples-<step>.png` in the stage's folder.

    Example:
        imports: [segue.recipes.gan_parts]
        hooks: {samples: sample_grid}
    """

    watches_only = True

    @torch.no_grad()
    def on_epoch_end(self, ctx: segue.Context) -> None:
        from torchvision.utils import save_image

        fixed_seed = torch.Generator().manual_seed(0)
        noise = torch.randn(64, NOISE, generator=fixed_seed).to(ctx.device)
        generator = ctx.task.get_submodule("model").eval()
        images = generator(noise)
        generator.train()
        if segue.dist.rank() == 0:
            save_image(images / 2 + 0.5, ctx.out / f"samples-{ctx.step}.png")
