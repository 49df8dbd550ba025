"""What a user's optimizer keeps outside its `state_dict`: counters, copies of the weights and wrapped optimizers."""

import copy
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from segue._utils import randomness
from segue._utils.digests import digest
from segue.protocols import State

_COVERED = ("state", "param_groups", "defaults")


class ExtraState:
    def __init__(self, optimizer: torch.optim.Optimizer, parameters: list[nn.Parameter]) -> None:
        self._optimizer = optimizer
        self._parameters = parameters
        self._as_built = copy.deepcopy(self._attributes())

    def state_dict(self) -> State:
        """An attribute that is as its constructor left it is a setting, and the config decides it."""
        changed = {
            name: saved
            for name, saved in self._attributes().items()
            if name not in self._as_built or digest(saved) != digest(self._as_built[name])
        }
        wrapped = {name: inner.state_dict()["state"] for name, inner in self._wrapped_optimizers().items()}
        return {"attributes": changed, "wrapped": wrapped} if changed or wrapped else {}

    def load_state_dict(self, state: State) -> None:
        self._set_attributes(state.get("attributes", {}))
        for name, inner in self._wrapped_optimizers().items():
            if name in state.get("wrapped", {}):
                groups = inner.param_groups  # The wrapper may share them, and loading would replace them.
                inner.load_state_dict(inner.state_dict() | {"state": state["wrapped"][name]})
                inner.param_groups = groups

    def reset(self) -> None:
        self._set_attributes(self._as_built)
        for inner in self._wrapped_optimizers().values():
            inner.state.clear()

    def _attributes(self) -> dict[str, tuple[str, Any]]:
        """Those that a checkpoint can hold, each with the form in which it is saved."""
        numbers = {id(parameter): number for number, parameter in enumerate(self._parameters)}
        attributes: dict[str, tuple[str, Any]] = {}
        for name, value in vars(self._optimizer).items():
            if name in _COVERED:
                continue
            if randomness.is_own_generator(value):
                attributes[name] = "generator", randomness.state_of(value)
            elif isinstance(value, dict) and all(id(key) in numbers for key in value):
                by_number = {numbers[id(key)]: item for key, item in value.items()}
                if _is_plain(by_number):
                    attributes[name] = "by_parameter", by_number
            elif _is_plain(value):
                attributes[name] = "plain", value
        return attributes

    def _set_attributes(self, attributes: dict[str, tuple[str, Any]]) -> None:
        present = vars(self._optimizer)
        for name, (form, saved) in copy.deepcopy(attributes).items():
            if form == "plain":
                present[name] = saved
            elif form == "by_parameter":
                present.setdefault(name, {}).clear()
                present[name].update({self._parameters[number]: item for number, item in saved.items()})
            elif name in present:
                randomness.set_state(present[name], saved)

    def _wrapped_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        shared_state = getattr(self._optimizer, "state", None)
        return {
            name: value
            for name, value in vars(self._optimizer).items()
            if isinstance(value, torch.optim.Optimizer) and value.state is not shared_state
        }


def _is_plain(value: Any) -> bool:
    """Made of numbers, arrays and tensors that are not the model's, in sequences and mappings by name or number."""
    if type(value) is dict:
        return all(isinstance(key, str | int) and _is_plain(item) for key, item in value.items())
    if type(value) in (list, tuple, deque):
        return all(map(_is_plain, value))
    if isinstance(value, Tensor):
        return value.is_leaf and not isinstance(value, nn.Parameter)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return value is None or type(value) in (bool, int, float)
