"""Checks a tree against annotations, and every spec in it against its factory, before anything is built."""

import dataclasses
import inspect
import os
import re
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path, PurePath
from typing import Annotated, Any, get_args

from segue.config import annotations as hints
from segue.config import registry
from segue.config.catalog import KINDS
from segue.config.nodes import Broken, KeyPath, Node, Opaque, Problems, from_python
from segue.config.reading import scalar
from segue.config.signatures import Signature, signature_of
from segue.config.spec import AsIs, Component, Section, Spec, qualified_name, walk
from segue.errors import describe, nearest, suggest

INFERRED = ("num_classes", "input_shape", "in_channels")
"""Arguments that default to what the training data says, in every factory outside the datasets."""

_ENGINE_KEYS: dict[str | None, dict[str, Any]] = {
    "task": {"loss_weights": dict[str, float | Annotated[Any, Component("schedule")]]}
}
_PLAIN = (str, int, float, bool, type(None), PurePath)
_HOME = re.compile(r"~[\w.-]*/")


def is_inferred(name: str, spec: Spec) -> bool:
    in_data = spec.path[:1] == ("data",) or spec.path[:2] == ("federation", "clients")
    in_dataset = in_data and not {"metrics", "visualizers", "batch_transforms"} & set(spec.path)
    if spec.kind and name in KINDS[spec.kind].injected:
        return False
    if name == "in_channels":
        # Inner layers have this argument too, and their input is not the data.
        return spec.path == ("task", "model")
    return name in INFERRED and not in_dataset


