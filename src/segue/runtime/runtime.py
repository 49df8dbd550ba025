"""One stage's device, precision and strategy, put together from its settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from segue import dist
from segue._utils import patterns, trees
from segue.config.building import Builder
from segue.config.loading import Stage
from segue.runtime import modules
from segue.runtime.ddp import DDP
from segue.runtime.device import Precision
from segue.runtime.strategy import Strategy


class Runtime:
    def __init__(self, stage: Stage, builder: Builder, device: torch.device, precision: str) -> None:
        self._stage, settings = stage, stage.settings.runtime
        self.device, self.precision = device, Precision(precision, device)
        chosen = None if settings.strategy == "auto" else builder.build(settings.strategy)
        self._configured, several = chosen, dist.size() > 1
        if several and type(chosen) is Strategy:
            raise stage.error(("runtime", "strategy"), f"`single` cannot run on {dist.size()} processes")
        if not several and type(chosen).__module__.startswith("segue.runtime"):
            chosen = None  # One process has nothing to share.
        self.strategy: Strategy = chosen or (DDP() if several else Strategy())
        self._shares_statistics = settings.sync_batchnorm and several
        self._statistics: modules.SharedStatistics | None = None
        task = getattr(stage.settings.task, "factory", None) or getattr(stage.settings.task, "value", None)
        self.lockstep = (
            self.strategy.lockstep or self._shares_statistics or (several and getattr(task, "lockstep", False))
        )

    def prepare(self, task: nn.Module, undo: ExitStack) -> None:
        settings = self._stage.settings.runtime
        if settings.channels_last:
            for parameter in task.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        if self._shares_statistics:
            self._statistics = modules.SharedStatistics(task, undo)
        with self._stage.at("runtime", "recompute"):
            for module in patterns.modules(task, settings.recompute).values():
                modules.recompute(module, undo)
        with self._stage.at("runtime", "strategy"):
            if isinstance(self._configured, Strategy):
                self._configured.check(task)
            self.strategy.prepare(task, self.device)
        undo.callback(self.strategy.release)
        if settings.compile:
            modules.compile_networks(task, undo)

    def start_pass(self, last: bool, filler: bool) -> None:
        self.strategy.start_pass(last)
        if self._statistics:
            self._statistics.weight = float(not filler)

    def place(self, key: str, tensor: Tensor, on_device: bool) -> Tensor:
        """Put a tensor from a checkpoint where this process needs it."""
        placed = self.strategy.place(key, tensor)
        return placed.to(self.device) if on_device and placed is tensor else placed


@contextmanager
def outputs_of(task: nn.Module) -> Iterator[list[Tensor]]:
    """Collects what the task's networks return. Times zero, that makes a backward pass where a loss would be 0 / 0."""
    found: list[Tensor] = []
    with ExitStack() as hooks:
        for child in task.children():
            hooks.enter_context(child.register_forward_hook(lambda _, __, output: found.extend(trees.tensors(output))))
        yield found
