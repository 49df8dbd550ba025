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
    """Later layers are nearer, and win."""

    TOP = 0
    STAGE = 1
    OVERRIDE = 2
    STAGE_OVERRIDE = 3


@dataclass(frozen=True)
class Origin:
    source: str
    line: int | None = None
    folder: Path = field(default_factory=Path.cwd)
    layer: Layer = Layer.TOP

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"

    def problem(self, path: KeyPath, message: str) -> str:
        return f"{self}: {dotted(path)}: {message}" if path else f"{self}: {message}"


@dataclass(frozen=True)
class Node:
    value: Any
    """A dict of nodes, a list of nodes, or a leaf."""
    origin: Origin
    overlays: tuple["Node", ...] = ()
    """Mappings to merge over this value once it has been interpolated."""
    digits: str | None = None
    """How a number was written. `007` and `2024_01_15` may turn out to be names."""

    def get(self, *path: str | int) -> "Node | None":
        node: Node | None = self
        for key in path:
            if node is not None and isinstance(node.value, list) and str(key).isdecimal():
                node = node.value[int(key)] if int(key) < len(node.value) else None
            else:
                node = node.value.get(node.own_key(key)) if node is not None and isinstance(node.value, dict) else None
        return node

    def own_key(self, key: Any) -> Any:
        """This mapping's spelling of a key, since the `1` of a key path or of JSON is text, and that of YAML is not."""
        if key in self.value or not _INDEX.fullmatch(str(key)):
            return key
        other = int(key) if isinstance(key, str) else str(key)
        return other if other in self.value else key

    def nearest_origin(self, path: KeyPath) -> Origin:
        """Where `path` was written or, if it was not, the closest thing above it."""
        return next(node.origin for end in range(len(path), -1, -1) if (node := self.get(*path[:end])))

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, Opaque):
            return self.value.value
        return [child.plain() for child in self.value] if isinstance(self.value, list) else self.value

    def in_layer(self, layer: Layer) -> "Node":
        value = self.value
        if isinstance(value, dict):
            value = {key: child.in_layer(layer) for key, child in value.items()}
        elif isinstance(value, list):
            value = [child.in_layer(layer) for child in value]
        return replace(self, value=value, origin=replace(self.origin, layer=layer))

    def without(self, *keys: str) -> "Node":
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
        if found := _LOOKALIKE.search(message):
            message += f" ({found[0]} is a {unicodedata.name(found[0]).lower()}, not the plain character)"
        self.found.append(origin.problem(path, message))
        return Broken

    def raise_if_any(self) -> None:
        if self.found:
            raise ConfigError(*dict.fromkeys(self.found))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def from_python(value: Any, origin: Origin) -> Node:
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
        return Node(Opaque(value) if isinstance(value, list) else value, origin)

    def convert_entry(key: Any, value: Any, depth: int) -> Node:
        # A list of samples is a dataset like any other, however long.
        if key == "dataset" and isinstance(value, list | tuple):
            return Node(Opaque(value), origin)
        return convert(value, depth)

    return convert(value, 0)
