"""Undoing a shuffle in place, so that each pass starts from the same order, as it does in a fresh worker."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from segue._utils import reach

_MOST_ARRAY_BYTES = 2**28

_Items = list[Any] | np.ndarray


class Shuffles:
    def __init__(self) -> None:
        self._seen: list[tuple[_Items, _Items, _Items]] = []
        """Each list or array that was shuffled, with copies from before and after."""

    @contextmanager
    def watching(self, owner: object, leave_out: object = None) -> Iterator[None]:
        """Note which of the owner's lists and arrays the block shuffles. `leave_out` is an object that it holds."""
        others = {id(value) for _, value in reach.reachable(leave_out)}
        held: list[Any] = [value for _, value in reach.reachable(owner) if id(value) not in others]
        originals = [(items, items.copy()) for items in held if _may_be_shuffled(items)]
        yield
        for items, original in originals:
            if not _in_same_order(items, original) and _have_same_items(items, original):
                self._seen.append((items, original, items.copy()))

    def undo(self) -> None:
        """One that something else has changed since, as a hook may, stays as it is."""
        while self._seen:
            items, original, shuffled = self._seen.pop()
            if _in_same_order(items, shuffled):
                items[:] = original


def _may_be_shuffled(value: object) -> bool:
    if type(value) is np.ndarray:
        is_plain = value.ndim > 0 and value.flags.writeable and not value.dtype.hasobject
        return is_plain and value.nbytes <= _MOST_ARRAY_BYTES
    return type(value) is list and len(value) > 1


def _in_same_order(first: _Items, second: _Items) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.tobytes() == second.tobytes()
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _have_same_items(first: _Items, second: _Items) -> bool:
    if isinstance(first, np.ndarray):
        return _in_same_order(np.sort(first, axis=0), np.sort(second, axis=0))
    return sorted(map(id, first)) == sorted(map(id, second))
