"""Batches and outputs are trees: tensors inside tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor


def branches(tree: Any) -> dict[Any, Any] | None:
    """A container's items by key, or None for a leaf."""
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return dict(tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {each.name: getattr(tree, each.name) for each in dataclasses.fields(tree)}
    return None


def rebuild(like: Any, items: dict[Any, Any]) -> Any:
    """A container of the same type as `like`, with these items."""
    if isinstance(like, tuple | list):
        return like._make(items.values()) if hasattr(like, "_make") else type(like)(items.values())
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return items
    rebuilt = copy.copy(like)
    for key, item in items.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)
    return rebuilt


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    items = None if isinstance(tree, Tensor) else branches(tree)
    if items is None:
        return function(tree)
    return rebuild(tree, {key: map_leaves(function, item) for key, item in items.items()})


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def leaves(tree: Any) -> list[Any]:
    items = branches(tree)
    return [tree] if items is None else [leaf for item in items.values() for leaf in leaves(item)]


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def to_device(tree: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            # Only a copy to a CUDA device is ordered with the work that reads it.
            return leaf.to(device, non_blocking=device.type == "cuda")
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(move, tree)


def concatenate(parts: Sequence[Any], fields: bool = False) -> Any:
    """Per-batch trees joined along their samples. A list is taken to have one item per sample.

    With `fields`, the outermost list is a sample's fields, as in a collated batch.
    """
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat([torch.atleast_1d(part) for part in parts])
    if isinstance(first, list) and not fields:
        return [item for part in parts for item in part]
    each = [branches(part) or {} for part in parts]
    if not each[0]:
        return list(parts)
    return rebuild(first, {key: concatenate([items[key] for items in each]) for key in each[0]})


def take(batch: Any, rows: list[int], size: int | None = None, top: bool = True) -> Any:
    """These rows of a batch of `size` samples, which by default is the length of its first tensor."""
    size = len(tensors(batch)[0]) if size is None else size
    if isinstance(batch, Tensor):
        return batch[rows] if batch.shape[:1] == (size,) else batch
    if isinstance(batch, list) and not top and len(batch) == size:
        return [batch[row] for row in rows]
    items = branches(batch)
    return rebuild(batch, {key: take(item, rows, size, False) for key, item in items.items()}) if items else batch
