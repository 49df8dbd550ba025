"""What a factory accepts. The signature is the schema, and `**kwargs` is followed to where it goes.

That following reads source, and can be wrong. It gives types, defaults and hints, but the factory has the last word.
"""

import ast
import contextlib
import inspect
import sys
import textwrap
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from inspect import Parameter
from typing import Any

_MAX_FORWARDS = 8
"""How many calls `**kwargs` is followed through."""


@dataclass(frozen=True)
class Signature:
    """The arguments that a factory takes by name."""

    parameters: dict[str, Parameter]
    """Their annotations are resolved. An annotation that is missing or cannot be resolved is `Any`."""
    open: bool = False
    """Whether the factory takes further arguments whose names cannot be known."""
    takes_kwargs: bool = False
    """Whether it may take further arguments, even if its source shows no use for any."""
    forwarded: frozenset[str] = frozenset()
    """The parameters that were found by following `**kwargs`."""
    handles_kwargs: bool = False
    """Whether anything on their way does more with `**kwargs` than to pass them on."""

    @property
    def required(self) -> list[str]:
        return [
            name
            for name, parameter in self.parameters.items()
            if parameter.default is Parameter.empty and parameter.kind is not Parameter.VAR_POSITIONAL
        ]


def signature_of(factory: Callable[..., Any]) -> Signature:
    """The arguments of a class or function, including those that it passes on as `**kwargs`."""
    if isinstance(factory, typing.Hashable):
        return _read_cached(factory)
    return _read(factory)


