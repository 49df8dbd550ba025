"""Choosing parameters and modules by pattern.

A pattern is a name with wildcards, relative to the task, and covers everything beneath it (`model.blocks.*`). It can
also be `kind:bias` or `type:Conv2d`, and terms combine as in `model.backbone and not kind:norm`.
"""

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from segue.errors import InputError, suggest


class _Place(NamedTuple):
    """A parameter under one of its names. A tied parameter has several places."""

    full_name: str
    module: nn.Module
    name: str
    """Its name within `module`."""
    parameter: nn.Parameter


def _class_names(module: nn.Module) -> list[str]:
    return [cls.__name__ for cls in type(module).__mro__]


def _is_norm(module: nn.Module) -> bool:
    return any(re.search(r"Norm([123][dD])?$", name) for name in _class_names(module))


def _is_depthwise(module: nn.Module) -> bool:
    groups = getattr(module, "groups", 0)
    return groups > 0 and groups == getattr(module, "in_channels", 0)


_KINDS: dict[str, Callable[[_Place], bool]] = {
    "bias": lambda place: "bias" in place.name.split("_"),
    "weight": lambda place: "weight" in place.name.split("_"),
    "norm": lambda place: _is_norm(place.module),
    "1d": lambda place: place.parameter.ndim <= 1,
    "vector": lambda place: place.parameter.ndim == 1,
    "matrix": lambda place: place.parameter.ndim == 2,
    "embedding": lambda place: isinstance(place.module, nn.Embedding | nn.EmbeddingBag),
    "depthwise": lambda place: _is_depthwise(place.module),
}


def covers(pattern: str, name: str) -> bool:
    """Whether a name, or a module above it, matches."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def select(root: nn.Module, patterns: Iterable[str], optional: bool = False) -> dict[str, nn.Parameter]:
    """The parameters that any pattern matches. A tied parameter matches by any of its names, and is listed once.

    Unless `optional`, a pattern that matches nothing is an InputError.
    """
    places = _places(root)
    chosen_ids: set[int] = set()
    for pattern in patterns:
        ids_by_term = [_matching_ids(term.strip(), root, places, optional) for term in pattern.split(" and ")]
        matched_ids = set.intersection(*ids_by_term)
        if not matched_ids and not optional:
            raise InputError(f"{pattern!r} matches no parameter")
        chosen_ids |= matched_ids
    return {name: parameter for name, parameter in root.named_parameters() if id(parameter) in chosen_ids}


def modules(root: nn.Module, patterns: Iterable[str], optional: bool = False) -> dict[str, nn.Module]:
    """The outermost modules that each pattern matches, in the order of the patterns.

    Unless `optional`, a pattern that matches nothing is an InputError.
    """
    chosen: dict[str, nn.Module] = {}
    submodules = {name: module for name, module in root.named_modules() if name}
    for pattern in patterns:
        by_type = pattern.startswith("type:")
        wanted = pattern.removeprefix("type:")
        last_match = None
        for name, module in submodules.items():
            if last_match and name.startswith(f"{last_match}."):
                continue
            labels = _class_names(module) if by_type else [name]
            if any(fnmatchcase(label, wanted) for label in labels):
                chosen[name] = module
                last_match = name
        if last_match is None and not optional:
            known = [type(module).__name__ for module in submodules.values()] if by_type else list(submodules)
            raise InputError(f"{pattern!r} matches no module.{_suggest_names(wanted, known)}")
    return chosen


def _places(root: nn.Module) -> list[_Place]:
    places = []
    for prefix, module in root.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            full_name = f"{prefix}.{name}".lstrip(".")
            places.append(_Place(full_name, module, name, parameter))
    return places


def _matching_ids(term: str, root: nn.Module, places: list[_Place], optional: bool) -> set[int]:
    """The `id` of each parameter that one term of a pattern matches."""
    if term.startswith("not "):
        excluded_ids = _matching_ids(term.removeprefix("not ").strip(), root, places, optional)
        return {id(place.parameter) for place in places} - excluded_ids

    prefix, _, kind = term.partition(":")
    if prefix == "kind":
        if kind not in _KINDS:
            raise InputError(f"unknown kind of parameter {kind!r}.{suggest(kind, _KINDS)}")
        return {id(place.parameter) for place in places if _KINDS[kind](place)}

    ids: set[int] = set()
    if prefix == "type":
        for module in modules(root, [term], optional).values():
            ids.update(map(id, module.parameters()))
    else:
        ids.update(id(place.parameter) for place in places if covers(term, place.full_name))
    if not ids and not optional:
        known = [name for name, module in root.named_modules() if name and list(module.parameters())]
        known += [place.full_name for place in places]
        raise InputError(f"{term!r} matches no parameter.{_suggest_names(term, known)}")
    return ids


def _suggest_names(pattern: str, names: list[str]) -> str:
    # The usual slip is to leave out `model.`.
    meant = next((name for name in names if covers(f"*.{pattern}", name)), pattern)
    return suggest(meant, names, count=3)