class Checker:
    """Each method returns the checked value, or `Broken` after adding to `problems`."""

    def __init__(self, problems: Problems, complete: bool = True) -> None:
        self.problems = problems
        self.complete = complete

    def check(self, node: Node, annotation: Any, path: KeyPath, argument: str | None = None) -> Any:
        value, options = node.value, hints.options(annotation)
        if value is Broken:
            return Broken
        if isinstance(value, dict):
            return self.mapping(node, options, path, argument)
        if isinstance(value, list):
            return self.sequence(node, options, path, argument)
        if isinstance(value, _PLAIN):
            return self.scalar(node, options, path, argument)
        return self.live(node, options, path, argument)

    def mismatch(self, node: Node, options: list[Any], path: KeyPath) -> Any:
        wanted = " or ".join(dict.fromkeys(map(hints.in_words, options)))
        found = (
            "a mapping"
            if isinstance(node.value, dict)
            else "a list"
            if isinstance(node.value, list)
            else repr(node.value)[:80]
        )
        hint = ""
        if isinstance(node.value, str) and not any(map(hints.is_data, [o for o in options if o is not type(None)])):
            is_list = any(map(hints.is_list, options))
            hint = (
                f". Write [{node.value.strip('()')}]"
                if is_list
                else ". To pass an object, write {_ref_: its.import.path}"
            )
        elif node.value is None and Path in options:
            hint = ". A lone ~ is null; the home folder is ~/"
        elif isinstance(node.value, bool) and str in options:
            hint = ". Text that reads as true or false goes in quotes"
        return self.problems.add(node.origin, path, f"expected {wanted}, not {found}{hint}")

    def scalar(self, node: Node, options: list[Any], path: KeyPath, argument: str | None) -> Any:
        value = _at_home(node.value, Path in options)
        if any(hints.admits_anything(option) or option is type(value) for option in options):
            return value
        if value is None:
            return self.mismatch(node, options, path)
        reasons = []
        typed = scalar(value.strip()) if isinstance(value, str) and value.strip() else value
        takes_numbers = any(hints.class_of(option) in (int, float) for option in options)
        # The value's own type comes first, so that 1.0 is a share and 1 a count. Text is the last resort.
        for option in sorted(options, key=lambda option: (hints.class_of(option) is not type(typed), option is str)):
            as_written = node.digits and hints.class_of(option) in (str, Path) and not takes_numbers
            for candidate in (node.digits,) if as_written else (value, typed):
                try:
                    if option is not type(None) and not hints.kinds_of(option, argument):
                        return hints.convert(candidate, option)
                except ValueError as error:
                    reasons.append(str(error))
                except TypeError:
                    pass
        if isinstance(value, str) and any(hints.kinds_of(option, argument) for option in options):
            return self.component(Node({"type": node}, node.origin), options, path, argument)
        if reasons:
            return self.problems.add(node.origin, path, reasons[0])
        return self.other_form(node, options, path, argument)

    def other_form(self, node: Node, options: list[Any], path: KeyPath, argument: str | None) -> Any:
        """A value that stands for something larger: a section, a tensor, or a list of one."""
        for option in options:
            cls = hints.class_of(option)
            if hints.is_record(option) and (shorthand := getattr(cls, "shorthand", None)):
                return self.section(Node({shorthand: node}, node.origin), cls, path)
            if qualified_name(cls) == "torch.Tensor" and not isinstance(node.value, str):
                return self.tensor(node, path)
            if isinstance(node.value, str) and option == list[str]:
                return [self.check(node, str, path, argument)]
        return self.mismatch(node, options, path)

    def tensor(self, node: Node, path: KeyPath) -> Any:
        torch = registry.import_object("torch")
        try:
            return AsIs(torch.tensor(node.plain(), dtype=torch.get_default_dtype()), node.plain())
        except (TypeError, ValueError, OverflowError) as error:
            return self.problems.add(node.origin, path, f"expected numbers for a tensor: {error}")

    def sequence(self, node: Node, options: list[Any], path: KeyPath, argument: str | None) -> Any:
        lists = [option for option in options if hints.is_list(option) or hints.admits_anything(option)]
        if not lists:
            return self.other_form(node, options, path, argument)

        def attempt(option: Any) -> Any:
            cls, inner = hints.class_of(option), get_args(hints.bare(option))
            fixed = cls is tuple and inner and inner[-1] is not Ellipsis
            if fixed and len(inner) != len(node.value):
                return self.problems.add(node.origin, path, f"expected {len(inner)} items, not {len(node.value)}")
            items = [
                self.check(item, inner[index if fixed else 0] if inner else Any, (*path, index), argument)
                for index, item in enumerate(node.value)
            ]
            if cls in (set, frozenset) and all(isinstance(item, _PLAIN) for item in items):
                return AsIs(cls(items), items)
            return tuple(items) if cls is tuple else items

        return self.first_that_fits(lists, attempt)

    def mapping(self, node: Node, options: list[Any], path: KeyPath, argument: str | None) -> Any:
        for key in ("_raw_", "_ref_"):
            if key in node.value:
                if len(node.value) > 1:
                    return self.problems.add(node.origin, path, f"{key} stands alone in its mapping")
                content = node.value[key].plain()
                found = content if key == "_raw_" else self.imported(node, path, registry.import_object, str(content))
                if isinstance(found, _PLAIN) and key == "_raw_":
                    return found
                return Broken if found is Broken else AsIs(found, {key: content})
        records = [hints.class_of(option) for option in options if hints.is_record(option)]
        if records and issubclass(records[0], Section):
            return self.section(node, records[0], path)
        mappings = [option for option in options if hints.is_mapping(option) or hints.admits_anything(option)]
        if "type" in node.value:
            if all(option is type(None) or hints.is_mapping_of_parts(option, argument) for option in options):
                return self.problems.add(node.origin, path, "each entry here needs a name, as in `name: {type: ...}`")
            if all(map(hints.is_data, options)):
                return self.mismatch(node, options, path)
            return self.component(node, options, path, argument)
        if records:
            return self.arguments(node, Spec(None, records[0], None, {}, path, node.origin))
        if mappings:
            return self.first_that_fits(mappings, lambda option: self.entries(node, option, path, argument))
        if any(hints.kinds_of(option, argument) for option in options):
            typo = next((key for key in node.value if nearest(key, ["type"])), None)
            hint = f" Is {typo!r} meant to be it?" if typo else ""
            return self.problems.add(node.origin, path, f"a component needs a `type`.{hint}")
        return self.mismatch(node, options, path)

    def entries(self, node: Node, option: Any, path: KeyPath, argument: str | None) -> dict[Any, Any]:
        key_type, value_type = get_args(hints.bare(option)) if len(get_args(hints.bare(option))) == 2 else (Any, Any)
        # `null` removes a named thing, and is a value among plain data.
        keeps_null = type(None) in hints.options(value_type) or (
            value_type is Any and not hints.kind_of_argument(argument)
        )
        return {
            self.check(Node(key, child.origin), key_type, path): self.check(child, value_type, (*path, key), argument)
            for key, child in node.value.items()
            if child.value is not None or keeps_null
        }

    def first_that_fits(self, options: list[Any], attempt: Callable[[Any], Any]) -> Any:
        found, start = self.problems.found, len(self.problems.found)
        first: list[str] = []
        for option in options:
            result = attempt(option)
            if len(found) == start:
                return result
            first, found[start:] = first or found[start:], []
        found += first
        return Broken

    def live(self, node: Node, options: list[Any], path: KeyPath, argument: str | None) -> Any:
        value = node.value.value if isinstance(node.value, Opaque) else node.value
        kinds = [kind for option in options for kind in hints.kinds_of(option, argument)]
        if getattr(value, "shape", None) == () and type(value).__module__ == "numpy":
            return self.scalar(Node(value.item(), node.origin), options, path, argument)
        if isinstance(value, range):
            value = [Node(item, node.origin) for item in value]
            return self.sequence(Node(value, node.origin), options, path, argument)
        if kinds and (isinstance(value, type) or inspect.isfunction(value)):
            return self.component(Node({"type": node}, node.origin), options, path, argument)
        if dataclasses.is_dataclass(value) and any(registry.find(kind, type(value)) for kind in kinds):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
            return self.component(from_python({"type": type(value), **fields}, node.origin), options, path, argument)
        if all(hints.is_data(option) or hints.is_record(option) for option in options) and not any(
            isinstance(value, hints.class_of(option)) for option in options if hints.is_record(option)
        ):
            return self.mismatch(node, options, path)
        if kinds == ["optimizer"] and not callable(value):
            return self.problems.add(node.origin, path, "Segue builds the optimizer; pass its class or a partial of it")
        return AsIs(value, f"<live {qualified_name(value)}>", live=True)

    def section(self, node: Node, cls: Any, path: KeyPath) -> Any:
        parameters = dict(signature_of(cls).parameters)
        others = parameters.pop(cls.others) if cls.others else None
        given = {key: child for key, child in node.value.items() if child.value is not None or key not in parameters}
        if cls.shorthand and "type" in given:  # Merging takes a lone name for a component's.
            given = {cls.shorthand: given.pop("type"), **given}
        start = len(self.problems.found)
        values: dict[str, Any] = {}
        if others:
            rest = Node({key: given.pop(key) for key in list(given) if key not in parameters}, node.origin)
            values[others.name] = self.entries(rest, others.annotation, path, None)
        self.refuse_unknown(given, Signature(parameters), path, "key", "")
        for key, child in given.items():
            if key in parameters:
                values[key] = self.check(child, parameters[key].annotation, (*path, key), key)
        for name in Signature(parameters).required:
            if name not in values:
                values[name] = Broken
                if self.complete and not nearest(name, [str(key) for key in given if key not in parameters]):
                    self.problems.add(node.origin, path, f"missing key {name!r}")
        section = cls(**values)
        section.written = tuple(key for key in given if key in parameters)
        inside = (each for value in values.values() for _, each in walk(value))
        if self.complete and len(self.problems.found) == start and not any(each is Broken for each in inside):
            for key, reason in section.conflicts():
                where = tuple(key.split("."))
                self.problems.add(node.nearest_origin(where), (*path, *where), reason)
        return section

    def component(self, node: Node, options: list[Any], path: KeyPath, argument: str | None) -> Any:
        named = node.value["type"]
        expected = list(dict.fromkeys(kind for option in options for kind in hints.kinds_of(option, argument)))
        if named.value is Broken:
            return Broken
        if isinstance(named.value, str):
            found = self.imported(named, path, lambda name: _find(name, expected, argument), named.value)
        elif callable(named.value):
            found = named.value, next(iter(expected), None)
        else:
            found = self.problems.add(named.origin, path, f"`type` is a component's name, not {named.plain()!r}")
        if found is Broken:
            return Broken
        factory, kind = found
        if not callable(factory):
            return self.problems.add(named.origin, path, f"{named.value} cannot be called; pass it with _ref_")
        name = named.value if isinstance(named.value, str) else qualified_name(factory)
        spec = Spec(name, factory, kind, {}, path, named.origin)
        if kind and isinstance(factory, type) and (dispatched := registry.find(kind, factory)):
            spec.factory, spec.config_class = dispatched, factory
        if "_partial_" in node.value:
            spec.partial = self.check(node.value["_partial_"], bool, (*path, "_partial_")) is True
        return self.arguments(node.without("type", "_partial_"), spec)

    def imported(self, node: Node, path: KeyPath, find: Callable[[str], Any], name: str) -> Any:
        try:
            return find(name)
        except registry.UnknownName as error:
            return self.problems.add(node.origin, path, str(error))
        except Exception as error:
            return self.problems.add(node.origin, path, f"importing {name} failed: {describe(error)}")

    def arguments(self, node: Node, spec: Spec) -> Spec:
        signature, kind = signature_of(spec.receiver), KINDS.get(spec.kind or "")
        label = spec.name or spec.factory.__name__
        injected = list(kind.injected) if kind and not spec.partial else []
        if spec.kind == "optimizer" and injected and signature.parameters:
            injected = [next(iter(signature.parameters))]
        given = dict(node.value)
        for key in [key for key in given if key in injected]:
            self.problems.add(given.pop(key).origin, spec.path, f"{key!r} is passed to {label} by Segue; remove it")
        for key, annotation in _ENGINE_KEYS.get(spec.kind, {}).items():
            if key in given and key not in signature.parameters and (child := given.pop(key)).value is not None:
                spec.extras[key] = self.check(child, annotation, (*spec.path, key))
        offered = Signature({k: v for k, v in signature.parameters.items() if k not in injected}, signature.open)
        self.refuse_unknown(given, offered, spec.path, "argument", f" for {label}")
        for key, child in given.items():
            if key in signature.parameters or signature.open:
                spec.arguments[key] = self.argument(child, signature.parameters.get(key), (*spec.path, key))
        unfilled = [name for name in offered.required if name not in given and not is_inferred(name, spec)]
        if kind and kind.called_with and not isinstance(spec.factory, type) and not spec.partial:
            leading = list(signature.parameters)[: kind.called_with]
            spec.bound = len(leading) == kind.called_with and unfilled[: kind.called_with] == leading
            unfilled = unfilled[kind.called_with :] if spec.bound else unfilled
            unfilled = [name for name in unfilled if not (spec.bound and name == "rows")]
        if "optimizer" in unfilled and spec.kind == "schedule":
            reason = "a schedule is a function of progress, so torch's schedulers do not apply"
            self.problems.add(spec.origin, spec.path, f"{reason}; `segue list schedule` names their counterparts")
            return spec
        misspelt = [str(key) for key in given if key not in signature.parameters]
        for name in unfilled:
            if self.complete and not spec.partial and not nearest(name, misspelt):
                self.problems.add(spec.origin, spec.path, f"missing argument {name!r} for {label}")
        return spec

    def argument(self, node: Node, parameter: Parameter | None, path: KeyPath) -> Any:
        annotation, default = (parameter.annotation, parameter.default) if parameter else (Any, Parameter.empty)
        if node.value is None and default is None:
            return None
        if annotation is Any and isinstance(node.value, str) and isinstance(default, int | float):
            # Without an annotation, the default shows that "no" or "0.1" is not meant as text.
            for likely in (bool,) if isinstance(default, bool) else (type(default), float):
                try:
                    return hints.convert(node.value, likely)
                except TypeError:
                    pass
        checked = self.check(node, annotation, path, str(path[-1]))
        return tuple(checked) if isinstance(default, tuple) and isinstance(checked, list) else checked

    def refuse_unknown(self, given: dict[Any, Node], signature: Signature, path: KeyPath, noun: str, of: str) -> None:
        for key, child in given.items():
            if key not in signature.parameters and not (signature.open and isinstance(key, str)):
                self.problems.add(
                    child.origin, path, f"unknown {noun} {key!r}{of}.{suggest(key, signature.parameters)}"
                )


