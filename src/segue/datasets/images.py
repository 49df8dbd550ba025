"""Reading an image file as people have them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from segue.errors import InputError

SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpe",
    ".jpeg",
    ".jpg",
    ".pbm",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}


def read_image(path: str | Path, mode: str = "RGB") -> Image.Image:
    """Upright, with 8 bits per channel, and with what is transparent laid over white."""
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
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
