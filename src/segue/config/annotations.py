"""Reading type annotations: which values they admit, and which kinds of component they ask for."""

import dataclasses
from collections import abc
from enum import Enum
from functools import lru_cache
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from segue._utils import durations
from segue._utils.durations import Units
from segue.config.catalog import KINDS, with_article
from segue.config.spec import Component, Section, qualified_name
from segue.errors import suggest

_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "null"}
_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}
_LISTS = (list, tuple, set, frozenset, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection, abc.Set)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_KIND_BASES = {kind.base for kind in KINDS.values() if kind.base}
_UNDEFERRED_KINDS = [name for name, kind in KINDS.items() if not kind.deferred]
_KIND_OF_ARGUMENT = {
    "losses": "loss",
    "loss_fn": "loss",
    "criterion": "loss",
    "collate_fn": "function",
    "target_transform": "transform",
    **{kind: kind for kind in _UNDEFERRED_KINDS},
    **{f"{kind}s": kind for kind in _UNDEFERRED_KINDS},
}
_WRONG_TYPE_ERRORS = ("_type", "_parsing", "_required", "_float")
"""How pydantic's error codes end when a value has the wrong type, as opposed to being out of range."""

Marker = TypeVar("Marker")


def options(annotation: Any) -> list[Any]:
    """The members of a union, or the annotation alone. A `NewType` or a type alias counts as what it stands for."""
    if get_origin(annotation) in (Union, UnionType):
        members = []
        for member in get_args(annotation):
            members += options(member)
        return members
    if hasattr(annotation, "__supertype__"):
        return options(annotation.__supertype__)
    if type(annotation).__name__ == "TypeAliasType":
        return options(annotation.__value__)
    return [NoneType if annotation is None else annotation]


def class_of(annotation: Any) -> Any:
    """The class without its type arguments or markers, such as `list` for `Annotated[list[int], ...]`."""
    unmarked = _without_markers(annotation)
    return get_origin(unmarked) or unmarked


def type_arguments(annotation: Any) -> tuple[Any, ...]:
    """What stands in the class's brackets, such as `(int,)` for `Annotated[list[int], ...]`."""
    return get_args(_without_markers(annotation))


