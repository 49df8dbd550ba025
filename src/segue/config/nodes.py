"""A config as a tree in which every value knows where it was written."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any

from segue.errors import ConfigError

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 40

KeyPath = tuple[str | int, ...]
_INDEX = re.compile(r"0|-?[1-9][0-9]{0,30}")
_LOOKALIKE = re.compile(r"[\u2010-\u2015\u2212\u2018-\u201f\uff01-\uff5e]")


class Layer(IntEnum):
    """The part of a config in which a value was set. A later layer overrides an earlier one."""

    TOP = 0
    STAGE = 1
    OVERRIDE = 2
    STAGE_OVERRIDE = 3


@dataclass(frozen=True)
class Origin:
    """Where a value was written."""

    source: str
    """A file's path, or a label such as `override seed=1`."""
    line: int | None = None
    """None unless the source is a file."""
    folder: Path = field(default_factory=Path.cwd)
    """The folder that `${here}` stands for."""
    layer: Layer = Layer.TOP

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"

    def problem(self, path: KeyPath, message: str) -> str:
        """The message with its place in front, as in `run.yaml:3: data.train: ...`."""
        return f"{self}: {dotted(path)}: {message}" if path else f"{self}: {message}"


@dataclass(frozen=True)
class Node:
    """A value of a config, with its origin."""

    value: Any
    """A dict of nodes, a list of nodes, or a leaf."""
    origin: Origin
    overlays: tuple["Node", ...] = ()
    """Mappings to merge over this value once it has been interpolated."""
    digits: str | None = None
    """How a number was written. `007` and `2024_01_15` may turn out to be names."""

    def get(self, *path: str | int) -> "Node | None":
        """The node at a key path below this one, or None if there is none."""
        node = self
        for key in path:
            child = None
            if isinstance(node.value, dict):
                child = node.value.get(node.own_key(key))
            elif isinstance(node.value, list) and str(key).isdecimal() and int(key) < len(node.value):
                child = node.value[int(key)]
            if child is None:
                return None
            node = child
        return node

    def own_key(self, key: Any) -> Any:
        """This mapping's spelling of a key, since the `1` of a key path or of JSON is text, and that of YAML is not."""
        if key in self.value or not _INDEX.fullmatch(str(key)):
            return key
        respelt = int(key) if isinstance(key, str) else str(key)
        return respelt if respelt in self.value else key

    def nearest_origin(self, path: KeyPath) -> Origin:
        """Where `path` was written or, if it was not, the closest thing above it."""
        for length in range(len(path), 0, -1):
            if node := self.get(*path[:length]):
                return node.origin
        return self.origin

    def plain(self) -> Any:
        """The value as ordinary dicts, lists and leaves, without origins."""
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        if isinstance(self.value, Opaque):
            return self.value.value
        return self.value

    def in_layer(self, layer: Layer) -> "Node":
        """A copy in which every origin is in this layer."""
        value = self.value
        if isinstance(value, dict):
            value = {key: child.in_layer(layer) for key, child in value.items()}
        elif isinstance(value, list):
            value = [child.in_layer(layer) for child in value]
        return replace(self, value=value, origin=replace(self.origin, layer=layer))

    def without(self, *keys: str) -> "Node":
        """A copy of this mapping without these keys."""
        return replace(self, value={key: child for key, child in self.value.items() if key not in keys})


@dataclass(frozen=True)
class Opaque:
    """A live list that is an object in its own right, such as a list of samples, and no part of the tree."""

    value: Any


class Broken:
    """Stands for a value whose error has been reported already, so that it causes no second one."""


class Problems:
    """Collects errors, so that all of them are reported at once."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, origin: Origin, path: KeyPath, message: str) -> type[Broken]:
        """Record a problem. Returns `Broken`, which the caller can return in the place of the bad value."""
        if lookalike := _LOOKALIKE.search(message):
            character = lookalike[0]
            message += f" ({character} is a {unicodedata.name(character).lower()}, not the plain character)"
        self.found.append(origin.problem(path, message))
        return Broken

    def raise_if_any(self) -> None:
        if self.found:
            raise ConfigError(*dict.fromkeys(self.found))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def from_python(value: object, origin: Origin) -> Node:
    """A tree of nodes for a config that was given as Python objects, within the limits on size and depth."""
    remaining = MAX_VALUES

    def convert(value: Any, depth: int) -> Node:
        nonlocal remaining
        remaining -= 1
        if depth > MAX_DEPTH:
            raise ConfigError(f"{origin}: nested more than {MAX_DEPTH} levels deep, or it contains itself")
        if remaining < 0:
            raise ConfigError(f"{origin}: holds more than {MAX_VALUES:,} values")
        if isinstance(value, Mapping):
            return Node({key: convert_entry(key, child, depth + 1) for key, child in value.items()}, origin)
        if type(value) in (list, tuple):
            return Node([convert(child, depth + 1) for child in value], origin)
        if isinstance(value, list):  # A subclass of list is an object of the user's own.
            return Node(Opaque(value), origin)
        return Node(value, origin)

    def convert_entry(key: object, value: object, depth: int) -> Node:
        # A list of samples is a dataset like any other, however long.
        if key == "dataset" and isinstance(value, list | tuple):
            return Node(Opaque(value), origin)
        return convert(value, depth)

    return convert(value, 0)
