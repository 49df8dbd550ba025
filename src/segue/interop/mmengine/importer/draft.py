"""The config being written, and the bookkeeping that lets nothing of the original go missing."""

import re
from dataclasses import dataclass, field
from typing import Any


class Part:
    """One mapping of the original. What nobody takes from it is left over, and has to be settled."""

    def __init__(self, place: str, items: dict[str, Any] | None) -> None:
        self.place, self.items = place, dict(items or {})
        self.type, self.scope = self.items.pop("type", None), self.items.pop("_scope_", None)
        self.skip("_delete_")
        self.name = str(self.type or "").rpartition(".")[2]
        """The type without its scope or module."""

    def take(self, key: str, default: Any = None) -> Any:
        value = self.items.pop(key, None)
        return default if value is None else value

    def skip(self, *keys: str) -> None:
        """For settings that do not change what is trained or kept."""
        for key in keys:
            self.items.pop(key, None)

    def rest(self) -> dict[str, Any]:
        items, self.items = self.items, {}
        return items


@dataclass
class Draft:
    original: dict[str, Any]
    gpus: int
    config: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What was assumed, or differs without changing the experiment."""
    unsettled: dict[str, str] = field(default_factory=dict)
    by_epoch: bool = True
    length: int = 0
    """In epochs or iterations."""
    accumulate: int = 1
    _parts: list[Part] = field(default_factory=list)

    def part(self, place: str, items: dict[str, Any] | None) -> Part:
        self._parts.append(Part(place, items))
        return self._parts[-1]

    def section(self, key: str) -> Part:
        return self.part(key, self.original.get(key))

    def set(self, path: str, value: Any) -> None:
        *parents, key = path.split(".")
        mapping = self.config
        for parent in parents:
            mapping = mapping.setdefault(parent, {})
        mapping[key] = value

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def ask(self, name: str, question: str) -> None:
        self.unsettled[unique(name, self.unsettled)] = question

    def refuse(self, part: Part, advice: str) -> None:
        arguments = ", ".join(f"{key}={value!r:.80}" for key, value in part.rest().items())
        self.ask(part.name or part.place, f"{part.place}: {part.type}({arguments}) has no equivalent. {advice}")

    def ask_about_leftovers(self) -> None:
        for part in self._parts:
            for key, value in part.rest().items():
                if value is not None:
                    self.ask(key, f"{part.place}: {key}={value!r:.80} has no equivalent")

    def duration(self, count: int, by_epoch: bool) -> str:
        """Their iterations are micro-batches, and steps are updates."""
        return counted(count, "epoch") if by_epoch else counted(-(-count // self.accumulate), "step")

    def adapter(self, name: str, /, scope: str | None = None, **arguments: Any) -> dict[str, Any]:
        scope = scope or self.original.get("default_scope")
        return {"type": f"segue.mmengine.{name}", **({"scope": scope} if scope else {}), **arguments}

    def raw(self, value: Any) -> dict[str, Any]:
        """Data for an adapter, which Segue passes on untouched."""
        return {"_raw_": self._encoded(value)}

    def _encoded(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._encoded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self._encoded(item) for item in value]
            return items if isinstance(value, list) else {"_tuple_": items}
        if isinstance(value, str | int | float | None):
            return value
        self.ask(type(value).__name__, f"YAML cannot hold the {type(value).__name__} {value!r:.80}, so it is null")
        return None


def counted(count: float, unit: str) -> str:
    return f"{count:.12g} {unit}{'s' * (count != 1)}"


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def unique(text: str, taken: dict[str, Any]) -> str:
    """A key that an override can address."""
    name = re.sub(r"\W+", "_", str(text)).strip("_") or "all"
    return next(each for each in (name, *(f"{name}_{n}" for n in range(2, len(taken) + 3))) if each not in taken)
