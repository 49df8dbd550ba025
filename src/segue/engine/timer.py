"""Where a step's time goes."""

import time
from collections import defaultdict
from contextlib import ExitStack

import torch
from torch import nn

from segue.runtime.device import synchronize
from segue.runtime.modules import has_parameters

_ADVICE = {
    "data": "raise data.train.workers, move transforms to batch_transforms, or cache the images",
    "forward": "try runtime.precision=auto, runtime.channels_last=true or runtime.compile=true",
    "loss": "look at what the task's loss does outside its networks",
    "backward": "try runtime.precision=auto, or freeze the early layers",
    "optimizer": "raise data.train.batch_size, or use an optimizer with a fused kernel (adam, adamw)",
    "averaging": "raise average.every",
    "hooks": "look at what the hooks do in every step",
    "logging": "raise log.every",
    "evaluation": "raise evaluate.every, or give the split a subset or a larger batch_size",
    "saving": "raise checkpoint.every",
}
"""The parts of a step, each with what to do if it is the slowest."""


class Timer:
    """A stopwatch. Unless it is enabled, it neither reads the clock nor waits for the device."""

    def __init__(self, device: torch.device, enabled: bool = False) -> None:
        self.enabled = enabled
        self._device = device
        self._total_seconds: defaultdict[str, float] = defaultdict(float)
        self._recent_seconds: defaultdict[str, float] = defaultdict(float)
        self._last_lap = time.perf_counter()

    def restart(self) -> None:
        self._last_lap = time.perf_counter()

    def lap(self, part: str) -> None:
        """The time since the last lap counts towards this part."""
        if self.enabled:
            synchronize(self._device)
            now = time.perf_counter()
            self._total_seconds[part] += now - self._last_lap
            self._recent_seconds[part] += now - self._last_lap
            self._last_lap = now

    def time_networks(self, task: nn.Module, cleanup: ExitStack) -> None:
        """Count the time inside the task's networks as `forward`, apart from the rest of its `loss`."""
        depth = 0

        def on_entry(*_: object) -> None:
            nonlocal depth
            if task.training and depth == 0:
                self.lap("loss")
            depth += 1

        def on_exit(*_: object) -> None:
            nonlocal depth
            depth -= 1
            if task.training and depth == 0:
                self.lap("forward")

        for network in filter(has_parameters, task.children()):
            # A task may call a network's parts without calling the network.
            for module in (network, *network.children()):
                cleanup.enter_context(module.register_forward_pre_hook(on_entry))
                cleanup.enter_context(module.register_forward_hook(on_exit, always_call=True))

    def pop_milliseconds(self, steps: int) -> dict[str, float]:
        """Each part's time per step since the last call, under its name in the log."""
        if not self.enabled:
            return {}
        milliseconds = {f"time/{part}_ms": 1000 * self._recent_seconds[part] / steps for part in _ADVICE}
        self._recent_seconds.clear()
        return milliseconds

    def report(self, steps: int) -> str:
        seconds = self._total_seconds
        total = sum(seconds.values())
        slowest = max(seconds, key=seconds.__getitem__)
        rows = [f"  {part:<11}{1000 * seconds[part] / steps:10.3f} ms{seconds[part] / total:7.0%}" for part in _ADVICE]
        return "\n".join(["Time per step:", *rows, f"The bottleneck is {slowest}: {_ADVICE[slowest]}."])