def call(factory: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call a factory with arguments by name, even where it takes `*layers` or positional-only arguments."""
    parameters = signature_of(factory).parameters
    positional_kinds = (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL)
    unplaced = {name for name in arguments if name in parameters and parameters[name].kind in positional_kinds}
    keywords = dict(arguments)
    positional: list[Any] = []
    # Every parameter up to the last that must go by position goes by position too.
    for name, parameter in parameters.items():
        if not unplaced:
            break
        value = keywords.pop(name, parameter.default)
        if parameter.kind is Parameter.VAR_POSITIONAL:
            positional.extend(value)
        else:
            positional.append(value)
        unplaced.discard(name)
    return factory(*positional, **keywords)


def _read(factory: Any, start: type | None = None, forwards: int = 0) -> Signature:
    """Read a factory's signature.

    Args:
        factory: A class or function.
        start: The class in which to start looking for a constructor, when following `super()`.
        forwards: How many calls `**kwargs` has been followed through so far.
    """
    function = factory
    owner = None
    if isinstance(factory, type):
        function, owner = _constructor(factory, start)
    if function is None:
        return Signature({})
    try:
        declared = _declared_parameters(factory, function, owner)
    except (TypeError, ValueError):
        return Signature({}, open=True)

    original = inspect.unwrap(function.func if isinstance(function, partial) else function)
    namespace = getattr(original, "__globals__", {})
    parameters = {}
    kwargs_name = None
    for parameter in declared:
        if parameter.kind is Parameter.VAR_KEYWORD:
            kwargs_name = parameter.name
        else:
            parameters[parameter.name] = parameter.replace(annotation=_resolve_annotation(parameter, namespace))
    is_decorated = _decorator_takes_kwargs(function)
    if kwargs_name is None:
        return Signature(parameters, takes_kwargs=is_decorated, handles_kwargs=is_decorated)

    beyond = None
    if forwards < _MAX_FORWARDS:
        beyond = _follow_kwargs(original, kwargs_name, factory, owner, forwards)
    if beyond is None:
        return Signature(parameters, open=True)
    forwarded = {name: parameter for name, parameter in beyond.parameters.items() if name not in parameters}
    return Signature(
        parameters | forwarded,
        takes_kwargs=True,
        forwarded=frozenset(forwarded),
        handles_kwargs=is_decorated or beyond.handles_kwargs,
    )


def _decorator_takes_kwargs(function: Callable[..., Any]) -> bool:
    """A decorator shows the signature of the function inside, but may take arguments of its own."""
    if not inspect.isfunction(function) or not hasattr(function, "__wrapped__"):
        return False
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)


_read_cached = lru_cache(maxsize=1024)(_read)


def _constructor(cls: type, start: type | None) -> tuple[Any, type | None]:
    """The method that takes a class's arguments, and the class that defines it. Both are None if it takes none."""
    first = cls.__mro__.index(start or cls)
    for owner in cls.__mro__[first:-1]:
        new = getattr(vars(owner).get("__new__"), "__func__", None)
        # torchmetrics' task wrappers take their arguments in __new__.
        if new and "__init__" not in vars(owner) and new.__code__.co_argcount > 1:
            return new, owner
        if owner.__module__ == "torch.nn.modules.module":
            return None, None  # nn.Module declares *args and **kwargs, then refuses any.
        if "__init__" in vars(owner) and owner.__module__ != "typing":
            return vars(owner)["__init__"], owner
    return None, None


def _declared_parameters(factory: Any, function: Callable[..., Any], owner: type | None) -> list[Parameter]:
    """A function's parameters or, if a class `owner` defines it as a constructor, those after `self`."""
    if owner is None:
        return list(inspect.signature(function).parameters.values())
    if isinstance(getattr(factory, "__signature__", None), inspect.Signature):
        # The class has a generated signature, as a pydantic model has.
        return list(inspect.signature(factory).parameters.values())
    return list(inspect.signature(function).parameters.values())[1:]


def _resolve_annotation(parameter: Parameter, namespace: dict[str, Any]) -> Any:
    """A parameter's annotation as an object, even if it was written as text. For `*layers`, it is a list type."""
    annotation: Any = Any
    if parameter.annotation is not Parameter.empty:
        # Each is resolved alone, because `get_type_hints` gives up on a whole class for one name that it cannot find.
        holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
        with contextlib.suppress(Exception):
            annotation = typing.get_type_hints(holder, namespace, {}, include_extras=True)["value"]
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return list[annotation]  # type: ignore[valid-type]
    return annotation


@dataclass
class _KwargsUses:
    """What a function's source does with its `**kwargs`."""

    forwarding_calls: list[ast.Call] = field(default_factory=list)
    """The calls that pass it on as `**kwargs`."""
    keys: list[ast.expr] = field(default_factory=list)
    """Expressions that may be keys of it, as in `kwargs.pop(key)`, `kwargs[key]` and `helper(kwargs, key)`."""
    refuses_leftovers: bool = False
    """The function has an `if kwargs:` that ends in a `raise`."""
    mentions: int = 0


def _find_uses(source: ast.AST, kwargs_name: str) -> _KwargsUses:
    def is_kwargs(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == kwargs_name

    uses = _KwargsUses()
    for node in ast.walk(source):
        if is_kwargs(node):
            uses.mentions += 1
        elif isinstance(node, ast.Call):
            if any(keyword.arg is None and is_kwargs(keyword.value) for keyword in node.keywords):
                uses.forwarding_calls.append(node)
            elif isinstance(node.func, ast.Attribute) and is_kwargs(node.func.value):
                if node.func.attr in ("pop", "get", "setdefault"):
                    uses.keys += node.args[:1]
            elif any(map(is_kwargs, node.args)):
                uses.keys += node.args
        elif isinstance(node, ast.Subscript) and is_kwargs(node.value):
            uses.keys.append(node.slice)
        elif isinstance(node, ast.If) and is_kwargs(node.test) and isinstance(node.body[-1], ast.Raise):
            uses.refuses_leftovers = True
    uses.keys = [key for key in uses.keys if not is_kwargs(key)]
    return uses


def _follow_kwargs(
    function: Any, kwargs_name: str, factory: Any, owner: type | None, forwards: int
) -> Signature | None:
    """The arguments that a function's `**kwargs` can hold, read from its source. None if they cannot be known."""
    try:
        source = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return None
    uses = _find_uses(source, kwargs_name)
    if not uses.forwarding_calls and not uses.refuses_leftovers:
        return None
    has_computed_keys = any(not isinstance(key, ast.Constant) for key in uses.keys)
    if has_computed_keys and owner:
        return None

    accepted: dict[str, Parameter] = {}
    is_handled = uses.mentions > len(uses.forwarding_calls)
    for forwarding_call in uses.forwarding_calls:
        callee = _callee_signature(forwarding_call.func, function, factory, owner, forwards + 1)
        if callee is None or callee.open:
            return None
        accepted |= _unfilled_parameters(forwarding_call, callee)
        is_handled |= callee.handles_kwargs
    for key in uses.keys:
        if isinstance(key, ast.Constant) and isinstance(key.value, str) and key.value.isidentifier():
            accepted.setdefault(key.value, Parameter(key.value, Parameter.KEYWORD_ONLY, default=None, annotation=Any))
    return Signature(accepted, handles_kwargs=is_handled)


def _callee_signature(
    callee: ast.expr, caller: Any, factory: Any, owner: type | None, forwards: int
) -> Signature | None:
    """The signature of what an expression in the source of `caller` names. None if that cannot be known."""
    name = ast.unparse(callee)
    if owner and name.startswith("super(") and name.endswith(".__init__"):
        parent = factory.__mro__[factory.__mro__.index(owner) + 1]
        return _read(factory, parent, forwards)
    variable, *attributes = name.split(".")
    if variable in caller.__code__.co_varnames:
        return None  # A local variable has a value only during a call.
    module = sys.modules.get(caller.__module__, sys)
    target = vars(module).get(variable)
    for attribute in attributes:
        target = getattr(target, attribute, None)
    return _read(target, forwards=forwards) if callable(target) else None


def _unfilled_parameters(forwarding_call: ast.Call, callee: Signature) -> dict[str, Parameter]:
    """The callee's parameters that a call leaves to its `**kwargs`."""
    positional_count = sum(not isinstance(argument, ast.Starred) for argument in forwarding_call.args)
    filled = {keyword.arg for keyword in forwarding_call.keywords}
    filled.update(list(callee.parameters)[:positional_count])
    unfilled = {}
    for name, parameter in callee.parameters.items():
        if name not in filled and parameter.kind is not Parameter.VAR_POSITIONAL:
            # The caller may supply it in a way that cannot be seen, so it is never required.
            unfilled[name] = parameter.replace(default=None) if name in callee.required else parameter
    return unfilled
