"""Checksums of values, and of the attributes of a user's components."""

import random
import zlib
from collections import deque

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from segue._utils import trees

_ATTRIBUTES_OF_EVERY_MODULE = set(vars(nn.Module())) - {"training"}
_MOST_BYTES = 2**24
_MOST_ITEMS = 10_000


def digest(value: object) -> int:
    total = 0
    for leaf in trees.leaves(list(value) if isinstance(value, deque) else value):
        total = zlib.crc32(_bytes_of(leaf), total)
    return total


def attribute_digests(component: object) -> dict[str, int]:
    """Those of a module leave out its parameters and its children."""
    attributes = dict(getattr(component, "__dict__", {}))
    if isinstance(component, nn.Module):
        attributes |= dict(component.named_buffers(recurse=False))
    names = [name for name in attributes if name not in _ATTRIBUTES_OF_EVERY_MODULE]
    return {name: _attribute_digest(attributes[name]) for name in names}


def _bytes_of(leaf: object) -> bytes | memoryview:
    if isinstance(leaf, Tensor):
        dense = leaf.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format)
        return dense.reshape(-1).view(torch.uint8).numpy().data
    if isinstance(leaf, np.ndarray | Image.Image):
        return leaf.tobytes()
    if isinstance(leaf, str | bytes | int | float | np.generic):
        return repr(leaf).encode()
    return b""


def _attribute_digest(value: object) -> int:
    if isinstance(value, np.random.Generator):
        return digest(value.bit_generator.state)
    if isinstance(value, np.random.RandomState | torch.Generator):
        return digest(value.get_state())
    if isinstance(value, random.Random):
        return digest(value.getstate())
    # A dataset's samples are too many to read, and are compared as they are used.
    if isinstance(value, Tensor | np.ndarray) and value.nbytes > _MOST_BYTES:
        return 0
    if isinstance(value, list | dict | tuple) and len(value) > _MOST_ITEMS:
        return 0
    return digest(value)
