"""Reading and writing the files of a sample: its two images, and its flow or disparity."""

import re
import struct
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import segue

ImageSource = str | Path | Image.Image

_FLO_SIGNATURE = b"PIEH"
_FLO_HEADER_BYTES = 12
_PFM_HEADER = re.compile(rb"P([fF])\s+(\d{1,9})\s+(\d{1,9})\s+([-+]?)[\d.]{1,30}(?:[eE][-+]?\d{1,3})?[ \t]*\r?\n")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_LARGEST_KNOWN = 1e9
"""The files mark a pixel as unknown with a larger value, or with NaN."""


def read_pair(first: ImageSource, second: ImageSource) -> Tensor:
    """Two images of one size as six channels from 0 to 1."""
    first_image = _read_rgb(first)
    second_image = _read_rgb(second)
    if first_image.shape != second_image.shape:
        raise segue.InputError(f"{first} and {second} differ in size")
    return torch.cat([first_image, second_image]) / 255


def read_flow(path: Path) -> tuple[Tensor, Tensor]:
    """The flow in a `.flo`, `.pfm` or KITTI's 16-bit `.png` file, and the mask of where it is known.

    The flow is `(2, height, width)`, in pixels. A disparity d is the flow (-d, 0) from the left image to the right.
    """
    decode = {".flo": _decode_flo, ".pfm": _decode_pfm, ".png": _decode_png}.get(path.suffix.lower())
    try:
        if decode is None:
            raise ValueError("its name ends in none of .flo, .pfm and .png")
        array = np.array(decode(path.read_bytes()), np.float32)
    except OSError as error:
        raise segue.InputError(f"cannot read {path} as flow: {error.strerror or error}") from error
    except ValueError as error:
        raise segue.InputError(f"cannot read {path} as flow: {error}") from error
    channels = torch.from_numpy(array).permute(2, 0, 1)
    is_disparity = len(channels) == 1
    flow = torch.cat([-channels.abs(), torch.zeros_like(channels)]) if is_disparity else channels[:2]
    known = (flow.abs() <= _LARGEST_KNOWN).all(0)
    return flow.where(known, 0), known


def flo_bytes(flow: Tensor) -> bytes:
    """The content of a `.flo` file for a flow of `(2, height, width)`."""
    _, height, width = flow.shape
    header = _FLO_SIGNATURE + struct.pack("<ii", width, height)
    return header + flow.permute(1, 2, 0).numpy().astype("<f4").tobytes()


def pfm_bytes(disparity: Tensor) -> bytes:
    """The content of a `.pfm` file for a disparity of `(height, width)`."""
    height, width = disparity.shape
    header = b"Pf\n%d %d\n-1\n" % (width, height)
    return header + disparity.flip(0).numpy().astype("<f4").tobytes()


def _read_rgb(source: ImageSource) -> Tensor:
    return torch.from_numpy(np.array(segue.read_image(source))).permute(2, 0, 1)


def _decode_flo(content: bytes) -> np.ndarray:
    if len(content) < _FLO_HEADER_BYTES or not content.startswith(_FLO_SIGNATURE):
        raise ValueError("it does not start as a .flo file does")
    width, height = struct.unpack_from("<ii", content, len(_FLO_SIGNATURE))
    return _decode_floats(content[_FLO_HEADER_BYTES:], "<f4", height, width, 2)


def _decode_pfm(content: bytes) -> np.ndarray:
    header = _PFM_HEADER.match(content)
    if not header:
        raise ValueError("it does not start as a .pfm file does")
    kind, width, height, scale_sign = header.groups()
    dtype = "<f4" if scale_sign == b"-" else ">f4"
    channels = 1 if kind == b"f" else 3
    bottom_up = _decode_floats(content[header.end() :], dtype, int(height), int(width), channels)
    return bottom_up[::-1]


def _decode_floats(content: bytes, dtype: str, height: int, width: int, channels: int) -> np.ndarray:
    if min(height, width) < 1 or len(content) != 4 * height * width * channels:
        raise ValueError(f"it is cut off or mislabelled: it has {len(content):,} bytes for {width} x {height} pixels")
    return np.frombuffer(content, dtype).reshape(height, width, channels)


def _decode_png(content: bytes) -> np.ndarray:
    """KITTI's disparity or flow. This needs OpenCV, because Pillow silently reads 16-bit colour as 8-bit."""
    try:
        import cv2
    except ModuleNotFoundError as error:
        raise ValueError("16-bit PNG needs OpenCV. Run: pip install opencv-python-headless") from error
    pixels = None
    if content.startswith(_PNG_SIGNATURE):
        try:
            pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
        except cv2.error as error:
            raise ValueError(f"OpenCV refuses it ({error.err})") from error
    if pixels is None:
        raise ValueError("it is cut off, or is no PNG file")
    if pixels.dtype != np.uint16 or pixels.shape[2:] not in ((), (3,)):
        raise ValueError("it is not a 16-bit PNG with one or three channels; is it a picture of the flow?")
    if pixels.ndim == 2:
        disparity = np.where(pixels > 0, pixels / 256, np.inf)
        return disparity[..., None]
    rgb = pixels[..., ::-1]  # OpenCV's order is B, G, R.
    flow = (rgb[..., :2] - 32768.0) / 64
    known = rgb[..., 2:] > 0
    return np.where(known, flow, np.inf)
