"""Choosing parameters and modules by pattern.

A pattern is a name with wildcards, relative to the task, and covers everything beneath it (`model.blocks.*`). It can
also be `kind:bias` or `type:Conv2d`, and terms combine as in `model.backbone and not kind:norm`.
"""

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch import nn

from segue.errors import InputError, suggest


def _is_norm(module: nn.Module) -> bool:
    return any(re.search(r"Norm([123][dD])?$", cls.__name__) for cls in type(module).__mro__)


_KINDS: dict[str, Callable[[nn.Module, str, nn.Parameter], bool]] = {
    "bias": lambda module, name, parameter: "bias" in name.split("_"),
    "weight": lambda module, name, parameter: "weight" in name.split("_"),
    "norm": lambda module, name, parameter: _is_norm(module),
    "1d": lambda module, name, parameter: parameter.ndim <= 1,
    "vector": lambda module, name, parameter: parameter.ndim == 1,
    "matrix": lambda module, name, parameter: parameter.ndim == 2,
    "embedding": lambda module, name, parameter: isinstance(module, nn.Embedding | nn.EmbeddingBag),
    "depthwise": lambda module, name, parameter: 0 < getattr(module, "groups", 0) == getattr(module, "in_channels", 0),
}


def covers(pattern: str, name: str) -> bool:
    """Whether a name, or a module above it, matches."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def select(root: nn.Module, patterns: Iterable[str], optional: bool = False) -> dict[str, nn.Parameter]:
    """The parameters that any pattern matches. A tied one matches by any of its names, and is listed once."""
    places = [
        (f"{prefix}.{name}".lstrip("."), module, name, parameter)
        for prefix, module in root.named_modules(remove_duplicate=False)
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]

    def matching(term: str) -> set[int]:
        prefix, _, rest = term.partition(":")
        if term.startswith("not "):
            return {id(place[3]) for place in places} - matching(term.removeprefix("not ").strip())
        if prefix == "kind":
            if rest not in _KINDS:
                raise InputError(f"unknown kind of parameter {rest!r}.{suggest(rest, _KINDS)}")
            return {id(place[3]) for place in places if _KINDS[rest](*place[1:])}
        if prefix == "type":
            found = {id(each) for module in modules(root, [term], optional).values() for each in module.parameters()}
        else:
            found = {id(place[3]) for place in places if covers(term, place[0])}
        if not found and not optional:
            names = [name for name, module in root.named_modules() if name and any(True for _ in module.parameters())]
            raise InputError(
                f"{term!r} matches no parameter.{_nearest(term, [*names, *(place[0] for place in places)])}"
            )
        return found

    chosen: set[int] = set()
    for pattern in patterns:
        found = set.intersection(*(matching(term.strip()) for term in pattern.split(" and ")))
        if not found and not optional:
            raise InputError(f"{pattern!r} matches no parameter")
        chosen |= found
    return {name: parameter for name, parameter in root.named_parameters() if id(parameter) in chosen}


def modules(root: nn.Module, patterns: Iterable[str], optional: bool = False) -> dict[str, nn.Module]:
    """The outermost modules that each pattern matches, in the order of the patterns."""
    chosen: dict[str, nn.Module] = {}
    everything = {name: module for name, module in root.named_modules() if name}
    for pattern in patterns:
        by_type = pattern.startswith("type:")
        wanted, found = pattern.removeprefix("type:"), ""
        for name, module in everything.items():
            labels = [cls.__name__ for cls in type(module).__mro__] if by_type else [name]
            if any(fnmatchcase(label, wanted) for label in labels) and not (found and name.startswith(f"{found}.")):
                chosen[found := name] = module
        if not found and not optional:
            known = [type(module).__name__ for module in everything.values()] if by_type else list(everything)
            raise InputError(f"{pattern!r} matches no module.{_nearest(wanted, known)}")
    return chosen


def _nearest(pattern: str, names: list[str]) -> str:
    # The usual slip is to leave out `model.`.
    return suggest(next((name for name in names if covers(f"*.{pattern}", name)), pattern), names, count=3)
