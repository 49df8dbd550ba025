"""What a stage's `task` settings say about how its modules relate to those of the earlier stage."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from segue.config.nodes import KeyPath, dotted
from segue.config.spec import walk


@dataclass
class TaskChange:
    """Both tasks are given as a stage's identity has them. An argument is taken to be the module of its name."""

    old: Any
    new: Any

    @cached_property
    def rebuilt(self) -> list[str]:
        """The task's arguments that differ."""
        if not isinstance(self.old, dict) or not isinstance(self.new, dict):
            return []
        names = [name for name in self.old | self.new if name != "loss_weights"]
        return [name for name in names if self.old.get(name) != self.new.get(name)]

    def is_rewrapped(self, network: str) -> bool:
        """Whether one stage's spec for this argument stands inside the other's."""
        return network in self.rebuilt and _are_nested(self.old.get(network), self.new.get(network))

    def replaced_parts(self) -> list[str]:
        """The parts inside a network that are of another type, such as `model.head`."""
        old_values = dict(walk(self.old))
        new_values = dict(walk(self.new))
        parts = []
        for path in old_values | new_values:
            old = old_values.get(path)
            new = new_values.get(path)
            if len(path) > 1 and _type_of(old) != _type_of(new) and not _are_nested(old, new):
                parts.append(dotted(path))
        return parts

    def rewrapped_modules(self, task: nn.Module, built: Mapping[KeyPath, object]) -> list[str]:
        """Where the modules ended up that were built from a spec which the earlier task had further out."""
        outer_specs = [(path, value) for path, value in walk(self.old) if _type_of(value)]
        products = set()
        for path, value in walk(self.new):
            if any(value == spec and path[: len(outer)] == outer != path for outer, spec in outer_specs):
                products.add(id(built.get(("task", *path))))
        return [name for name, module in task.named_modules(remove_duplicate=False) if id(module) in products]


def _type_of(value: object) -> object:
    return value.get("type") if isinstance(value, dict) else None


def _are_nested(first: object, second: object) -> bool:
    return _holds(first, second) or _holds(second, first)


def _holds(outer: object, spec: object) -> bool:
    return bool(_type_of(spec)) and any(path and value == spec for path, value in walk(outer))
