"""Posed images: as single rays for training, and as whole views for evaluation."""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.utils.data import Dataset

import segue
from segue.jobs.radiance import geometry
from segue.jobs.radiance.cameras import Camera, read_cameras


class Views(Dataset[tuple[Tensor, ...]]):
    """The images of a `transforms.json`, as origins, directions and colours of (height, width, 3).

    With `hold_out: N`, every Nth image from the first is a view, and the others give rays. What is transparent is
    laid over white.
    """

    def __init__(
        self,
        path: Path,
        hold_out: Annotated[int, Field(ge=2)] | None = None,
        downscale: PositiveInt = 1,
        skip_missing: bool = False,
    ) -> None:
        self.take(read_cameras(path, downscale, "skip" if skip_missing else "refuse"), hold_out)

    def take(self, cameras: list[Camera], hold_out: int | None) -> None:
        self.cameras = cameras[:: hold_out or 1]

    def __len__(self) -> int:
        return len(self.cameras)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return *self.cameras[index].rays(), _colours(self.cameras[index]) / 255


class Rays(Views):
    """Each pixel of the images that `radiance/views` leaves, as an origin, a direction and a colour."""

    def take(self, cameras: list[Camera], hold_out: int | None) -> None:
        cameras = [camera for index, camera in enumerate(cameras) if not hold_out or index % hold_out]
        if not cameras:
            raise segue.InputError("every image is held out")
        self.colours = torch.cat([_colours(camera).flatten(0, 1) for camera in cameras])
        self.starts = torch.tensor([0, *(camera.width * camera.height for camera in cameras)]).cumsum(0)
        self.widths = torch.tensor([camera.width for camera in cameras])
        self.poses, self.intrinsics, self.distortions = (
            torch.stack([getattr(camera, name) for camera in cameras]) for name in ("pose", "intrinsics", "distortion")
        )

    def __len__(self) -> int:
        return len(self.colours)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(each[0] for each in self.get_batch(np.array([index])))

    def get_batch(self, indices: np.ndarray) -> tuple[Tensor, ...]:
        rows = torch.from_numpy(indices)
        colours, view = self.colours[rows] / 255, torch.searchsorted(self.starts, rows, right=True) - 1
        within, width = rows - self.starts[view], self.widths[view]
        pixels = torch.stack([within % width, within // width], -1) + 0.5
        distortion = self.distortions[view] if self.distortions.any() else None
        return *geometry.rays(self.poses[view], self.intrinsics[view], pixels, distortion), colours


def _colours(camera: Camera) -> Tensor:
    try:
        image = segue.read_image(str(camera.file), upright=False)
    except OSError as error:
        raise segue.InputError(f"cannot read {camera.file}: {error}") from error
    return torch.from_numpy(np.array(image.resize((camera.width, camera.height), Image.Resampling.BOX)))
