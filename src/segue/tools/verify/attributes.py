"""Checksums of the attributes of a user's components."""

import numpy as np
from torch import Tensor, nn

from segue._utils.digests import digest
from segue._utils.randomness import is_own_generator, state_of

_ATTRIBUTES_OF_EVERY_MODULE = set(vars(nn.Module())) - {"training"}
_MOST_BYTES = 2**24
_MOST_ITEMS = 10_000


def attribute_digests(component: object, with_generators: bool) -> dict[str, int]:
    """Those of a module leave out its parameters and its children."""
    attributes = dict(getattr(component, "__dict__", {}))
    if isinstance(component, nn.Module):
        attributes |= dict(component.named_buffers(recurse=False))
    names = [name for name in attributes if name not in _ATTRIBUTES_OF_EVERY_MODULE]
    if not with_generators:
        names = [name for name in names if not is_own_generator(attributes[name])]
    return {name: _attribute_digest(attributes[name]) for name in names}


def _attribute_digest(value: object) -> int:
    if is_own_generator(value):
        return digest(state_of(value))
    # A dataset's samples are too many to read, and are compared as they are used.
    if isinstance(value, Tensor | np.ndarray) and value.nbytes > _MOST_BYTES:
        return 0
    if isinstance(value, list | dict | tuple) and len(value) > _MOST_ITEMS:
        return 0
    return digest(value)
