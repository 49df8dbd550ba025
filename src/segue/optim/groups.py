"""Sorting parameters into groups that share their optimizer settings."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from segue._utils import patterns
from segue.config.loading import Stage


@dataclass
class Group:
    lr_scale: float = 1.0
    decay_scale: float = 1.0
    options: dict[str, Any] = field(default_factory=dict)
    scheduled_by: str | None = None
    """The rule whose schedule it follows."""
    labels: list[str] = field(default_factory=list)
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return "+".join(self.labels) or "default"


def settings_by_parameter(task: nn.Module, stage: Stage) -> dict[str, Group]:
    """Each parameter's own settings: the model's groups first, then the rules in order, then the layer decay."""
    found = {name: Group() for name, _ in task.named_parameters()}
    names = {id(parameter): name for name, parameter in task.named_parameters()}
    supplier = next((each for each in (task, getattr(task, "model", None)) if hasattr(each, "param_groups")), None)
    for index, supplied in enumerate(supplier.param_groups() if supplier is not None else ()):  # type: ignore[operator]
        options = dict(supplied)
        parameters, label = list(options.pop("params")), options.pop("name", f"group {index}")
        scales = options.pop("lr_scale", 1.0), options.pop("decay_scale", 1.0)
        for parameter in parameters:
            found[names[id(parameter)]] = Group(*scales, dict(options), labels=[label])
    for label, rule in stage.settings.param_groups.items():
        with stage.at("param_groups", label, "match"):
            matched = patterns.select(task, rule.match, rule.optional)
        for group in (found[name] for name in matched):
            group.labels.append(label)
            group.options |= rule.options
            group.lr_scale = group.lr_scale if rule.lr_scale is None else rule.lr_scale
            group.decay_scale = group.decay_scale if rule.decay_scale is None else rule.decay_scale
            group.scheduled_by = label if rule.schedule else group.scheduled_by
    if decay := stage.settings.layer_decay:
        depths: dict[str, int] = {}
        with stage.at("layer_decay", "layers"):
            layers = [layer for pattern in decay.layers for layer in _layers(task, pattern)]
        for depth, layer in enumerate(layers):
            depths |= {names[id(parameter)]: depth for parameter in layer}
        for name, depth in depths.items():
            found[name].lr_scale *= decay.rate ** (len(layers) - depth)
            found[name].labels.append(f"layer {depth}")
    return found


def _layers(task: nn.Module, pattern: str) -> list[list[nn.Parameter]]:
    if pattern in dict(task.named_parameters()):
        return [[task.get_parameter(pattern)]]
    return [found for module in patterns.modules(task, [pattern]).values() if (found := list(module.parameters()))]


def grouped(parameters: dict[str, nn.Parameter], settings: dict[str, Group]) -> list[Group]:
    """The group that no rule touches comes first, since the log shows the first group's rate."""
    groups: dict[str, Group] = {}
    for name, parameter in parameters.items():
        groups.setdefault(settings[name].name, settings[name]).parameters[name] = parameter
    return sorted(groups.values(), key=lambda group: (bool(group.labels), group.lr_scale != 1))
