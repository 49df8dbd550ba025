"""Reading type annotations: which values they admit, and which kinds of component they ask for."""

import dataclasses
import types
from collections import abc
from enum import Enum
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from segue._utils import durations
from segue._utils.durations import Units
from segue.config.catalog import KINDS
from segue.config.spec import Component, qualified_name
from segue.errors import suggest

_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}
_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}
_LISTS = (list, tuple, set, frozenset, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection, abc.Set)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_KIND_OF_ARGUMENT = {
    "losses": "loss",
    "loss_fn": "loss",
    "criterion": "loss",
    "collate_fn": "function",
    "target_transform": "transform",
    **{name: kind for kind in KINDS if not KINDS[kind].deferred for name in (kind, f"{kind}s")},
}


def options(annotation: Any) -> list[Any]:
    """The members of a union, or the annotation alone."""
    if get_origin(annotation) in (Union, types.UnionType):
        return [option for member in get_args(annotation) for option in options(member)]
    if hasattr(annotation, "__supertype__") or type(annotation).__name__ == "TypeAliasType":
        return options(getattr(annotation, "__supertype__", None) or annotation.__value__)
    return [type(None) if annotation is None else annotation]


def bare(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def class_of(annotation: Any) -> Any:
    return get_origin(bare(annotation)) or bare(annotation)


def marker(annotation: Any, cls: type) -> Any:
    return next((each for each in getattr(annotation, "__metadata__", ()) if isinstance(each, cls)), None)


def admits_anything(annotation: Any) -> bool:
    cls = class_of(annotation)
    unknowable = cls in (Any, object) or not (isinstance(cls, type) or cls is Literal)
    return unknowable and not marker(annotation, Component)


def is_list(annotation: Any) -> bool:
    return class_of(annotation) in _LISTS


def is_mapping(annotation: Any) -> bool:
    cls = class_of(annotation)
    return cls in _MAPPINGS or (isinstance(cls, type) and issubclass(cls, dict))


def is_mapping_of_parts(annotation: Any, argument: str | None) -> bool:
    """Whether it maps names to components or sections."""
    inner = get_args(annotation) if is_mapping(annotation) else ()
    return len(inner) == 2 and any(kinds_of(entry, argument) or is_record(entry) for entry in options(inner[1]))


def is_record(annotation: Any) -> bool:
    """A class that a mapping of its fields can stand for."""
    cls = class_of(annotation)
    if not isinstance(cls, type) or marker(annotation, Component) or marker(annotation, Units):
        return False
    return (dataclasses.is_dataclass(cls) or issubclass(cls, BaseModel)) and not kinds_of(annotation, None)


def is_data(annotation: Any) -> bool:
    """Whether only plain data fits, so that a component there is a mistake."""
    return class_of(annotation) in (*_SCALARS, Literal) and not marker(annotation, Component)


def kinds_of(annotation: Any, argument: str | None) -> list[str]:
    """The kinds of component that an annotation asks for; the argument's name says which comes first."""
    if component := marker(annotation, Component):
        return [component.kind]
    cls, by_name = class_of(annotation), kind_of_argument(argument)
    if cls is abc.Callable:
        return [by_name] if by_name else []
    lineage = [qualified_name(ancestor) for ancestor in getattr(cls, "__mro__", ())]
    base = next((name for name in lineage if any(kind.base == name for kind in KINDS.values())), None)
    return sorted(
        (name for name, kind in KINDS.items() if base and kind.base == base), key=lambda name: name != by_name
    )


def kind_of_argument(argument: str | None) -> str | None:
    return _KIND_OF_ARGUMENT.get(argument or "")


def in_words(annotation: Any) -> str:
    return " or ".join(dict.fromkeys(map(_one_in_words, options(annotation))))


def _one_in_words(annotation: Any) -> str:
    cls = class_of(annotation)
    if kinds := kinds_of(annotation, None):
        return f"a {kinds[0]}" if len(kinds) == 1 else "a module"
    if units := marker(annotation, Units):
        return f"a number of {', '.join(units.allowed)}"
    if cls is Literal:
        return " or ".join(map(repr, get_args(bare(annotation))))
    if is_list(annotation):
        return "a list"
    if is_mapping(annotation) or is_record(annotation):
        return "a mapping"
    if admits_anything(annotation):
        return "anything"
    return _SCALARS.get(cls) or ("a path" if cls is Path else f"a {getattr(cls, '__name__', cls)}")


def convert(value: Any, annotation: Any) -> Any:
    """A scalar as the annotation wants it. TypeError if it is another sort of thing, ValueError if it is a bad one."""
    cls = class_of(annotation)
    if units := marker(annotation, Units):
        duration = durations.parse(value, units.allowed)
        if units.positive and not duration.amount:
            raise ValueError("must be more than zero")
        return dataclasses.replace(duration, least=1) if units.positive and duration.offset else duration
    if cls is Literal:
        allowed = get_args(bare(annotation))
        if any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in allowed):
            return value
        if isinstance(word := _BOOLEANS.get(str(value).lower()), bool) and any(word is each for each in allowed):
            return word
        hint = suggest(value, [each for each in allowed if isinstance(each, str)]) if isinstance(value, str) else ""
        raise ValueError(f"expected {in_words(annotation)}, not {value!r}.{hint if 'mean' in hint else ''}")
    if isinstance(cls, type) and issubclass(cls, Enum):
        for name, member in cls.__members__.items():
            if str(value).lower() == name.lower() or (isinstance(member.value, str | int) and value == member.value):
                return member
        raise ValueError(f"{value!r} is not a {cls.__name__}.{suggest(value, cls.__members__)}")
    if isinstance(value, bool) and cls is not bool:
        raise TypeError
    if isinstance(value, PurePath | int) and (cls is str or cls is Path):
        value = str(value)
    if cls not in (*_SCALARS, Path):
        if isinstance(cls, type) and (getattr(cls, "_is_protocol", False) or isinstance(value, cls)):
            return value
        if getattr(cls, "__name__", "") in ("PathLike", "device") and isinstance(value, str):
            return value
        raise TypeError
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"].endswith(("_type", "_parsing", "_required", "_float")):
            raise TypeError from error
        raise ValueError(f"{first['msg'].replace('Input should', 'must')}, not {value!r}") from error


@lru_cache(maxsize=256)
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
