"""Small image sets that live in memory and serve a whole batch in one gather."""

import gzip
import math
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from segue.errors import InputError
from segue.jobs.vision.images import read_bytes

Split = Literal["train", "test"]


class _Images(TensorDataset):
    """Samples are (image from 0 to 1 with one channel, class number)."""

    classes = [str(digit) for digit in range(10)]
    white, side = 255, 28

    @classmethod
    def reader(cls) -> Callable[[Any], Tensor]:
        return lambda source: read_bytes(source, (cls.side, cls.side), "L") / 255

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.tensors[0][index] / self.white, self.tensors[1][index]

    def get_batch(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        images, labels = self.tensors
        if images.is_cpu:  # On so few numbers, NumPy is quicker than waking torch's threads.
            pixels = np.divide(images.numpy()[indices], self.white, dtype=np.float32)
            return torch.from_numpy(pixels), torch.from_numpy(labels.numpy()[indices])
        rows = torch.from_numpy(indices).to(images.device)
        return images.index_select(0, rows) / self.white, labels.index_select(0, rows)


class Digits(_Images):
    """scikit-learn's 1,797 handwritten digits of 8 x 8 pixels. Every fifth is a test sample."""

    white, side = 16, 8

    def __init__(self, split: Split = "train") -> None:
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        chosen = (np.arange(len(labels)) % 5 == 0) == (split == "test")
        super().__init__(
            torch.tensor(images[chosen], dtype=torch.uint8).view(-1, 1, 8, 8), torch.tensor(labels[chosen])
        )


class MNIST(_Images):
    """MNIST, from the IDX files in `root` or in torchvision's folder beneath it. Downloaded there if absent."""

    name = "MNIST"

    def __init__(self, root: Path = Path("data"), split: Split = "train") -> None:
        prefix = "train" if split == "train" else "t10k"
        images, labels = (
            read_idx(self._find(Path(root), f"{prefix}-{part}")) for part in ("images-idx3", "labels-idx1")
        )
        if images.ndim != 3 or labels.shape != images.shape[:1]:
            raise InputError(f"{root} has images of shape {images.shape}, but labels of shape {labels.shape}")
        super().__init__(torch.from_numpy(images)[:, None], torch.from_numpy(labels).long())

    def _find(self, root: Path, stem: str) -> Path:
        own = root / self.name / "raw"
        names = [f"{stem}-ubyte", f"{stem}-ubyte.gz", f"{stem.replace('-idx', '.idx')}-ubyte"]
        for path in (folder / name for folder in (own, root) for name in names):
            if path.is_file():
                return path
        import torchvision

        try:
            getattr(torchvision.datasets, self.name)(root, download=True)
        except (OSError, RuntimeError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"{root} has no {names[1]}, and downloading it failed: {cause}") from error
        return own / names[0]


class FashionMNIST(MNIST):
    """Zalando's Fashion-MNIST, found or downloaded as `mnist` is."""

    name = "FashionMNIST"
    classes = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def read_idx(path: Path) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, dimensions = struct.unpack("3sB", file.read(4))
            if magic != b"\0\0\x08":
                raise InputError(f"{path} is not an IDX file of bytes")
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            content = np.frombuffer(file.read(), np.uint8)
    except (OSError, EOFError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if content.size != math.prod(shape):
        raise InputError(f"{path} is damaged: it has {content.size:,} bytes for the shape {shape}")
    return content.reshape(shape).copy()
