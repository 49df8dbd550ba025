"""Transforms of a sample's structure."""

from typing import Any

from segue import InputError, toolkit


def pick(sample: Any, keys: list[int | str]) -> tuple[Any, ...]:
    """A tuple of these fields of the sample, as `supervised` and torchvision's transforms expect.

    Args:
        sample: A tuple, list, mapping or dataclass. Segue passes it.
        keys: The names or positions of the fields to keep, in order.

    Example:
        data:
          train:
            transforms: [{type: pick, keys: [0, 1]}]
    """
    fields = toolkit.branches(sample) or {}
    for key in keys:
        if key not in fields:
            hint = toolkit.suggest(key, map(str, fields))
            raise InputError(f"the sample has no field {key!r}.{hint}")
    return tuple(fields[key] for key in keys)


pick.rearranges = True  # type: ignore[attr-defined]
