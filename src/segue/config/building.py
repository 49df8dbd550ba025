"""Specs into objects."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from segue._utils.seeds import derive
from segue.config.catalog import KINDS
from segue.config.nodes import KeyPath, dotted
from segue.config.signatures import call, signature_of
from segue.config.spec import AsIs, Spec
from segue.errors import ConfigError, describe


class Builder:
    """Seeds each constructor by its key path, so that adding one component does not change another's weights."""

    def __init__(
        self, seed: int, reseed: Callable[[int], None], copy_live: Callable[[Any], bool] | None = None
    ) -> None:
        self.seed, self.reseed, self.copy_live = seed, reseed, copy_live
        self.built: dict[KeyPath, Any] = {}
        self._copies: dict[int, Any] = {}

    def build(self, value: Any, **injected: Any) -> Any:
        """`injected` arguments reach the outermost factory, if it names them."""
        if isinstance(value, Spec):
            if value.kind and KINDS[value.kind].deferred:
                return lambda **known: self._construct(value, known)
            return self._construct(value, injected)
        if isinstance(value, AsIs):
            if value.live and self.copy_live and self.copy_live(value.value):
                return copy.deepcopy(value.value, self._copies)
            return (
                copy.deepcopy(value.value) if isinstance(value.value, dict | list) and not value.live else value.value
            )
        if isinstance(value, dict):
            return {key: self.build(child) for key, child in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self.build(child) for child in value)
        return value

    def _construct(self, spec: Spec, injected: dict[str, Any]) -> Any:
        arguments = self.build(spec.arguments)
        named = signature_of(spec.receiver).parameters
        arguments = {name: value for name, value in injected.items() if name in named} | arguments
        self.reseed(derive(self.seed, "build", dotted(spec.path)))
        try:
            if spec.partial or spec.bound:
                product: Any = partial(spec.factory, **arguments)
            elif spec.config_class:
                product = spec.factory(call(spec.config_class, arguments))
            else:
                product = call(spec.factory, arguments)
        except ConfigError:
            raise  # From a deferred part, with its own place.
        except Exception as error:
            label = spec.name or spec.factory.__name__
            raise ConfigError(spec.origin.problem(spec.path, f"building {label} failed: {describe(error)}")) from error
        self.built[spec.path] = product
        return product
