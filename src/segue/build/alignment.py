"""Finding where an earlier stage's layers lie in a task that wraps or unwraps them.

A wrapper only adds levels to the tree of modules. So two trees are laid over each other name by name, and at any point
a level of either may be skipped, if most of the other tree's layers then find one of their own shape. A Sequential
that is made of a model's children has lost their names, and is laid over the model in order.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property

import torch
from torch import Tensor

from segue.build.pretrained import shape_of


@dataclass(eq=False)
class _Node:
    """A module, as the keys of a state show it. One with tensors of its own is a layer."""

    path: str
    tensors: dict[str, object] = field(default_factory=dict)
    children: dict[str, "_Node"] = field(default_factory=dict)

    @cached_property
    def layer_count(self) -> int:
        return bool(self.tensors) + sum(child.layer_count for child in self.children.values())


@dataclass
class _Overlay:
    pairs: list[tuple[_Node, _Node]] = field(default_factory=list)
    """Each old layer with the new one that it lies on, whether or not their shapes agree."""
    fitting: int = 0
    confirmed: int = 0
    """How many of the fitting pairs are known to be the same layer."""
    skips: int = 0

    @property
    def rank(self) -> tuple[int, int, int]:
        return self.fitting, self.confirmed, -self.skips

    def add(self, inner: "_Overlay") -> None:
        self.pairs += inner.pairs
        self.fitting += inner.fitting
        self.confirmed += inner.confirmed
        self.skips += inner.skips


def align(saved: Mapping[str, object], state: Mapping[str, object], same_modules: Collection[str]) -> dict[str, str]:
    """For each layer of the new state, the saved layer that it continues. It is empty if no layer has moved.

    `same_modules` names the new modules that are known to be built as an earlier one was.
    """
    old = _tree(saved)
    new = _tree(state)
    # Levels are skipped only within a network, since a student and its teacher are alike and yet not the same.
    overlay = _Aligner(same_modules).by_name(old, new)
    # Unrelated networks have a few layers in common by chance.
    if not overlay.skips or 2 * overlay.fitting < min(old.layer_count, new.layer_count):
        return {}
    return {new_layer.path: old_layer.path for old_layer, new_layer in overlay.pairs}


def are_equal(first: object, second: object) -> bool:
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return False
    is_comparable = first.layout == second.layout == torch.strided and first.dtype == second.dtype
    return is_comparable and torch.equal(first.cpu(), second.cpu())


def _tree(state: Mapping[str, object]) -> _Node:
    root = _Node("")
    for key, value in state.items():
        *modules, name = key.split(".")
        node = root
        for module in modules:
            node = node.children.setdefault(module, _Node(f"{node.path}.{module}".lstrip(".")))
        node.tensors[name] = value
    return root


class _Aligner:
    def __init__(self, same_modules: Collection[str]) -> None:
        self._same_prefixes = tuple(f"{name}." for name in same_modules)
        self._best = cache(self._find_best)

    def by_name(self, old: _Node, new: _Node) -> _Overlay:
        overlay = _Overlay()
        if old.tensors and new.tensors:
            overlay.pairs.append((old, new))
            names = old.tensors.keys() & new.tensors.keys()
            if names and all(shape_of(old.tensors[name]) == shape_of(new.tensors[name]) for name in names):
                overlay.fitting = 1
                # A live model that has trained holds the saved values still.
                is_same = f"{new.path}.".startswith(self._same_prefixes)
                overlay.confirmed = is_same or all(are_equal(old.tensors[name], new.tensors[name]) for name in names)
        for name, child in old.children.items():
            if name in new.children:
                overlay.add(self._best(child, new.children[name]))
        return overlay

    def _in_order(self, old: _Node, new: _Node) -> _Overlay:
        """Empty unless one numbers its children and the other names them, and most layers then fit."""
        if all(map(str.isdigit, old.children)) == all(map(str.isdigit, new.children)):
            return _Overlay()
        overlay = _Overlay(skips=1)
        for old_child, new_child in zip(old.children.values(), new.children.values(), strict=False):
            inner = self.by_name(old_child, new_child)
            if not inner.fitting == old_child.layer_count == new_child.layer_count:
                break
            overlay.add(inner)
        return overlay if overlay.fitting > max(old.layer_count / 2, 1) else _Overlay()

    def _find_best(self, old: _Node, new: _Node) -> _Overlay:
        direct = self.by_name(old, new)
        if not direct.skips and direct.fitting == min(old.layer_count, new.layer_count):
            return direct
        skipping = [self._skip(old, child, _count_to_fit(old, new, child)) for child in new.children.values()]
        skipping += [self._skip(child, new, _count_to_fit(new, old, child)) for child in old.children.values()]
        skipping.append(self._in_order(old, new))
        best_rank = max(overlay.rank for overlay in (direct, *skipping))
        rivals = [overlay for overlay in skipping if overlay.fitting and overlay.rank >= best_rank]
        if not rivals:
            return direct
        best = rivals[0]
        # The same pairs are found twice where a level of each tree is skipped, in either order.
        if any(rival.pairs != best.pairs and not _are_copies(best, rival) for rival in rivals):
            return direct
        copies = [pair for overlay in skipping if _are_copies(best, overlay) for pair in overlay.pairs]
        return _Overlay(list(dict.fromkeys(copies)), best.fitting, best.confirmed, best.skips)

    def _skip(self, old: _Node, new: _Node, wrapped_count: int) -> _Overlay:
        """Empty unless most of the wrapped tree's layers fit."""
        if 2 * min(old.layer_count, new.layer_count) <= wrapped_count:
            return _Overlay()
        inner = self._best(old, new)
        if 2 * inner.fitting < wrapped_count:
            return _Overlay()
        return _Overlay(inner.pairs, inner.fitting, inner.confirmed, inner.skips + 1)


def _count_to_fit(wrapped: _Node, wrapper: _Node, inner: _Node) -> int:
    """The number of layers of which most must fit. Skipping a level that holds nothing else leaves nothing out."""
    if inner.layer_count == wrapper.layer_count:
        return min(wrapped.layer_count, inner.layer_count)
    return wrapped.layer_count


def _are_copies(first: _Overlay, second: _Overlay) -> bool:
    """Whether both lay the same old layers on new ones of equal values, as where a wrapper has copied a module."""
    if len(first.pairs) != len(second.pairs):
        return False
    for (old, new), (second_old, second_new) in zip(first.pairs, second.pairs, strict=True):
        if old is not second_old or new.tensors.keys() != second_new.tensors.keys():
            return False
        if new is not second_new and not all(
            are_equal(new.tensors[key], second_new.tensors[key]) for key in new.tensors
        ):
            return False
    return True
