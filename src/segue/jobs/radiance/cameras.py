"""Reading `transforms.json`, in Blender's form and in instant-ngp's."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from PIL import Image
from pydantic import BaseModel, Field, FiniteFloat, ValidationError
from torch import Tensor

import segue
from segue.jobs.radiance import geometry

_Positive = Annotated[FiniteFloat, Field(gt=0)]
_Side = Annotated[FiniteFloat, Field(ge=1, le=16_384)]
_Row = Annotated[list[FiniteFloat], Field(min_length=4, max_length=4)]
_SUFFIXES = ("", ".png", ".jpg", ".jpeg", ".PNG", ".JPG")
_LENSES = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")


class _Lens(BaseModel):
    """What a frame may state, or else the file for all of them."""

    camera_angle_x: _Positive | None = None
    camera_angle_y: _Positive | None = None
    fl_x: _Positive | None = None
    fl_y: _Positive | None = None
    cx: FiniteFloat | None = None
    cy: FiniteFloat | None = None
    w: _Side | None = None
    h: _Side | None = None
    k1: FiniteFloat = 0
    k2: FiniteFloat = 0
    p1: FiniteFloat = 0
    p2: FiniteFloat = 0
    k3: FiniteFloat = 0
    camera_model: str = "OPENCV"
    is_fisheye: bool = False


class _Frame(_Lens):
    file_path: str = ""
    transform_matrix: Annotated[list[_Row], Field(min_length=3, max_length=4)]


class _Transforms(_Lens):
    frames: Annotated[list[_Frame], Field(min_length=1)]


@dataclass
class Camera:
    name: str
    file: Path | None
    pose: Tensor
    intrinsics: Tensor
    distortion: Tensor
    width: int
    height: int

    def rays(self) -> tuple[Tensor, Tensor]:
        """For every pixel, as (height, width, 3)."""
        pixels = torch.stack(torch.meshgrid(torch.arange(self.width), torch.arange(self.height), indexing="xy"), -1)
        return geometry.rays(self.pose, self.intrinsics, pixels + 0.5, self.distortion)


def read_cameras(path: Path, downscale: int = 1, missing: str = "refuse", size: Any = None) -> list[Camera]:
    """A frame without an image is refused, `skip`ped or `keep`t. `size` is the (width, height) of last resort."""
    try:
        content = _Transforms.model_validate_json(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        raise segue.InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    except ValidationError as error:
        first = error.errors()[0]
        raise segue.InputError(f"{path}: {'.'.join(map(str, first['loc'])) or 'JSON'}: {first['msg']}") from error
    files = [_find(Path(path).parent, frame.file_path) for frame in content.frames]
    absent = [frame.file_path for frame, file in zip(content.frames, files, strict=True) if file is None]
    if absent and (missing == "refuse" or (missing == "skip" and not any(files))):
        raise segue.InputError(
            f"{path} lists {len(absent)} image(s) that do not exist: {', '.join(absent[:20])}"
            f"{' and more' * (len(absent) > 20)}. With `skip_missing: true` they are left out"
        )
    shared = content.model_dump(exclude={"frames"})
    return [
        _camera(path, frame, _Lens(**shared | frame.model_dump(exclude_unset=True)), file, downscale, size)
        for frame, file in zip(content.frames, files, strict=True)
        if file or missing == "keep"
    ]


def _find(folder: Path, name: str) -> Path | None:
    candidates = (folder / (name.replace("\\", "/") + suffix) for suffix in _SUFFIXES if name)
    return next((each for each in candidates if each.is_file()), None)


def _camera(path: Path, frame: _Frame, lens: _Lens, file: Path | None, downscale: int, size: Any) -> Camera:
    if lens.is_fisheye or lens.camera_model not in _LENSES:
        raise segue.InputError(f"{path}: only pinhole cameras with radial and tangential distortion can be read")
    size = (round(lens.w), round(lens.h)) if lens.w and lens.h else size
    if file:
        try:
            with Image.open(file) as image:
                size = image.size
        except OSError as error:
            raise segue.InputError(f"cannot read {file}: {error}") from error
    if size is None:
        raise segue.InputError(f"{path} gives no `w` and `h` for a frame without an image")
    # The intrinsics are for the stated size, and the images may have been scaled since.
    stated = lens.w or size[0], lens.h or size[1]
    if abs(stated[0] / stated[1] * size[1] / size[0] - 1) > 0.05:
        raise segue.InputError(f"{file} is {size[0]} x {size[1]}, and {path} says {stated[0]:g} x {stated[1]:g}")
    angles = lens.camera_angle_x, lens.camera_angle_y
    across, down = (angle and side / 2 / math.tan(angle / 2) for angle, side in zip(angles, stated, strict=True))
    fx = lens.fl_x or across or lens.fl_y or down
    if not fx:
        raise segue.InputError(f"{path} has neither `fl_x` nor `camera_angle_x`")
    cx, cy = (side / 2 if centre is None else centre for centre, side in zip((lens.cx, lens.cy), stated, strict=True))
    width, height = (max(side // downscale, 1) for side in size)
    scale = torch.tensor([[width / stated[0]], [height / stated[1]], [1]])
    intrinsics = scale * torch.tensor([[fx, 0, cx], [0, lens.fl_y or down or fx, cy], [0, 0, 1]])
    # The file's matrix goes from the camera to the world, and its camera looks along -z with y up.
    pose = geometry.invert(torch.tensor(frame.transform_matrix)[:3] * torch.tensor([1, -1, -1, 1]))
    distortion = torch.tensor([lens.k1, lens.k2, lens.p1, lens.p2, lens.k3], dtype=torch.float32)
    return Camera(Path(frame.file_path).stem or "view", file, pose, intrinsics, distortion, width, height)
