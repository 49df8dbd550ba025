"""Samples as the rows of arrays on disk."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.utils.data import Dataset

from segue.errors import InputError, suggest

_INPUTS = ("x", "X", "inputs", "input", "images", "image", "features", "data")
_TARGETS = ("y", "Y", "targets", "target", "labels", "label")


class Arrays(Dataset[tuple[Tensor, ...]]):
    """Each sample is a tuple with one row of each array in `.npy` (memory-mapped), `.npz` or safetensors files.

    `keys` chooses and orders the arrays; a `.npy` file goes by its name. Doubles become floats, whole numbers become
    int64, and images of bytes (two or more dimensions per sample) are scaled to [0, 1].
    """

    def __init__(
        self, path: Path | list[Path], keys: list[str] | None = None, classes: list[str] | None = None
    ) -> None:
        self.paths = [Path(each) for each in (path if isinstance(path, list) else [path])]
        self.keys, self.classes = keys, classes
        self.arrays = self._open()
        lengths = [len(array) if array.ndim else None for array in self.arrays]
        if None in lengths or len(set(lengths)) != 1:
            raise InputError(f"the arrays must have one row per sample, but their lengths are {lengths}")

    @staticmethod
    def reader() -> Callable[[Path], Tensor]:
        """A file that holds one sample's input."""
        return lambda path: _for_training(next(iter(_read(path).values()))[None])[0]

    @property
    def targets(self) -> Any:
        return self.arrays[1] if len(self.arrays) > 1 else None

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(rows[0] for rows in self.get_batch(np.array([index])))

    def get_batch(self, indices: np.ndarray) -> tuple[Tensor, ...]:
        return tuple(_for_training(array[indices]) for array in self.arrays)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        # A worker that is not forked maps the files itself, and is not sent their content.
        return Arrays, (self.paths, self.keys, self.classes)

    def _open(self) -> list[Any]:
        found = [entry for path in self.paths for entry in _read(path).items()]
        named = dict(found)
        for key in set(self.keys or ()) - named.keys():
            raise InputError(f"there is no array named {key!r}.{suggest(key, named)}")
        if self.keys:
            arrays = [named[key] for key in self.keys]
        elif len(found) == len(self.paths) or all(key.startswith("arr_") for key in named):
            arrays = [array for _, array in found]
        else:
            # A file does not keep the order of its arrays, so only their names can say which is the input.
            pair = [key for known in (_INPUTS, _TARGETS) for key in known if key in named]
            if len(found) != 2 or len(pair) != 2 or pair[0] not in _INPUTS or pair[1] not in _TARGETS:
                raise InputError(f"say in `keys` which of these arrays make a sample, in order: {', '.join(named)}")
            arrays = [named[key] for key in pair]
        for array in arrays:
            if isinstance(array, np.ndarray) and array.dtype.kind not in "biufc":
                raise InputError(f"an array holds {array.dtype}, and only numbers can be trained on")
        return arrays


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            return dict(load_file(path))
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {path.stem: content}
        with content:
            return dict(content)
    except (OSError, ValueError, EOFError, SafetensorError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path} as arrays of numbers: {error}") from error


def _for_training(rows: Any) -> Tensor:
    if isinstance(rows, np.ndarray):
        rows = torch.from_numpy(np.require(rows, rows.dtype.newbyteorder("="), ["C", "W", "E"]))
    if rows.dtype == torch.uint8 and rows.ndim > 2:
        return rows / 255
    if rows.is_floating_point():
        return rows.float()
    return rows if rows.dtype == torch.bool or rows.is_complex() else rows.long()
