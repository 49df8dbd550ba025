"""Flow and disparity files. Each is read as flow of (2, height, width) in pixels, and where that is known."""

import re
import struct
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import segue

_FLO = b"PIEH"
_PFM = re.compile(rb"P([fF])\s+(\d{1,9})\s+(\d{1,9})\s+([-+]?)[\d.]{1,30}(?:[eE][-+]?\d{1,3})?[ \t]*\r?\n")
_PNG = b"\x89PNG\r\n\x1a\n"


def read_flow(path: Path) -> tuple[Tensor, Tensor]:
    """`.flo`, `.pfm`, or KITTI's 16-bit `.png`. A disparity d is the flow (-d, 0) from the left image to the right."""
    reader = {".flo": _flo, ".pfm": _pfm, ".png": _png}.get(path.suffix.lower())
    try:
        if reader is None:
            raise ValueError("its name ends in none of .flo, .pfm and .png")
        values = torch.from_numpy(np.array(reader(path.read_bytes()), np.float32)).permute(2, 0, 1)
    except (OSError, ValueError) as error:
        raise segue.InputError(f"cannot read {path} as flow: {getattr(error, 'strerror', None) or error}") from error
    flow = values[:2] if len(values) > 1 else torch.cat([-values.abs(), torch.zeros_like(values)])
    known = (flow.abs() <= 1e9).all(0)
    return flow.where(known, 0), known


def flo_bytes(flow: Tensor) -> bytes:
    return (
        _FLO + struct.pack("<ii", flow.shape[2], flow.shape[1]) + flow.permute(1, 2, 0).numpy().astype("<f4").tobytes()
    )


def pfm_bytes(disparity: Tensor) -> bytes:
    return b"Pf\n%d %d\n-1\n" % disparity.shape[::-1] + disparity.flip(0).numpy().astype("<f4").tobytes()


def _flo(content: bytes) -> np.ndarray:
    if len(content) < 12 or not content.startswith(_FLO):
        raise ValueError("it does not start as a .flo file does")
    width, height = struct.unpack_from("<ii", content, 4)
    return _floats(content[12:], "<f4", height, width, 2)


def _pfm(content: bytes) -> np.ndarray:
    if not (header := _PFM.match(content)):
        raise ValueError("it does not start as a .pfm file does")
    kind, width, height, sign = header.groups()
    # The scale's sign gives the byte order, and the rows run upwards.
    return _floats(
        content[header.end() :], "<f4" if sign == b"-" else ">f4", int(height), int(width), 1 if kind == b"f" else 3
    )[::-1]


def _floats(content: bytes, dtype: str, height: int, width: int, channels: int) -> np.ndarray:
    if min(height, width) < 1 or len(content) != 4 * height * width * channels:
        raise ValueError(f"it is cut off or mislabelled: it has {len(content):,} bytes for {width} x {height} pixels")
    return np.frombuffer(content, dtype).reshape(height, width, channels)


def _png(content: bytes) -> np.ndarray:
    """Pillow would read 16-bit colour as 8-bit, without a word."""
    try:
        import cv2
    except ModuleNotFoundError as error:
        raise ValueError("16-bit PNG needs OpenCV. Run: pip install opencv-python-headless") from error
    values = None
    if content.startswith(_PNG):
        try:
            values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
        except cv2.error as error:
            raise ValueError(f"OpenCV refuses it ({error.err})") from error
    if values is None:
        raise ValueError("it is cut off, or is no PNG file")
    if values.dtype != np.uint16 or values.shape[2:] not in ((), (3,)):
        raise ValueError("it is not a 16-bit PNG with one or three channels; is it a picture of the flow?")
    if values.ndim == 2:
        return np.where(values > 0, values / 256, np.inf)[..., None]
    return np.where(values[..., :1] > 0, (values[..., :0:-1] - 32768.0) / 64, np.inf)  # OpenCV's order is B, G, R.
