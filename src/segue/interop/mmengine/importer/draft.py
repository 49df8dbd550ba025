"""The config being written, and the bookkeeping that makes sure that no setting of the original is silently lost."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any


class MMDict:
    """One dict of the MMEngine config, from which the translation takes the settings that it understands.

    Whatever is still in `items` at the end has no translation, and is listed under `unsettled`.
    """

    def __init__(self, path: str, items: dict[str, Any] | None) -> None:
        self.path = path
        """Where the dict is in the original, for messages."""
        self.items = dict(items or {})
        self.type = self.items.pop("type", None)
        self.scope = self.items.pop("_scope_", None)
        self.name = str(self.type or "").rpartition(".")[2]
        """The type without its scope or module. It is empty if there is no type."""
        self.ignore("_delete_")

    def take(self, key: str, default: Any = None) -> Any:
        """Removes a setting and returns it. The default stands in for one that is absent or None."""
        value = self.items.pop(key, None)
        return default if value is None else value

    def take_rest(self) -> dict[str, Any]:
        """Removes all the settings that are left, and returns them."""
        rest = self.items
        self.items = {}
        return rest

    def ignore(self, *keys: str) -> None:
        """Removes settings that do not change what is trained or kept."""
        for key in keys:
            self.items.pop(key, None)


@dataclass
class Draft:
    """A translation in progress: the MMEngine config, the Segue config so far, and what to tell the user."""

    original: dict[str, Any]
    gpus: int
    config: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What was assumed, or differs without changing the experiment."""
    unsettled: dict[str, str] = field(default_factory=dict)
    """What could not be translated, by name. Nothing trains until the user has removed each entry."""
    by_epoch: bool = True
    """Whether the original's training loop counts epochs, rather than iterations."""
    length: int = 0
    """The length of training in the loop's own unit."""
    accumulate: int = 1
    """How many of MMEngine's iterations make one step."""
    _tracked: list[MMDict] = field(default_factory=list)

    def track(self, path: str, items: dict[str, Any] | None) -> MMDict:
        """Wraps a dict of the original, so that `flag_leftovers` reports the settings that nobody takes from it."""
        tracked = MMDict(path, items)
        self._tracked.append(tracked)
        return tracked

    def section(self, key: str) -> MMDict:
        """Tracks a top-level dict of the original. An absent one counts as empty."""
        return self.track(key, self.original.get(key))

    def child(self, parent: MMDict, key: str) -> MMDict:
        """Takes a nested dict from its parent, and tracks it. An absent one counts as empty."""
        return self.track(f"{parent.path}.{key}", parent.take(key))

    def set(self, path: str, value: Any) -> None:
        """Sets a dotted key of the Segue config."""
        *parents, key = path.split(".")
        mapping = self.config
        for parent in parents:
            mapping = mapping.setdefault(parent, {})
        mapping[key] = value

    def note(self, text: str) -> None:
        """Adds a note, unless it is already there."""
        if text not in self.notes:
            self.notes.append(text)

    def flag(self, name: str, problem: str) -> None:
        """Adds an entry to `unsettled`."""
        self.unsettled[unique_key(name, self.unsettled)] = problem

    def flag_unsupported(self, source: MMDict, advice: str) -> None:
        """Lists a whole dict of the original as unsettled, with advice on what to do about it."""
        arguments = ", ".join(f"{key}={value!r:.80}" for key, value in source.take_rest().items())
        self.flag(source.name or source.path, f"{source.path}: {source.type}({arguments}) has no equivalent. {advice}")

    def flag_leftovers(self) -> None:
        """Lists each setting as unsettled that is left in a tracked dict."""
        for source in self._tracked:
            for key, value in source.take_rest().items():
                if value is not None:
                    self.flag(key, f"{source.path}: {key}={value!r:.80} has no equivalent")

    def duration(self, count: int, by_epoch: bool) -> str:
        """A number of MMEngine's epochs or iterations, as Segue writes it. An iteration is only a micro-batch."""
        if by_epoch:
            return with_unit(count, "epoch")
        steps = -(-count // self.accumulate)  # Rounded up.
        return with_unit(steps, "step")

    def adapter(self, name: str, /, scope: str | None = None, **arguments: Any) -> dict[str, Any]:
        """The config of one of the components in `segue.mmengine`."""
        component = {"type": f"segue.mmengine.{name}"}
        scope = scope or self.original.get("default_scope")
        if scope:
            component["scope"] = scope
        return component | arguments

    def raw(self, value: object) -> dict[str, Any]:
        """Marks data for an adapter, so that Segue passes it on untouched."""
        return {"_raw_": self._encode(value)}

    def _encode(self, value: object) -> object:
        """The value in a form that YAML can hold. The adapters decode it with `restored`."""
        if isinstance(value, dict):
            return {key: self._encode(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._encode(item) for item in value]
        if isinstance(value, tuple):
            return {"_tuple_": [self._encode(item) for item in value]}
        if isinstance(value, str | int | float | None):
            return value
        type_name = type(value).__name__
        self.flag(type_name, f"YAML cannot hold the {type_name} {value!r:.80}, so it is null")
        return None


def with_unit(count: float, unit: str) -> str:
    """A count with its unit, such as `1 epoch` or `5 epochs`."""
    plural = "" if count == 1 else "s"
    return f"{count:.12g} {unit}{plural}"


def as_list(value: Any) -> list[Any]:
    """A list, for a setting that MMEngine takes as one item, several or none."""
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if value else []


def name_of(value: Any) -> str:
    """The name of a class that the original gives either by name or as an imported object."""
    return value["_object_"] if isinstance(value, dict) else value


def unique_key(text: str, taken: Container[str]) -> str:
    """A key that is made from the text, is not yet taken, and that an override can address."""
    stem = re.sub(r"\W+", "_", str(text)).strip("_") or "all"
    key = stem
    number = 1
    while key in taken:
        number += 1
        key = f"{stem}_{number}"
    return key
