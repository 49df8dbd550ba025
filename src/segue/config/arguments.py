"""Checking a component's arguments against its factory's signature: which are unknown, missing or Segue's to pass."""

import contextlib
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any

from segue.config.annotations import convert
from segue.config.catalog import KINDS
from segue.config.nodes import KeyPath, Node, Problems
from segue.config.signatures import Signature, signature_of
from segue.config.spec import Component, Spec
from segue.errors import nearest, suggest

INFERRED = ("num_classes", "input_shape", "in_channels")
"""Arguments that default to what the training data says, in every factory outside the datasets."""

_ENGINE_KEYS: dict[str | None, dict[str, Any]] = {
    "task": {"loss_weights": dict[str, float | Annotated[Any, Component("schedule")]]}
}
"""For each kind, the keys that the engine reads and the factory need not take, with their annotations."""

CheckValue = Callable[[Node, Any, KeyPath, str | None], Any]
"""`Checker.check`, which takes a node, its annotation, its key path and the argument's name."""


def is_inferred(name: str, spec: Spec) -> bool:
    """Whether this argument of the spec comes from the training data, if the config leaves it out."""
    if spec.kind and name in KINDS[spec.kind].injected:
        return False
    if name == "in_channels":
        # Inner layers have this argument too, and their input is not the data.
        return spec.path == ("task", "model")
    in_data = spec.path[:1] == ("data",) or spec.path[:2] == ("federation", "clients")
    in_dataset = in_data and {"metrics", "visualizers", "batch_transforms"}.isdisjoint(spec.path)
    return name in INFERRED and not in_dataset


class ArgumentChecker:
    """Fills specs with their checked arguments.

    Args:
        problems: Collects what is wrong.
        complete: Whether a missing argument is a problem.
        check_value: Checks each argument's value, which may hold further components.
    """

    def __init__(self, problems: Problems, complete: bool, check_value: CheckValue) -> None:
        self.problems = problems
        self.complete = complete
        self.check_value = check_value

    def fill(self, spec: Spec, node: Node) -> Spec:
        """Check the mapping of arguments in `node`, put them into the spec, and return the spec."""
        signature = signature_of(spec.receiver)
        injected = _injected_arguments(spec, signature)
        written = {}
        for key, child in node.value.items():
            if key in injected:
                self.problems.add(child.origin, spec.path, f"{key!r} is passed to {_label(spec)} by Segue; remove it")
            else:
                written[key] = child
        self._take_engine_keys(spec, signature, written)

        parameters = {name: parameter for name, parameter in signature.parameters.items() if name not in injected}
        for key, child in written.items():
            goes_into_kwargs = signature.open and isinstance(key, str)
            if key not in parameters and not goes_into_kwargs:
                message = f"unknown argument {key!r} for {_label(spec)}.{suggest(key, parameters)}"
                self.problems.add(child.origin, spec.path, message)
        for key, child in written.items():
            if key in parameters or signature.open:
                spec.arguments[key] = self._check_argument(child, parameters.get(key), (*spec.path, key))

        required = Signature(parameters).required
        unfilled = [name for name in required if name not in written and not is_inferred(name, spec)]
        call_arguments = _call_arguments(spec, signature, unfilled)
        if call_arguments:
            spec.bound = True
            # Segue also passes `rows` to a function that asks for it.
            unfilled = [name for name in unfilled if name not in call_arguments and name != "rows"]
        misspelt = [str(key) for key in written if key not in parameters]
        self._report_missing(spec, unfilled, misspelt)
        return spec

    def _take_engine_keys(self, spec: Spec, signature: Signature, written: dict[Any, Node]) -> None:
        """Move the engine's keys from `written` to the spec's extras, unless the factory takes them itself."""
        for key, annotation in _ENGINE_KEYS.get(spec.kind, {}).items():
            if key in written and key not in signature.parameters:
                child = written.pop(key)
                if child.value is not None:
                    spec.extras[key] = self.check_value(child, annotation, (*spec.path, key), None)

    def _check_argument(self, node: Node, parameter: Parameter | None, path: KeyPath) -> Any:
        """`parameter` is None for an argument that goes into `**kwargs`."""
        annotation = parameter.annotation if parameter else Any
        default = parameter.default if parameter else Parameter.empty
        if node.value is None and default is None:
            return None
        if annotation is Any and isinstance(node.value, str) and isinstance(default, int | float):
            # Without an annotation, the default shows that "no" or "0.1" is not meant as text.
            likely_types = [bool] if isinstance(default, bool) else [type(default), float]
            for likely_type in likely_types:
                with contextlib.suppress(TypeError):
                    return convert(node.value, likely_type)
        checked = self.check_value(node, annotation, path, str(path[-1]))
        if isinstance(default, tuple) and isinstance(checked, list):
            return tuple(checked)
        return checked

    def _report_missing(self, spec: Spec, missing: list[str], misspelt: list[str]) -> None:
        """An argument that seems only to be misspelt has been reported as unknown, and is not reported again."""
        if "optimizer" in missing and spec.kind == "schedule":
            reason = "a schedule is a function of progress, so torch's schedulers do not apply"
            self.problems.add(spec.origin, spec.path, f"{reason}; `segue list schedule` names their counterparts")
            return
        if not self.complete or spec.partial:
            return
        for name in missing:
            if not nearest(name, misspelt):
                self.problems.add(spec.origin, spec.path, f"missing argument {name!r} for {_label(spec)}")


def _label(spec: Spec) -> str:
    return spec.name or spec.factory.__name__


def _injected_arguments(spec: Spec, signature: Signature) -> list[str]:
    """The arguments that Segue passes when it builds the spec, and that a config therefore cannot set."""
    if spec.kind not in KINDS or spec.partial:
        return []
    if spec.kind == "optimizer" and signature.parameters:
        # An optimizer takes the model's parameters first, whatever it calls them.
        return list(signature.parameters)[:1]
    return list(KINDS[spec.kind].injected)


def _call_arguments(spec: Spec, signature: Signature, unfilled: list[str]) -> list[str]:
    """For a function that is itself the component, the leading arguments that Segue calls it with.

    A loss function, say, is one that leaves its first two arguments unfilled. For a factory, the list is empty.
    """
    if spec.kind not in KINDS or isinstance(spec.factory, type) or spec.partial:
        return []
    count = KINDS[spec.kind].called_with
    leading = list(signature.parameters)[:count]
    if len(leading) == count and unfilled[:count] == leading:
        return leading
    return []
