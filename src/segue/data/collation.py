"""Samples into a batch. Each keeps the sample's form: tuple, mapping or dataclass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from segue._utils import trees
from segue.errors import InputError


def stack(samples: list[Any]) -> Any:
    """Stacks tensors, arrays, numbers and images. Anything else becomes a list."""
    return _collate(samples, _stack, top=True)


def pad(samples: list[Any], value: float = 0, values: dict[Any, float] | None = None) -> Any:
    """Like `stack`, after padding each tensor's end. `values` gives another fill by key or position."""

    def padded(tensors: list[Tensor], key: Any) -> Tensor:
        shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
        batch = tensors[0].new_full((len(tensors), *shape), (values or {}).get(key, value))
        for row, tensor in zip(batch, tensors, strict=True):
            row[tuple(map(slice, tensor.shape))] = tensor
        return batch

    return _collate(samples, padded, top=True)


def ragged(samples: list[Any], keys: list[Any] | None = None) -> Any:
    """Like `stack`, but the fields at these keys or positions stay lists. By default, all but the first do."""
    fields = [trees.branches(sample) for sample in samples]
    if fields[0] is None:
        return samples
    kept = list(fields[0])[1:] if keys is None else keys
    columns = {key: [each[key] for each in fields if each] for key in fields[0]}
    return trees.rebuild(samples[0], {k: v if k in kept else _collate(v, _stack, k) for k, v in columns.items()})


def image_to_tensor(image: Image.Image) -> Tensor:
    """Channels first, from 0 to 1."""
    pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels.float()


def _collate(column: list[Any], join: Callable[[list[Tensor], Any], Tensor], key: Any = None, top: bool = False) -> Any:
    first = column[0]
    if isinstance(first, Tensor):
        return join(column, key)
    if isinstance(first, int | float):
        return torch.tensor(column)
    if isinstance(first, Image.Image):
        return join([image_to_tensor(image) for image in column], key)
    if isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biufc":
        return join([torch.from_numpy(np.array(array)) for array in column], key)
    if isinstance(first, list) and not top and all(isinstance(leaf, int | float) for leaf in trees.leaves(first[:1])):
        return join([torch.tensor(numbers) for numbers in column], key)
    if type(first) is tuple and all(type(sample) is tuple and len(sample) == len(first) for sample in column):
        return tuple(_collate(list(field), join, place) for place, field in enumerate(zip(*column, strict=True)))
    fields = [trees.branches(sample) or {} for sample in column]
    if not fields[0]:
        return column
    if any(each.keys() != fields[0].keys() for each in fields):
        raise InputError(
            "the samples of a batch differ in their keys or lengths; set `collate` to `ragged` or your own"
        )
    return trees.rebuild(first, {name: _collate([each[name] for each in fields], join, name) for name in fields[0]})


def _stack(tensors: list[Tensor], key: Any) -> Tensor:
    try:
        return default_collate(tensors)
    except RuntimeError:
        shapes = list(dict.fromkeys(tuple(tensor.shape) for tensor in tensors))
        if len(shapes) == 1:
            raise
    raise InputError(
        f"cannot stack samples of the shapes {shapes[0]} and {shapes[1]}. Bring them to one size (an image folder's "
        "`size`, or a transform), or set `collate` to `pad` or `ragged`"
    )
