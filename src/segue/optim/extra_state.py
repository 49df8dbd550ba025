"""What a user's optimizer keeps outside its `state_dict`: counters, copies of the weights and wrapped optimizers."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from segue._utils import trees
from segue._utils.digests import digest
from segue.protocols import State

_COVERED = ("state", "param_groups", "defaults")


class ExtraState:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._as_built = copy.deepcopy(self._plain_attributes())

    def state_dict(self) -> State:
        """An attribute that is as its constructor left it is a setting, and the config decides it."""
        changed = {
            name: value
            for name, value in self._plain_attributes().items()
            if name not in self._as_built or digest(value) != digest(self._as_built[name])
        }
        wrapped = {name: inner.state_dict()["state"] for name, inner in self._wrapped_optimizers().items()}
        return {"attributes": changed, "wrapped": wrapped} if changed or wrapped else {}

    def load_state_dict(self, state: State) -> None:
        for name, value in state.get("attributes", {}).items():
            setattr(self._optimizer, name, copy.deepcopy(value))
        for name, inner in self._wrapped_optimizers().items():
            if name in state.get("wrapped", {}):
                groups = inner.param_groups  # The wrapper may share them, and loading would replace them.
                inner.load_state_dict(inner.state_dict() | {"state": state["wrapped"][name]})
                inner.param_groups = groups

    def reset(self) -> None:
        vars(self._optimizer).update(copy.deepcopy(self._as_built))
        for inner in self._wrapped_optimizers().values():
            inner.state.clear()

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._optimizer).items() if name not in _COVERED}

    def _plain_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in self._attributes().items() if _is_plain(value)}

    def _wrapped_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        shared_state = getattr(self._optimizer, "state", None)
        return {
            name: value
            for name, value in self._attributes().items()
            if isinstance(value, torch.optim.Optimizer) and value.state is not shared_state
        }


def _is_plain(value: object) -> bool:
    """Made of numbers and tensors that are not the model's, in lists, tuples and mappings by name or number."""
    if type(value) in (list, tuple, dict):
        items = trees.branches(value) or {}
        return all(isinstance(key, str | int) for key in items) and all(map(_is_plain, items.values()))
    return value is None or (isinstance(value, int | float | Tensor) and not isinstance(value, nn.Parameter))
