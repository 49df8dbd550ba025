"""Transforms of a sample's structure."""

from typing import Any

from segue._utils import trees
from segue.errors import InputError, suggest


def pick(sample: Any, keys: list[int | str]) -> tuple[Any, ...]:
    """A tuple of these fields of the sample, as `supervised` and torchvision's transforms expect."""
    fields = trees.branches(sample) or {}
    for key in keys:
        if key not in fields:
            raise InputError(f"the sample has no field {key!r}.{suggest(key, map(str, fields))}")
    return tuple(fields[key] for key in keys)


pick.rearranges = True  # type: ignore[attr-defined]
