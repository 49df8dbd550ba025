"""Finding the class or function that a component's `type` names, and the kind of component that it makes."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from segue.config import registry
from segue.config.annotations import kind_of_argument
from segue.config.catalog import KINDS
from segue.config.nodes import Broken, KeyPath, Node, Origin, Problems
from segue.config.spec import Spec, qualified_name
from segue.errors import describe

Imported = TypeVar("Imported")


class _Match(NamedTuple):
    factory: Any
    kind: str | None


def spec_for_type(
    type_node: Node, expected: list[str], path: KeyPath, argument: str | None, problems: Problems
) -> Spec | None:
    """A spec without arguments for the factory that a `type` names. None once a problem has been reported.

    Args:
        type_node: The value of `type`: a name or, in a config from Python, the factory itself.
        expected: The kinds that the annotation asks for, the likeliest first. It may ask for none.
        path: The component's key path.
        argument: The name of the argument that takes the component, which may suggest a kind.
        problems: Collects what is wrong.
    """
    written = type_node.value
    origin = type_node.origin
    if written is Broken:
        return None
    if isinstance(written, str):
        name = written
        match = import_or_report(name, lambda name: _find(name, expected, argument), origin, path, problems)
        if not isinstance(match, _Match):
            return None
    elif callable(written):
        name = qualified_name(written)
        match = _Match(written, _first(expected))
    else:
        problems.add(origin, path, f"`type` is a component's name, not {type_node.plain()!r}")
        return None

    factory, kind = match
    if not callable(factory):
        problems.add(origin, path, f"{written} cannot be called; pass it with _ref_")
        return None
    if kind and isinstance(factory, type):
        # The class may be a config class, under which the real factory is registered.
        registered = registry.find(kind, factory)
        if registered:
            return Spec(name, registered, kind, {}, path, origin, config_class=factory)
    return Spec(name, factory, kind, {}, path, origin)


def import_or_report(
    name: str, find: Callable[[str], Imported], origin: Origin, path: KeyPath, problems: Problems
) -> Imported | type[Broken]:
    """What `find` gives for the name. If the name is unknown or its module raises, that is reported instead."""
    try:
        return find(name)
    except registry.UnknownName as error:
        return problems.add(origin, path, str(error))
    except Exception as error:
        return problems.add(origin, path, f"importing {name} failed: {describe(error)}")


def _find(name: str, expected: list[str], argument: str | None) -> _Match:
    """Look a name up as `kind:name`, then as a registered name, an import path, and the name of a library's class."""
    stated_kind, colon, unprefixed = name.partition(":")
    if colon and stated_kind in KINDS:
        return _Match(registry.lookup(stated_kind, unprefixed), stated_kind)

    suggested = kind_of_argument(argument)
    likely = expected
    if not expected and suggested:
        likely = [suggested]
    for kind in likely:
        if factory := registry.find(kind, name):
            return _Match(factory, kind)
    if not expected:
        only_kind = _only_kind_with(name)
        if only_kind:
            return _Match(registry.find(only_kind, name), only_kind)

    if "." in name:
        return _Match(registry.import_object(name), _first(likely))

    library_kinds = expected or [*likely, *KINDS]
    for kind in library_kinds:
        if factory := registry.find_in_library(kind, name):
            return _Match(factory, kind)

    if suggested in likely:
        raise registry.UnknownName(registry.explain_miss(likely[:1], name))
    raise registry.UnknownName(registry.explain_miss(likely or list(KINDS), name))


def _only_kind_with(name: str) -> str | None:
    """The kind that has this name, or None if none has. If several have it, the config must say which it means."""
    kinds = [kind for kind in KINDS if name in registry.names(kind) and not KINDS[kind].deferred]
    if len(kinds) > 1:
        spellings = " or ".join(f"{kind}:{name}" for kind in kinds)
        raise registry.UnknownName(f"{name!r} is ambiguous here; write {spellings}")
    return _first(kinds)


def _first(kinds: list[str]) -> str | None:
    return kinds[0] if kinds else None
