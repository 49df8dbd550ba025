"""What a factory accepts. The signature is the schema, and `**kwargs` is followed to where it goes."""

import ast
import inspect
import sys
import textwrap
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from inspect import Parameter
from typing import Any

_MAX_FORWARDS = 8


@dataclass(frozen=True)
class Signature:
    parameters: dict[str, Parameter]
    """With annotations resolved; one that cannot be is `Any`."""
    open: bool = False
    """Whether it takes names beyond these that cannot be known."""

    @property
    def required(self) -> list[str]:
        return [
            name
            for name, parameter in self.parameters.items()
            if parameter.default is Parameter.empty and parameter.kind is not Parameter.VAR_POSITIONAL
        ]


def signature_of(factory: Callable[..., Any]) -> Signature:
    return _cached(factory) if isinstance(factory, typing.Hashable) else _read(factory)


def call(factory: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call by name, even where the factory takes `*layers` or positional-only arguments."""
    parameters = signature_of(factory).parameters
    by_position = (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL)
    given = [name for name in arguments if name in parameters and parameters[name].kind in by_position]
    if not given:
        return factory(**arguments)
    named = dict(arguments)
    positional: list[Any] = []
    for name, parameter in parameters.items():
        value = named.pop(name, parameter.default)
        positional += value if parameter.kind is Parameter.VAR_POSITIONAL else [value]
        given = [other for other in given if other != name]
        if not given:
            break
    return factory(*positional, **named)


def _read(factory: Any, owner: type | None = None, forwards: int = 0) -> Signature:
    """`owner` is the class in which to start looking for a constructor, when following `super()`."""
    function, owner = _constructor(factory, owner) if isinstance(factory, type) else (factory, None)
    if function is None:
        return Signature({})
    try:
        generated = owner is not None and isinstance(getattr(factory, "__signature__", None), inspect.Signature)
        found = list(inspect.signature(factory if generated else function).parameters.values())
    except (TypeError, ValueError):
        return Signature({}, open=True)
    found = found[1:] if owner and not generated else found
    home = inspect.unwrap(function.func if isinstance(function, partial) else function)
    namespace = getattr(home, "__globals__", {})
    parameters = {
        each.name: each.replace(annotation=_resolve(each, namespace))
        for each in found
        if each.kind is not Parameter.VAR_KEYWORD
    }
    rest = next((each.name for each in found if each.kind is Parameter.VAR_KEYWORD), None)
    if rest is None:
        return Signature(parameters)
    beyond = _follow(home, rest, factory, owner, forwards) if forwards < _MAX_FORWARDS else None
    if beyond is None:
        return Signature(parameters, open=True)
    extra = {name: each for name, each in beyond.parameters.items() if name not in parameters}
    return Signature(parameters | extra, beyond.open)


_cached = lru_cache(maxsize=1024)(_read)


def _constructor(cls: type, start: type | None) -> tuple[Any, type | None]:
    lineage = cls.__mro__[cls.__mro__.index(start or cls) : -1]
    for owner in lineage:
        new = getattr(vars(owner).get("__new__"), "__func__", None)
        # torchmetrics' task wrappers take their arguments in __new__.
        if new and "__init__" not in vars(owner) and new.__code__.co_argcount > 1:
            return new, owner
        if owner.__module__ == "torch.nn.modules.module":
            return None, None  # It declares *args and **kwargs, then refuses any.
        if "__init__" in vars(owner) and owner.__module__ != "typing":
            return vars(owner)["__init__"], owner
    return None, None


def _resolve(parameter: Parameter, namespace: dict[str, Any]) -> Any:
    """One at a time, because `get_type_hints` gives up on a whole class for one name that it cannot find."""
    annotation = parameter.annotation
    if annotation is not Parameter.empty:
        holder = type("Holder", (), {"__annotations__": {"it": annotation}})
        try:
            annotation = typing.get_type_hints(holder, namespace, {}, include_extras=True)["it"]
        except Exception:
            annotation = Parameter.empty
    annotation = Any if annotation is Parameter.empty else annotation
    return list[annotation] if parameter.kind is Parameter.VAR_POSITIONAL else annotation  # type: ignore[valid-type]


def _follow(function: Any, rest: str, cls: Any, owner: type | None, forwards: int) -> Signature | None:
    """What a function's `**rest` can hold, read from its source. None if that cannot be known."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return None

    def is_rest(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == rest

    taken: list[ast.AST] = []
    forwarding: list[ast.Call] = []
    refuses_leftovers = False
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            if any(keyword.arg is None and is_rest(keyword.value) for keyword in node.keywords):
                forwarding.append(node)
            elif isinstance(node.func, ast.Attribute) and is_rest(node.func.value):
                taken += node.args[:1] if node.func.attr in ("pop", "get", "setdefault") else []
            elif any(map(is_rest, node.args)):
                taken += node.args
        elif isinstance(node, ast.Subscript) and is_rest(node.value):
            taken.append(node.slice)
        elif isinstance(node, ast.If) and is_rest(node.test):
            refuses_leftovers |= isinstance(node.body[-1], ast.Raise)
    if not forwarding and not refuses_leftovers:
        return None
    if any(not isinstance(node, ast.Constant) and not is_rest(node) for node in taken) and owner:
        return None  # It takes names that are computed.

    accepted: dict[str, Parameter] = {}
    for site in forwarding:
        target = _target(site.func, function, cls, owner, forwards + 1)
        if target is None or target.open:
            return None
        filled = {keyword.arg for keyword in site.keywords}
        filled |= set(list(target.parameters)[: sum(not isinstance(each, ast.Starred) for each in site.args)])
        for name, parameter in target.parameters.items():
            if name not in filled and parameter.kind is not Parameter.VAR_POSITIONAL:
                # The function may supply it in a way that cannot be seen, so it is never required.
                accepted[name] = parameter.replace(default=None) if name in target.required else parameter
    for node in taken:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
            accepted.setdefault(node.value, Parameter(node.value, Parameter.KEYWORD_ONLY, default=None, annotation=Any))
    return Signature(accepted)


def _target(callee: ast.expr, function: Any, cls: Any, owner: type | None, forwards: int) -> Signature | None:
    name = ast.unparse(callee)
    if owner and name.startswith("super(") and name.endswith(".__init__"):
        return _read(cls, cls.__mro__[cls.__mro__.index(owner) + 1], forwards)
    first, *attributes = name.split(".")
    if first in function.__code__.co_varnames:
        return None
    found = vars(sys.modules.get(function.__module__, sys)).get(first)
    for attribute in attributes:
        found = getattr(found, attribute, None)
    return _read(found, forwards=forwards) if callable(found) else None
