"""A stage's optimizers: which parameters each has, and the schedules that drive them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from segue._utils import patterns
from segue._utils.durations import Progress
from segue.config.building import Builder
from segue.config.loading import Stage
from segue.config.signatures import signature_of
from segue.config.spec import Spec, qualified_name
from segue.errors import InputError, suggest
from segue.optim.groups import Group, grouped, settings_by_parameter

ScheduleFunction = Callable[[Progress], float]


@dataclass
class Phase:
    name: str | None
    optimizers: list[torch.optim.Optimizer]
    parameters: list[nn.Parameter]
    every: int = 1


@dataclass
class _Drive:
    """One schedule on one setting. Groups are kept by position, because loading an optimizer's state replaces them."""

    optimizer: torch.optim.Optimizer
    group: int
    key: str
    base: Any
    schedule: ScheduleFunction


class Optimizers:
    def __init__(self, task: nn.Module, stage: Stage, builder: Builder) -> None:
        settings = stage.settings
        self.named: dict[str, torch.optim.Optimizer] = {}
        self.gradient_transforms = builder.build(settings.gradient_transforms)
        self._groups: dict[str, list[Group]] = {}
        self._drives: list[_Drive] = []
        self._parameters = {name: each for name, each in task.named_parameters() if each.requires_grad}
        if not self._parameters:
            raise stage.error(("freeze",) if settings.freeze else ("task",), "there is no trainable parameter")

        by_parameter = settings_by_parameter(task, stage)
        schedule = builder.build(settings.schedule)
        rules = {label: builder.build(rule.schedule) for label, rule in settings.param_groups.items()}
        others = {key: builder.build(getattr(settings.schedules, key)) for key in ("momentum", "weight_decay")}
        for name, parameters in self._share_out(task, stage).items():
            entry = settings.optimizers.get(name)
            self._groups[name] = grouped(parameters, by_parameter)
            with stage.at(*(("optimizers", name) if entry else ("optimizer",))):
                self.named[name] = _build(entry.optimizer if entry else settings.optimizer, self._groups[name], builder)
            own = builder.build(entry.schedule) if entry and entry.schedule else schedule
            for index, group in enumerate(self._groups[name]):
                for key, function in {"lr": rules.get(group.scheduled_by or "") or own, **others}.items():
                    self._add_drive(self.named[name], index, key, function)
        for key, function in others.items():
            if function and not any(drive.schedule is function for drive in self._drives):
                raise stage.error(("schedules", key), f"no optimizer has a {key} to schedule")
        self._configured = {
            name: [_settings(group) for group in each.param_groups] for name, each in self.named.items()
        }
        members = {name: phase.optimizers or [name] for name, phase in settings.phases.items()}
        self.phases = [self._phase(name, members[name], phase.every) for name, phase in settings.phases.items()]
        self.phases = self.phases or [self._phase(None, list(self.named), 1)]

    @property
    def lr(self) -> float | None:
        rate = next(iter(self.named.values())).param_groups[0].get("lr")
        return None if rate is None else float(rate)

    def schedule(self, progress: Progress) -> None:
        values: dict[tuple[int, float], float] = {}
        for drive in self._drives:
            base = drive.base[0] if drive.key == "betas" else drive.base
            if (key := (id(drive.schedule), base)) not in values:
                values[key] = base * float(drive.schedule(Progress(progress.step, progress.clock, base)))
            scheduled = (values[key], *drive.base[1:]) if drive.key == "betas" else values[key]
            drive.optimizer.param_groups[drive.group][drive.key] = scheduled

    def clear_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Keyed by parameter name, so that it survives a change of groups, of strategy or of stage."""
        state = {}
        for name, optimizer in self.named.items():
            saved, order = dict(optimizer.state_dict()), self._order(name)
            now = [_settings(group) for group in saved.pop("param_groups")]
            labels = [group.name for group in self._groups[name]]
            state[name] = {
                "type": qualified_name(optimizer),
                "shapes": {key: list(self._parameters[key].shape) for key in order},
                "state": {order[key] if isinstance(key, int) else key: v for key, v in saved.pop("state").items()},
                "groups": dict(zip(labels, zip(self._configured[name], now, strict=False), strict=False)),
                "other": saved,
            }
        return state

    def load_state_dict(self, state: dict[str, Any], moments_only: bool = False) -> list[str]:
        """Returns the parameters whose state was taken over. A setting that the config has changed stays changed."""
        taken: list[str] = []
        for name, optimizer in self.named.items():
            saved = state.get(name)
            if saved is None or saved["type"] != qualified_name(optimizer):
                continue
            positions = {key: index for index, key in enumerate(self._order(name))}
            fitting = [key for key in positions if saved["shapes"].get(key) == list(self._parameters[key].shape)]
            moments = {key: saved["state"][key] for key in fitting if key in saved["state"]}
            loose = {key: value for key, value in saved["state"].items() if key not in saved["shapes"]}
            groups = optimizer.state_dict()["param_groups"]
            for group, own, configured in zip(groups, self._groups[name], self._configured[name], strict=False):
                was, now = ({}, {}) if moments_only else saved["groups"].get(own.name, ({}, {}))
                group |= {key: value for key, value in now.items() if repr(was.get(key)) == repr(configured.get(key))}
            by_position = {positions[key]: value for key, value in moments.items()}
            optimizer.load_state_dict(saved["other"] | {"state": by_position | loose, "param_groups": groups})
            for key, entries in moments.items():
                _undo_conversions(optimizer.state[self._parameters[key]], entries, self._parameters[key])
            taken += moments
        return taken

    def _order(self, name: str) -> list[str]:
        names = {id(parameter): key for key, parameter in self._parameters.items()}
        return [names[id(each)] for group in self.named[name].param_groups for each in group["params"]]

    def _share_out(self, task: nn.Module, stage: Stage) -> dict[str, dict[str, nn.Parameter]]:
        left, shares = dict(self._parameters), {}
        for name, entry in stage.settings.optimizers.items():
            with stage.at("optimizers", name, "parameters"):
                shares[name] = {key: left.pop(key) for key in patterns.select(task, entry.parameters) if key in left}
        if left and not stage.settings.optimizer:
            raise stage.error(("optimizers",), f"none of them has {next(iter(left))}; add an `optimizer` for the rest")
        # An optimizer whose parameters are all frozen in this stage has nothing to do.
        return {name: share for name, share in ({"main": left} | shares).items() if share}

    def _add_drive(self, optimizer: torch.optim.Optimizer, index: int, key: str, function: Any) -> None:
        group = optimizer.param_groups[min(index, len(optimizer.param_groups) - 1)]
        key = "betas" if key == "momentum" and "betas" in group else key
        if function and group.get(key) is not None and index < len(optimizer.param_groups):
            self._drives.append(_Drive(optimizer, index, key, group[key], function))

    def _phase(self, name: str | None, members: list[str], every: int) -> Phase:
        present = [member for member in members if member in self.named]
        parameters = [self._parameters[key] for member in present for key in self._order(member)]
        return Phase(name, [self.named[member] for member in present], parameters, every)


def _build(spec: Any, groups: list[Group], builder: Builder) -> torch.optim.Optimizer:
    parameters = [each for group in groups for each in group.parameters.values()]
    plain = len(groups) == 1 and not groups[0].options
    given: Any = (
        parameters if plain else [{"params": list(g.parameters.values()), **builder.build(g.options)} for g in groups]
    )
    if isinstance(spec, Spec) and not spec.partial:
        first = next(iter(signature_of(spec.receiver).parameters), "params")
        optimizer = builder.build(spec, **{first: given}, **({"fused": True} if _can_fuse(spec, parameters) else {}))
    else:
        optimizer = builder.build(spec)(given)
    if not hasattr(optimizer, "param_groups"):
        raise InputError(f"a {type(optimizer).__name__} is no optimizer")
    for group, built in zip(groups, optimizer.param_groups, strict=False):
        for key in group.options.keys() - optimizer.defaults.keys():
            raise InputError(
                f"the group {group.name!r} sets the unknown option {key!r}.{suggest(key, optimizer.defaults)}"
            )
        for key, scale in (("lr", group.lr_scale), ("weight_decay", group.decay_scale)):
            if scale != 1 and built.get(key) is not None:
                built[key] = built[key] * scale
    return optimizer


def _can_fuse(spec: Spec, parameters: list[nn.Parameter]) -> bool:
    """torch's fused SGD is left out: it takes uninitialised memory for momentum if its first step is skipped."""
    chosen_by_hand = {"foreach", "capturable", "differentiable"} & spec.arguments.keys()
    suitable = all(each.is_floating_point() and each.device.type in ("cpu", "cuda") for each in parameters)
    return spec.factory in (torch.optim.Adam, torch.optim.AdamW) and suitable and not chosen_by_hand


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _undo_conversions(state: dict[str, Any], saved: dict[str, Any], parameter: nn.Parameter) -> None:
    """torch casts all state to the parameter's dtype and ignores its layout, which fused kernels rely on."""
    for key, value in saved.items():
        if isinstance(value, str):
            state[key] = value
        elif isinstance(value, Tensor) and key != "step":
            like = parameter if value.shape == parameter.shape else value
            state[key] = torch.empty_like(like, dtype=value.dtype).copy_(value)
