"""Reading an image file as people have them."""

import os
import unicodedata
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from pydantic import PositiveInt
from torch import Tensor

from segue.errors import InputError

Size = PositiveInt | tuple[PositiveInt, PositiveInt]
SUFFIXES = {f".{each}" for each in "avif bmp gif jfif jpe jpeg jpg pbm pgm png ppm tif tiff webp".split()}  # noqa: SIM905
CLUTTER = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def read_image(source: str | Path | Image.Image, mode: str = "RGB", upright: bool = True) -> Image.Image:
    """Upright, with 8 bits per channel, and with what is transparent laid over white."""
    try:
        with nullcontext(source) if isinstance(source, Image.Image) else Image.open(source) as opened:
            image = ImageOps.exif_transpose(opened) if upright else opened.copy()
    except Image.DecompressionBombError as error:
        raise InputError(str(error)) from error
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16 bits at 255, which turns nearly everything white.
        deep = np.asarray(image)
        shallow = (deep.clip(0, 65535) / 257).round().astype(np.uint8)
        image = Image.fromarray(np.where(deep == image.info.get("transparency", -1), np.uint8(255), shallow))
    elif image.mode == "F":
        values = np.asarray(image)
        image = Image.fromarray((values * (255 if values.max() <= 1 else 1)).clip(0, 255).round().astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def read_bytes(source: str | Path | Image.Image, size: tuple[int, int] | None, mode: str) -> Tensor:
    """Scaled to cover `size`, and cropped to its middle."""
    image = read_image(source, mode)
    if size and image.size != size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
    return to_bytes(image)


def to_bytes(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy())


def as_pair(size: Size | None) -> tuple[int, int] | None:
    return (size, size) if isinstance(size, int) else size and (size[0], size[1])


def normal(name: str) -> str:
    """macOS spells accents in decomposed form, and a name must keep its place on every system."""
    return unicodedata.normalize("NFC", name)


def images_in(folder: Path) -> list[str]:
    files, seen = [], set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # A link back into the tree.
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(CLUTTER))
        files += [
            os.path.join(parent, name)
            for name in names
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in SUFFIXES
        ]
    return sorted(files, key=normal)
