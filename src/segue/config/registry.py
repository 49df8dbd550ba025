"""Names to factories, per kind.

A name is looked up among the user's components, then entry points, built-ins, libraries and import paths. The user's
come first so that a built-in added later cannot break a program that already uses its name.
"""

import importlib
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable
from functools import cache
from importlib import metadata
from typing import Any, TypeVar

from segue.config.catalog import BUILT_IN, KINDS, LIBRARIES
from segue.errors import nearest, suggest

Key = str | type
Factory = TypeVar("Factory", bound=Callable[..., Any])

_registered: dict[str, dict[Key, Any]] = {kind: {} for kind in KINDS}


class UnknownName(LookupError):
    """Nothing goes by this name."""


def register(kind: str, key: Key | None = None, *, aliases: Iterable[str] = ()) -> Callable[[Factory], Factory]:
    """Decorate a class or function to make it a component.

    `key` is a name, which `/` can nest (`flow/kitti`), or a config class to dispatch on. It defaults to the
    factory's own name.
    """
    table = _table(kind)

    def decorate(factory: Factory) -> Factory:
        keys = [key or factory.__name__, *aliases]
        for new in keys:
            _refuse_clash(kind, new, factory)
        table.update(dict.fromkeys(keys, factory))
        return factory

    return decorate


def lookup(kind: str, key: Key) -> Any:
    """The factory for a name, import path or config class. A miss is a LookupError with the nearest names."""
    found = find(kind, key)
    if found is None and isinstance(key, str):
        found = import_object(key) if "." in key else find_in_library(kind, key)
    if found is None:
        raise UnknownName(explain_miss([kind], str(key)))
    return found


def find(kind: str, key: Key) -> Any:
    """What is registered under exactly this key, or None."""
    if key in _table(kind):
        return _registered[kind][key]
    path = isinstance(key, str) and (_entry_points(kind).get(key) or BUILT_IN[kind].get(key))
    return pkgutil.resolve_name(path) if path else None


def find_in_library(kind: str, name: str) -> Any:
    """`cross_entropy`, `cross_entropy_loss` and `CrossEntropyLoss` all find torch's class."""
    return next((found for known, found in library(kind).items() if _plain(known) == _plain(name)), None)


def import_object(path: str) -> Any:
    """The object at a dotted path. Errors from inside the module that it imports pass through."""
    if not all(part.isidentifier() for part in path.split(".")):
        raise UnknownName(f"{path!r} is neither a registered name nor an import path")
    first, *rest = path.split(".")
    found, reached = _import_if_there(first), first
    if found is None:
        raise UnknownName(f"cannot import {path!r}: there is no module named {first!r}")
    for part in rest:
        if not hasattr(found, part) and hasattr(found, "__path__"):
            _import_if_there(f"{reached}.{part}")
        if not hasattr(found, part):
            public = [name for name in dir(found) if not name.startswith("_")]
            raise UnknownName(f"{reached} has no {part!r}.{suggest(part, public)}")
        found, reached = getattr(found, part), f"{reached}.{part}"
    return found


def names(kind: str) -> list[str]:
    """Every registered name of a kind, found without importing anything."""
    own = [key for key in _table(kind) if isinstance(key, str)]
    return sorted({*own, *_entry_points(kind), *BUILT_IN[kind]})


def first_name(kind: str, factory: Any) -> str | None:
    """The name that a user's factory was registered under, as opposed to its aliases."""
    return next((key for key, each in _table(kind).items() if each is factory and isinstance(key, str)), None)


@cache
def library(kind: str) -> dict[str, Any]:
    modules, base = LIBRARIES.get(kind, ((), None))
    found: dict[str, Any] = {}
    for module in map(importlib.import_module, modules):
        if base is None:
            found |= {name: module.get_model_builder(name) for name in module.list_models()}
            continue
        for name, member in vars(module).items():
            if isinstance(member, type) and name[0] != "_" and base in [c.__name__ for c in member.__mro__[1:]]:
                found.setdefault(name, member)
    return found


def explain_miss(kinds: list[str], name: str) -> str:
    label = kinds[0] if len(kinds) == 1 else "component"
    if others := [kind for kind in KINDS if kind not in kinds and name in names(kind)]:
        return f"{name!r} is a {others[0]}, but a {label} is expected here."
    known = [_snake_case(option) for kind in kinds for option in library(kind)]
    known += [option for kind in kinds for option in names(kind)]
    hint = suggest(name, known, count=3) if nearest(name, known) else ""
    own = "If it is your own, give its import path, or add the module that registers it to `imports`."
    return f"unknown {label} {name!r}.{hint} {own}"


def forget(module: str) -> None:
    """Drop the components of a module that is being unloaded."""
    for table in _registered.values():
        for key in [key for key, factory in table.items() if getattr(factory, "__module__", None) == module]:
            del table[key]


def _table(kind: str) -> dict[Key, Any]:
    if kind not in _registered:
        raise UnknownName(f"unknown kind {kind!r}.{suggest(kind, KINDS)}")
    return _registered[kind]


def _refuse_clash(kind: str, key: Key, factory: Any) -> None:
    table = _registered[kind]
    if key in table and not _is_cell_run_again(table[key], factory):
        raise KeyError(f"the {kind} {key!r} is already registered, as {table[key]!r}")
    if isinstance(key, str):
        if not all(key.split("/")):
            raise KeyError(f"{key!r} has an empty part")
        for other in table:
            if isinstance(other, str) and (key.startswith(f"{other}/") or other.startswith(f"{key}/")):
                raise KeyError(f"the {kind} {key!r} clashes with {other!r}: a name cannot also be a group of names")


def _is_cell_run_again(old: Any, new: Any) -> bool:
    """Running a notebook cell twice defines its class twice, which is no clash."""
    homes = {(getattr(each, "__module__", ""), getattr(each, "__qualname__", "")) for each in (old, new)}
    module, name = next(iter(homes))
    interactive = module == "__main__" and not hasattr(sys.modules[module], "__file__")
    return interactive and old is not new and len(homes) == 1 and name.isidentifier()


def _entry_points(kind: str) -> dict[str, str]:
    return _installed(tuple(sys.path)).get(f"segue.{kind}", {})


@cache
def _installed(search_path: tuple[str, ...]) -> dict[str, dict[str, str]]:
    groups: dict[str, dict[str, str]] = {}
    for distribution in metadata.distributions(path=list(search_path)):
        for point in distribution.entry_points:
            groups.setdefault(point.group, {})[point.name] = point.value
    return groups


def _import_if_there(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        return None


def _plain(name: str) -> str:
    return name.lower().replace("_", "").removesuffix("loss")


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-zA-Z])(?=[A-Z][a-z])", "_", name).lower()
