"""OpenMMLab's optimizers, schedulers and weight averages, for those that Segue has no equal of."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

import torch
from mmengine import MODELS, OPTIMIZERS, PARAM_SCHEDULERS
from pydantic import PositiveInt

from segue import Progress, Schedule
from segue.interop.mmengine.adapters.building import restored, scoped


def optimizer(params: Any, name: str, lr: float, options: Any = None, scope: str | None = None) -> Any:
    """A registered optimizer, such as LARS."""
    with scoped(scope):
        built = OPTIMIZERS.build({"type": name, "lr": lr, **restored(options or {})}, default_args={"params": params})
    # They read settings such as `lars_exclude` from a group without having a default for them.
    for key in {key for group in built.param_groups for key in group} - {"params"}:
        built.defaults.setdefault(key, None)
    return built


@dataclass(kw_only=True)
class Schedulers(Schedule):
    """What MMEngine's own schedulers make of `setting`, at `substeps` of their iterations to a step."""

    config: Any
    scope: str | None = None
    setting: Literal["lr", "momentum", "weight_decay"] = "lr"
    substeps: PositiveInt = 1

    def __post_init__(self) -> None:
        self._replays: dict[float, _Replay] = {}

    def value(self, at: Progress) -> float:
        if not at.base:
            return 1.0
        iteration = (at.step + 1) * self.substeps - 1
        # They are recurrences, so each base value needs its own, and going back means starting again.
        if at.base not in self._replays or self._replays[at.base].iteration > iteration:
            per_epoch, total = at.clock.steps_per_epoch or at.clock.total, at.clock.total
            with scoped(self.scope):
                self._replays[at.base] = _Replay(self.config, at.base, per_epoch * self.substeps, total * self.substeps)
        return self._replays[at.base].at(iteration)[self.setting] / at.base


class _Replay:
    def __init__(self, config: Any, base: float, per_epoch: int, total: int) -> None:
        self.iteration, self.per_epoch = 0, per_epoch
        self.optimizer = torch.optim.SGD([torch.zeros(())], lr=base, momentum=base, weight_decay=base)
        self.schedulers = [
            PARAM_SCHEDULERS.build(
                {"end": -(-total // per_epoch) if each.get("by_epoch", True) else total, **each},
                default_args={"optimizer": self.optimizer, "epoch_length": per_epoch},
            )
            for each in restored(config)
        ]

    def at(self, iteration: int) -> dict[str, Any]:
        with warnings.catch_warnings(action="ignore"):  # About an optimizer that never steps.
            while self.iteration < iteration:
                self.iteration += 1
                for by_epoch in (False,) if self.iteration % self.per_epoch else (False, True):
                    for scheduler in self.schedulers:
                        if scheduler.by_epoch == by_epoch:
                            scheduler.step()
        return self.optimizer.param_groups[0]


class Average:
    """The share that a registered averaged model gives the newest weights, over `substeps` iterations."""

    def __init__(self, config: Any, scope: str | None = None, substeps: PositiveInt = 1) -> None:
        with scoped(scope):
            self.model = MODELS.build(restored(config), default_args={"model": torch.nn.Identity()})
        self.substeps = substeps

    def __call__(self, updates: int) -> float:
        share = torch.zeros((), dtype=torch.float64)
        for iteration in range((updates + 1) * self.substeps, (updates + 2) * self.substeps):
            self.model.avg_func(share, torch.ones_like(share), self.model.steps.fill_(iteration * self.model.interval))
        return float(share)
