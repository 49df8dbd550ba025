"""One optimizer, with what the engine needs to know of it and a state that survives changes to the config."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from segue import protocols
from segue.protocols import State


class ManagedOptimizer:
    def __init__(
        self, optimizer: torch.optim.Optimizer, parameters: dict[str, nn.Parameter], group_names: list[str]
    ) -> None:
        """`parameters` are the task's trainable ones by name, and `group_names` name the optimizer's groups."""
        self.optimizer = optimizer
        self.needs_closure = _needs_closure(optimizer)
        self.may_draw = not type(optimizer).__module__.startswith("torch.optim")
        """Whether its step might draw random numbers."""
        self._task_parameters = parameters
        self._group_names = group_names
        self._configured_settings = [_settings(group) for group in optimizer.param_groups]
        self._type_name = f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def state_dict(self) -> State:
        """Keyed by parameter name, so that it survives a change of groups, of strategy or of stage."""
        saved = dict(self.optimizer.state_dict())
        names = self._parameter_names()
        current_settings = [_settings(group) for group in saved.pop("param_groups")]
        settings = zip(self._configured_settings, current_settings, strict=False)
        by_name = {names[key] if isinstance(key, int) else key: value for key, value in saved.pop("state").items()}
        return {
            "type": self._type_name,
            "shapes": {name: self._shape_of(name) for name in names},
            "state": by_name,
            "groups": dict(zip(self._group_names, settings, strict=False)),
            "other": saved,
        }

    def load_state_dict(self, saved: State, moments_only: bool) -> list[str]:
        """Returns the parameters whose state was taken over. With `moments_only`, no group's settings are."""
        if saved["type"] != self._type_name:
            return []
        positions = {name: position for position, name in enumerate(self._parameter_names())}
        fitting = [name for name in positions if saved["shapes"].get(name) == self._shape_of(name)]
        moments = {name: saved["state"][name] for name in fitting if name in saved["state"]}

        state: dict[Any, Any] = {positions[name]: entries for name, entries in moments.items()}
        # Some optimizers keep entries that belong to no parameter.
        state |= {key: value for key, value in saved["state"].items() if key not in saved["shapes"]}
        groups = self.optimizer.state_dict()["param_groups"]
        if not moments_only:
            self._restore_settings(groups, saved["groups"])
        self.optimizer.load_state_dict(saved["other"] | {"state": state, "param_groups": groups})

        for name, entries in moments.items():
            parameter = self._task_parameters[name]
            _undo_conversions(self.optimizer.state[parameter], entries, parameter)
        return list(moments)

    def _restore_settings(self, groups: list[dict[str, Any]], saved_groups: State) -> None:
        """A setting takes its saved value, unless the config has changed it since."""
        for group, name, configured in zip(groups, self._group_names, self._configured_settings, strict=False):
            configured_then, saved_settings = saved_groups.get(name, ({}, {}))
            for key, value in saved_settings.items():
                if repr(configured_then.get(key)) == repr(configured.get(key)):
                    group[key] = value

    def _parameter_names(self) -> list[str]:
        """In the order in which torch numbers the parameters."""
        names = {id(parameter): name for name, parameter in self._task_parameters.items()}
        return [names[id(parameter)] for parameter in self.parameters()]

    def _shape_of(self, name: str) -> list[int]:
        return list(self._task_parameters[name].shape)


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    step = protocols.ask(protocols.Optimizer, type(optimizer)).step
    closure = inspect.signature(step).parameters.get("closure") if step else None
    return closure is not None and closure.default is inspect.Parameter.empty


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _undo_conversions(state: State, saved: State, parameter: nn.Parameter) -> None:
    """torch casts all state to the parameter's dtype and ignores its layout, which fused kernels rely on."""
    for key, value in saved.items():
        if isinstance(value, str):
            state[key] = value
        elif isinstance(value, Tensor) and key != "step":
            layout = parameter if value.shape == parameter.shape else value
            state[key] = torch.empty_like(layout, dtype=value.dtype).copy_(value)
