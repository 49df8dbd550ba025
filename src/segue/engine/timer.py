"""Where a step's time goes."""

import time
from collections import Counter
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from segue.runtime.device import synchronize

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


class Timer:
    """Each lap books the time since the one before. When off, it neither reads the clock nor waits for the device."""

    def __init__(self, device: torch.device, on: bool = False) -> None:
        self.device, self.on = device, on
        self.total: Counter[str] = Counter()
        self._recent: Counter[str] = Counter()
        self._last = time.perf_counter()

    def restart(self) -> None:
        self._last = time.perf_counter()

    def lap(self, part: str) -> None:
        if self.on:
            synchronize(self.device)
            now = time.perf_counter()
            self.total[part] += now - self._last  # type: ignore[assignment]
            self._recent[part] += now - self._last  # type: ignore[assignment]
            self._last = now

    def watch(self, task: nn.Module, undo: ExitStack) -> None:
        """Tell the networks' time from the rest of `loss`."""
        inside = 0

        def cross(change: int, *_: object) -> None:
            nonlocal inside
            if task.training and 0 in (inside, inside + change):
                self.lap("loss" if change > 0 else "forward")
            inside += change

        # A task may call a network's parts without calling the network.
        for child in task.children() if self.on else ():
            for module in (child, *child.children()) if any(True for _ in child.parameters()) else ():
                undo.enter_context(module.register_forward_pre_hook(partial(cross, 1)))
                undo.enter_context(module.register_forward_hook(partial(cross, -1), always_call=True))

    def take(self, steps: int) -> dict[str, float]:
        """Milliseconds per step since the last call."""
        recent, self._recent = self._recent, Counter()
        return {f"time/{part}_ms": 1000 * recent[part] / steps for part in _ADVICE if self.on}

    def report(self, steps: int) -> str:
        whole = sum(self.total.values())
        rows = [
            f"  {part:<11}{1000 * self.total[part] / steps:10.3f} ms{self.total[part] / whole:7.0%}" for part in _ADVICE
        ]
        slowest = self.total.most_common(1)[0][0]
        return "\n".join(["Time per step:", *rows, f"The bottleneck is {slowest}: {_ADVICE[slowest]}."])
