"""The radiance task, with its visualizer and its predictor."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from PIL import Image
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

import segue
from segue.jobs.radiance.cameras import read_cameras
from segue.jobs.radiance.rendering import RadianceField, Rendered, distortion, render

_PRUNE_EVERY = 50


class Radiance(segue.Task):
    """Fits a radiance field to rays, and scores whole views by `psnr` and `ssim`.

    The loss terms are `colour`, `distortion` and `roughness`.

    Args:
        model: The field, such as `radiance/grid`.
        radius: The field spans the cube that reaches this far from the origin along each axis.
        unbounded: Whether the field spans all space instead, with the ball of that radius in full detail.
        near: The distance from the camera at which rays start.
        samples: The number of samples along each ray.
        chunk: How many rays of a view are rendered at a time.

    Example:
        task:
          _delete_: true
          type: radiance
          model: radiance/grid
          radius: 1.3
          loss_weights: {distortion: 2e-3, roughness: 1e-3}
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
        self.model = cast(RadianceField, model)
        self.radius = radius
        self.unbounded = unbounded
        self.near = near
        self.samples = samples
        self.chunk = chunk

    def loss(self, batch: Sequence[Tensor], ctx: segue.Context) -> dict[str, Tensor]:
        """The loss terms for a batch of single rays. The samples of each ray are shifted along it at random."""
        origins, directions, colours = batch
        if origins.ndim != 2:
            raise segue.InputError("training takes single rays, as `radiance/rays` gives them")
        if self.training and ctx.step % _PRUNE_EVERY == 0:
            self.model.prune()
        rendered = self._render(origins, directions, jitter=torch.rand_like(origins[:, :1]))
        return {
            "colour": functional.mse_loss(rendered.colours, colours),
            "distortion": distortion(rendered.weights),
            "roughness": self.model.roughness(),
        }

    def evaluate(self, batch: Sequence[Tensor], ctx: segue.Context) -> dict[str, Tensor]:
        """The rendered and the true views with their channels first, as the metrics take them, and the depths."""
        colours, depths = self.predict(batch[:2])
        true_colours = batch[2]
        return {"preds": colours.movedim(-1, 1), "target": true_colours.movedim(-1, 1), "depth": depths}

    def predict(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The colours and depths for a pair of origins and directions, which may have any shape `(..., 3)`."""
        origins, directions = batch
        origin_chunks = origins.reshape(-1, 3).split(self.chunk)
        direction_chunks = directions.reshape(-1, 3).split(self.chunk)
        colour_chunks = []
        depth_chunks = []
        for origin_chunk, direction_chunk in zip(origin_chunks, direction_chunks, strict=True):
            rendered = self._render(origin_chunk, direction_chunk, jitter=0.5)
            colour_chunks.append(rendered.colours)
            depth_chunks.append(rendered.depths)
        colours = torch.cat(colour_chunks).clamp(0, 1).view(origins.shape)
        depths = self.radius * torch.cat(depth_chunks).view(origins.shape[:-1])
        return colours, depths

    def default_metrics(self) -> dict[str, Any]:
        from torchmetrics import image

        # Each is a mean over the views.
        return {
            "psnr": image.PeakSignalNoiseRatio(data_range=1.0, dim=(1, 2, 3)),
            "ssim": image.StructuralSimilarityIndexMeasure(data_range=1.0),
        }

    def default_visualizers(self) -> dict[str, Any]:
        return {"view": draw}

    def _render(self, origins: Tensor, directions: Tensor, jitter: Tensor | float) -> Rendered:
        """`jitter` is where each sample lies within its stretch of the ray, from 0 to 1."""
        offsets = (torch.arange(self.samples, device=origins.device) + jitter) / self.samples
        return render(self.model, origins / self.radius, directions, offsets, self.near / self.radius, self.unbounded)


def draw(batch: Sequence[Tensor], outputs: dict[str, Tensor], ctx: segue.Context) -> Tensor:
    """Draws the batch's first view three times, side by side: the true image, the rendered one, and its depth."""
    depth_picture = _shade_depths(outputs["depth"][0]).expand(3, -1, -1)
    return torch.cat([outputs["target"][0], outputs["preds"][0], depth_picture], 2)


def views(run: Any, sources: list[Any], downscale: PositiveInt = 1) -> Iterator[dict[str, Any]]:
    """Renders a picture and a depth map for each pose of a `transforms.json`, whose images need not exist.

    Args:
        run: The loaded run, which Segue passes.
        sources: The `transforms.json` files, which Segue passes.
        downscale: The factor by which to shrink the pictures.

    Example:
        predictor: {type: radiance/views, downscale: 2}
    """
    for source in sources:
        for camera in read_cameras(Path(source), downscale, missing="keep", default_size=_view_size(run)):
            with torch.no_grad():
                origins, directions = camera.rays()
                colours, depths = run.task.predict([origins.to(run.device), directions.to(run.device)])
            shaded = _shade_depths(depths)
            yield {
                "file": str(source),
                "view": camera.name,
                "image": run.keep(_to_picture(colours), f"{camera.name}.png"),
                "depth": run.keep(_to_picture(shaded), f"{camera.name}-depth.png"),
            }


def _view_size(run: "segue.Predictor") -> tuple[int, int] | None:
    """The width and height of the views that the run evaluated, or None if it only saw single rays."""
    shape = run.input["shape"]
    if len(shape) != 3:
        return None
    height, width, _ = shape
    return width, height


def _to_picture(values: Tensor) -> Image.Image:
    return Image.fromarray((255 * values).round().byte().cpu().numpy())


def _shade_depths(depths: Tensor) -> Tensor:
    """A brightness from 0 to 1 for each depth: what is near is bright, and empty space is black."""
    solid = depths > 0.1 * depths.max()
    near, far = depths[solid].float().quantile(depths.new_tensor([0.02, 0.98])) if solid.any() else (0, 1)
    brightness = 1 - 0.8 * (depths - near) / max(far - near, 1e-6)
    return brightness.clamp(0, 1) * solid