def _without_markers(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def marker(annotation: Any, cls: type[Marker]) -> Marker | None:
    """The first instance of `cls` that `Annotated` attaches to the annotation, or None."""
    for attached in getattr(annotation, "__metadata__", ()):
        if isinstance(attached, cls):
            return attached
    return None


def admits_anything(annotation: Any) -> bool:
    """Whether the annotation says nothing that can be checked, as `Any` or a type variable does."""
    cls = class_of(annotation)
    is_checkable = isinstance(cls, type) or cls is Literal
    says_nothing = cls in (Any, object) or not is_checkable
    return says_nothing and marker(annotation, Component) is None


def is_list(annotation: Any) -> bool:
    """Whether a config's list can stand for it, as for a tuple or a set."""
    return class_of(annotation) in _LISTS


def is_mapping(annotation: Any) -> bool:
    cls = class_of(annotation)
    return cls in _MAPPINGS or (isinstance(cls, type) and issubclass(cls, dict))


def is_mapping_of_parts(annotation: Any, argument: str | None) -> bool:
    """Whether it maps names to components or sections."""
    if not is_mapping(annotation) or len(get_args(annotation)) != 2:
        return False
    _, value_type = get_args(annotation)
    return any(kinds_of(option, argument) or is_record(option) for option in options(value_type))


def is_record(annotation: Any) -> bool:
    """Whether it is a dataclass or a pydantic model, and no component, so a mapping of its fields can stand for it."""
    cls = class_of(annotation)
    if not isinstance(cls, type):
        return False
    if marker(annotation, Component) is not None or marker(annotation, Units) is not None:
        return False
    has_fields = dataclasses.is_dataclass(cls) or issubclass(cls, BaseModel)
    return has_fields and not kinds_of(annotation, None)


def is_data(annotation: Any) -> bool:
    """Whether only plain data fits, so that a component there is a mistake."""
    return class_of(annotation) in (*_SCALARS, Literal) and not marker(annotation, Component)


def is_read_by_segue(annotation: Any) -> bool:
    """Whether a setting of this type is used as it is and never built, so that no object can stand for it."""
    cls = class_of(annotation)
    if is_list(annotation):
        return all(is_read_by_segue(option) for item in type_arguments(annotation) for option in options(item))
    is_section = isinstance(cls, type) and issubclass(cls, Section)
    return is_section or is_data(annotation) or cls is Path or marker(annotation, Units) is not None


def kinds_of(annotation: Any, argument: str | None) -> list[str]:
    """The kinds of component that an annotation asks for.

    Several kinds share the base class `nn.Module`. The kind that the argument's name suggests then comes first.
    """
    if component := marker(annotation, Component):
        return [component.kind]
    cls = class_of(annotation)
    suggested = kind_of_argument(argument)
    if cls is abc.Callable:
        return [suggested] if suggested else []
    for ancestor in getattr(cls, "__mro__", ()):
        base = qualified_name(ancestor)
        if base in _KIND_BASES:
            kinds = [name for name, kind in KINDS.items() if kind.base == base]
            return sorted(kinds, key=lambda name: name != suggested)
    return []


def kind_of_argument(argument: str | None) -> str | None:
    """The kind of component that an argument's name suggests, such as `loss` for `criterion`."""
    return _KIND_OF_ARGUMENT.get(argument or "")


def in_words(annotation: Any) -> str:
    """What the annotation admits, as a message says it: `a number or null`."""
    phrases = [_option_in_words(option) for option in options(annotation)]
    return " or ".join(dict.fromkeys(phrases))


def _option_in_words(annotation: Any) -> str:
    cls = class_of(annotation)
    if kinds := kinds_of(annotation, None):
        return with_article(kinds[0]) if len(kinds) == 1 else "a module"
    if units := marker(annotation, Units):
        return f"a number of {', '.join(units.allowed)}"
    if cls is Literal:
        return " or ".join(map(repr, type_arguments(annotation)))
    if is_list(annotation):
        return "a list"
    if is_mapping(annotation) or is_record(annotation):
        return "a mapping"
    if admits_anything(annotation):
        return "anything"
    if cls in _SCALARS:
        return _SCALARS[cls]
    if cls is Path:
        return "a path"
    return with_article(str(getattr(cls, "__name__", cls)))


def convert(value: Any, annotation: Any) -> Any:
    """A scalar as the annotation wants it.

    Raises:
        TypeError: The value is of another type, so another member of a union may fit.
        ValueError: The value is of the right type and is not allowed. The message says why.
    """
    cls = class_of(annotation)
    if units := marker(annotation, Units):
        return _to_duration(value, units)
    if cls is Literal:
        return _to_literal(value, annotation)
    if isinstance(cls, type) and issubclass(cls, Enum):
        return _to_enum(value, cls)
    if isinstance(value, bool) and cls is not bool:
        raise TypeError
    if isinstance(value, PurePath | int) and (cls is str or cls is Path):
        value = str(value)
    if cls in (*_SCALARS, Path):
        return _validate(value, annotation)
    if isinstance(cls, type) and (getattr(cls, "_is_protocol", False) or isinstance(value, cls)):
        return value
    # Whatever takes an `os.PathLike` or a `torch.device` takes text too.
    if getattr(cls, "__name__", "") in ("PathLike", "device") and isinstance(value, str):
        return value
    raise TypeError


def _to_duration(value: str | int | float, units: Units) -> durations.Duration:
    duration = durations.parse(value, units.allowed)
    if units.positive and not duration.amount:
        raise ValueError("must be more than zero")
    if units.positive and duration.offset:
        return dataclasses.replace(duration, least=1)
    return duration


def _to_literal(value: object, annotation: Any) -> object:
    choices = type_arguments(annotation)
    for choice in choices:
        # Python holds that True == 1, but a config does not.
        if value == choice and isinstance(value, bool) == isinstance(choice, bool):
            return value
    boolean = _BOOLEANS.get(str(value).lower())
    if boolean is not None and any(boolean is choice for choice in choices):
        return boolean
    message = f"expected {in_words(annotation)}, not {value!r}."
    if isinstance(value, str):
        hint = suggest(value, [choice for choice in choices if isinstance(choice, str)])
        if "mean" in hint:  # The message lists the choices already, so only "Did you mean" adds something.
            message += hint
    raise ValueError(message)


def _to_enum(value: object, cls: type[Enum]) -> Enum:
    for name, member in cls.__members__.items():
        if str(value).lower() == name.lower():
            return member
        if isinstance(member.value, str | int) and value == member.value:
            return member
    raise ValueError(f"{value!r} is not a {cls.__name__}.{suggest(value, cls.__members__)}")


def _validate(value: object, annotation: Any) -> Any:
    """Convert with pydantic, which also applies constraints such as `PositiveInt`."""
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as error:
        first_error = error.errors()[0]
        if first_error["type"].endswith(_WRONG_TYPE_ERRORS):
            raise TypeError from error
        requirement = first_error["msg"].replace("Input should", "must")
        raise ValueError(f"{requirement}, not {value!r}") from error


@lru_cache(maxsize=256)
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
