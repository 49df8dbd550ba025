"""OpenMMLab's optimizers, schedulers and weight averages, for those that have no equivalent in Segue."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

import torch
from mmengine import MODELS, OPTIMIZERS, PARAM_SCHEDULERS
from pydantic import PositiveInt

from segue import Progress, Schedule
from segue.interop.mmengine.adapters.building import restored, scoped


def optimizer(
    params: Any, name: str, lr: float, options: Any = None, scope: str | None = None
) -> torch.optim.Optimizer:
    """An optimizer from OpenMMLab's registry, such as LARS.

    Args:
        params: The parameter groups, which Segue passes.
        name: The optimizer's `type` in the registry.
        lr: The learning rate.
        options: The optimizer's other arguments, under `_raw_`.
        scope: The package whose registry holds it, such as `mmpretrain`.

    Example:
        optimizer:
          _delete_: true
          type: segue.mmengine.optimizer
          scope: mmpretrain
          name: LARS
          lr: 4.8
          options: {_raw_: {momentum: 0.9}}
    """
    with scoped(scope):
        config = {"type": name, "lr": lr, **restored(options or {})}
        built = OPTIMIZERS.build(config, default_args={"params": params})
    # These optimizers read settings such as `lars_exclude` from a group without having a default for them.
    for group in built.param_groups:
        for key in group.keys() - {"params"}:
            built.defaults.setdefault(key, None)
    return built


@dataclass(kw_only=True)
class Schedulers(Schedule):
    """A schedule that runs MMEngine's own parameter schedulers. After a resume, it replays them up to the step.

    Args:
        warmup: The length of a linear warm-up, on top of what the schedulers do.
        warmup_from: The factor at which that warm-up starts. By default its first step is one increment above 0.
        scale: A constant factor on the whole schedule.
        config: The list of the schedulers' MMEngine configs, under `_raw_`.
        scope: The package whose registry holds the types, such as `mmpretrain`.
        setting: The optimizer's setting that the schedulers change.
        substeps: How many of MMEngine's iterations make one step, which is its `accumulative_counts`.

    Example:
        schedule:
          _delete_: true
          type: segue.mmengine.Schedulers
          config: {_raw_: [{type: CosineRestartLR, periods: [5, 5], restart_weights: [1, 0.5], eta_min: 0}]}
    """

    config: Any
    scope: str | None = None
    setting: Literal["lr", "momentum", "weight_decay"] = "lr"
    substeps: PositiveInt = 1

    def __post_init__(self) -> None:
        self._replays: dict[float, _Replay] = {}

    def value(self, at: Progress) -> float:
        """The factor that the schedulers have applied to the setting by the last iteration of a step.

        Args:
            at: The step, with the setting's base value.
        """
        if not at.base:
            return 1.0
        iteration = (at.step + 1) * self.substeps - 1
        # The schedulers are recurrences, so each base value needs its own replay, and going back means starting again.
        replay = self._replays.get(at.base)
        if replay is None or replay.iteration > iteration:
            steps_per_epoch = at.clock.steps_per_epoch or at.clock.total
            with scoped(self.scope):
                replay = _Replay(self.config, at.base, steps_per_epoch * self.substeps, at.clock.total * self.substeps)
            self._replays[at.base] = replay
        return replay.advance_to(iteration)[self.setting] / at.base


class _Replay:
    """Steps MMEngine's schedulers as its Runner would, on a dummy optimizer whose settings all start at `base`."""

    def __init__(self, config: Any, base: float, epoch_length: int, total_iterations: int) -> None:
        self.iteration = 0
        self.epoch_length = epoch_length
        self.optimizer = torch.optim.SGD([torch.zeros(())], lr=base, momentum=base, weight_decay=base)
        total_epochs = -(-total_iterations // epoch_length)  # Rounded up.
        self.schedulers = []
        for scheduler in restored(config):
            end = total_epochs if scheduler.get("by_epoch", True) else total_iterations
            defaults = {"optimizer": self.optimizer, "epoch_length": epoch_length}
            self.schedulers.append(PARAM_SCHEDULERS.build({"end": end, **scheduler}, default_args=defaults))

    def advance_to(self, iteration: int) -> dict[str, Any]:
        """Steps the schedulers up to an iteration, and returns the optimizer's settings there."""
        with warnings.catch_warnings(action="ignore"):  # The schedulers warn that the optimizer never steps.
            while self.iteration < iteration:
                self.iteration += 1
                self._step(by_epoch=False)
                if self.iteration % self.epoch_length == 0:
                    self._step(by_epoch=True)
        return self.optimizer.param_groups[0]

    def _step(self, by_epoch: bool) -> None:
        for scheduler in self.schedulers:
            if scheduler.by_epoch == by_epoch:
                scheduler.step()


class Average:
    """A weight average that follows one of OpenMMLab's averaged models, such as `ExpMomentumEMA`.

    Args:
        config: The averaged model's MMEngine config without its `model`, under `_raw_`.
        scope: The package whose registry holds the type, such as `mmdet`.
        substeps: How many of MMEngine's updates of the average make one of Segue's.

    Example:
        average:
          method:
            type: segue.mmengine.Average
            config: {_raw_: {type: MomentumAnnealingEMA, momentum: 0.001, gamma: 100}}
    """

    def __init__(self, config: Any, scope: str | None = None, substeps: PositiveInt = 1) -> None:
        with scoped(scope):
            self.model = MODELS.build(restored(config), default_args={"model": torch.nn.Identity()})
        self.substeps = substeps

    def __call__(self, updates: int) -> float:
        """The share of the average that the newest weights get.

        Args:
            updates: How many updates the average has had since it started as a copy.
        """
        # Averaging a weight of 1 into an average of 0 leaves the share.
        share = torch.zeros((), dtype=torch.float64)
        first = (updates + 1) * self.substeps
        for update in range(first, first + self.substeps):
            steps = self.model.steps.fill_(update * self.model.interval)
            self.model.avg_func(share, torch.ones_like(share), steps)
        return float(share)