def _at_home(value: Any, is_path: bool) -> Any:
    """Expands `~`. In text that may be no path, only with a slash after it."""
    if isinstance(value, Path):
        return Path(os.path.expanduser(value))
    if isinstance(value, str) and (_HOME.match(value) or (is_path and value == "~")):
        return os.path.expanduser(value)
    return value


def _find(name: str, expected: list[str], argument: str | None) -> tuple[Any, str | None]:
    """A name's factory and kind. Where nothing says which kind is meant, any will do if only one has the name."""
    if name.partition(":")[0] in KINDS and ":" in name:
        kind, _, name = name.partition(":")
        return registry.lookup(kind, name), kind
    hinted = hints.kind_of_argument(argument)
    likely = expected or ([hinted] if hinted else [])
    for kind in likely:
        if found := registry.find(kind, name):
            return found, kind
    if not expected and (
        kinds := [kind for kind in KINDS if name in registry.names(kind) and not KINDS[kind].deferred]
    ):
        if len(kinds) > 1:
            raise registry.UnknownName(f"{name!r} is ambiguous here; write {' or '.join(f'{k}:{name}' for k in kinds)}")
        return registry.find(kinds[0], name), kinds[0]
    if "." in name:
        return registry.import_object(name), next(iter(likely), None)
    for kind in expected or [*likely, *KINDS]:
        if found := registry.find_in_library(kind, name):
            return found, kind
    raise registry.UnknownName(registry.explain_miss(likely[:1] if hinted in likely else likely or list(KINDS), name))
