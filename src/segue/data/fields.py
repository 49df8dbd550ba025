"""Finding the input and the target among the fields of a sample or a batch."""

from collections.abc import Hashable, Mapping
from typing import Any, TypedDict

from torch import Tensor

from segue._utils import trees

_INPUT_KEYS = ("input_ids", "image", "images", "img", "pixel_values", "input", "inputs", "x")
FIRST_CHOICES_OF_INPUT = (0, *_INPUT_KEYS)
"""The positions and names under which a field is taken for the input."""
_TARGET_KEYS = ("label", "labels", "target", "targets", "y")


class InputDescription(TypedDict):
    """The shape and dtype of one sample's input. A run records them, so that an export needs no data."""

    shape: list[int]
    dtype: str


def input_key(fields: Mapping[Any, Any]) -> Hashable:
    """The key of the model's input: a usual name for one, such as `image` or `input_ids`, or else the first key.

    Args:
        fields: A sample's or a batch's fields, as `branches` gives them.

    Example:
        >>> input_key({"label": 1, "image": ...})
        'image'
    """
    for key in _INPUT_KEYS:
        if key in fields:
            return key
    return next(iter(fields))


def target_key(fields: Mapping[Any, Any]) -> str | None:
    """The key that has a usual name for a target, such as `label` or `y`, or None if there is none.

    Args:
        fields: A sample's or a batch's fields, as `branches` gives them.

    Example:
        >>> target_key({"label": 1, "image": ...})
        'label'
    """
    return next((key for key in _TARGET_KEYS if key in fields), None)


def input_of(batch: Any) -> Any:
    fields = trees.branches(batch)
    return fields[input_key(fields)] if fields else batch


def target_of(batch: Any) -> Any:
    """The field with a target's usual name, or else the first beside the input."""
    fields = trees.branches(batch)
    if not fields:
        return None
    del fields[input_key(fields)]
    key = target_key(fields)
    return fields[key] if key else next(iter(fields.values()), None)


def describe_input(batch: Any) -> InputDescription | None:
    """None unless the input is one tensor."""
    inputs = input_of(batch)
    if not isinstance(inputs, Tensor):
        return None
    return {"shape": list(inputs.shape[1:]), "dtype": str(inputs.dtype).removeprefix("torch.")}
