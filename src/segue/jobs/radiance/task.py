"""The task, its pictures and its predictor."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

import segue
from segue.jobs.radiance.cameras import read_cameras
from segue.jobs.radiance.rendering import Rendered, distortion, render

_PRUNE_EVERY = 50


class Radiance(segue.Task):
    """Fits a field to rays, with the loss terms `colour`, `distortion` and `roughness`, and scores whole views.

    The field spans a cube of `radius` about the origin or, if `unbounded`, all space, with the ball of that radius in
    full detail. Rays start `near` from the camera and have `samples` samples. A view takes `chunk` rays at a time.
    """

    predictor = "radiance/views"

    def __init__(
        self,
        model: nn.Module,
        radius: PositiveFloat = 1.5,
        unbounded: bool = False,
        near: NonNegativeFloat = 0.0,
        samples: PositiveInt = 192,
        chunk: PositiveInt = 4096,
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.radius, self.unbounded, self.near, self.samples, self.chunk = radius, unbounded, near, samples, chunk

    def loss(self, batch: Any, ctx: segue.Context) -> dict[str, Tensor]:
        origins, directions, colours = batch
        if origins.ndim != 2:
            raise segue.InputError("training takes single rays, as `radiance/rays` gives them")
        if self.training and ctx.step % _PRUNE_EVERY == 0:
            self.model.prune()
        rendered = self._render(origins, directions, torch.rand_like(origins[:, :1]))
        terms = {"colour": functional.mse_loss(rendered.colours, colours), "distortion": distortion(rendered.weights)}
        return terms | {"roughness": self.model.roughness()}

    def evaluate(self, batch: Any, ctx: segue.Context) -> dict[str, Tensor]:
        colours, depths = self.predict(batch[:2])
        return {"preds": colours.movedim(-1, 1), "target": batch[2].movedim(-1, 1), "depth": depths}

    def predict(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Colours and depths for origins and directions of any shape."""
        chunks = zip(*(each.reshape(-1, 3).split(self.chunk) for each in batch), strict=True)
        parts = [(found.colours, found.depths) for start, way in chunks for found in [self._render(start, way, 0.5)]]
        colours, depths = map(torch.cat, zip(*parts, strict=True))
        return colours.clamp(0, 1).view(batch[0].shape), self.radius * depths.view(batch[0].shape[:-1])

    def default_metrics(self) -> dict[str, Any]:
        from torchmetrics import image

        # Each is a mean over the views.
        psnr = image.PeakSignalNoiseRatio(data_range=1.0, dim=(1, 2, 3))
        return {"psnr": psnr, "ssim": image.StructuralSimilarityIndexMeasure(data_range=1.0)}

    def default_visualizers(self) -> dict[str, Any]:
        return {"view": draw}

    def _render(self, origins: Tensor, directions: Tensor, jitter: Any) -> Rendered:
        offsets = (torch.arange(self.samples, device=origins.device) + jitter) / self.samples
        return render(self.model, origins / self.radius, directions, offsets, self.near / self.radius, self.unbounded)


def draw(batch: Any, outputs: dict[str, Tensor], ctx: segue.Context) -> Tensor:
    """The first view: true, rendered, and its depth."""
    return torch.cat([outputs["target"][0], outputs["preds"][0], _shaded(outputs["depth"][0]).expand(3, -1, -1)], 2)


def views(run: Any, sources: list[Any], downscale: PositiveInt = 1) -> Iterator[dict[str, Any]]:
    """Renders each pose of each `transforms.json`, whose images need not exist, with its depth."""
    for source in sources:
        for camera in read_cameras(
            Path(source), downscale, "keep", run.input["shape"][1::-1] if len(run.input["shape"]) == 3 else None
        ):
            with torch.no_grad():
                colours, depths = run.task.predict([each.to(run.device) for each in camera.rays()])
            found: dict[str, Any] = {"file": str(source), "view": camera.name}
            for name, values in (("image", colours), ("depth", _shaded(depths))):
                picture = Image.fromarray((255 * values).round().byte().cpu().numpy())
                found[name] = run.keep(picture, f"{camera.name}{'-depth' * (name == 'depth')}.png")
            yield found


def _shaded(depths: Tensor) -> Tensor:
    """Near is bright, and empty space black."""
    solid = depths > 0.1 * depths.max()
    low, high = depths[solid].float().quantile(depths.new_tensor([0.02, 0.98])) if solid.any() else (0, 1)
    return (1 - 0.8 * (depths - low) / max(high - low, 1e-6)).clamp(0, 1) * solid
