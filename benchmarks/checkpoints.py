"""What resuming late and saving often cost."""

import os
import tempfile
import time
from contextlib import chdir, redirect_stderr, suppress
from io import StringIO
from itertools import pairwise
from statistics import median

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import segue

REPEATS = 5
STEPS: list[tuple[float, float]] = []
"""When each step began and ended."""


class Numbers(Dataset):
    def __len__(self) -> int:
        return 10_000_000

    def __getitem__(self, index: int) -> Tensor:
        return torch.tensor([index / len(self)])


class Holder(segue.Task):
    """A trivial model beside `megabytes` of state."""

    def __init__(self, megabytes: int = 0) -> None:
        super().__init__()
        self.model = nn.Linear(1, 1)
        for index in range(megabytes):
            self.register_buffer(f"state{index}", torch.rand(250_000))

    def loss(self, batch: Tensor, ctx: segue.Context) -> Tensor:
        return self.model(batch).square().mean()


class Stopwatch:
    watches_only = True

    def __init__(self, jump_to: int = 0, pause: bool = False, step_seconds: float = 0.0) -> None:
        self.jump_to, self.pause, self.step_seconds = jump_to, pause, step_seconds

    def on_stage_start(self, ctx: segue.Context) -> None:
        ctx.step = self.jump_to  # A run is a function of its step, so this spares a million real ones.

    def on_step_start(self, ctx: segue.Context) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, ctx: segue.Context) -> None:
        time.sleep(self.step_seconds)
        STEPS.append((self.began, time.perf_counter()))
        if self.pause:
            ctx.pause()


def train(out: str, stopwatch: dict, **settings: object) -> float:
    """Returns the seconds until the first step had ended."""
    config = {
        "task": Holder,
        "data": {"train": {"dataset": Numbers, "batch_size": 8}},
        "optimizer": "sgd",
        "length": 2_000_000,
        "hooks": {"stopwatch": {"type": Stopwatch, **stopwatch}},
    }
    STEPS.clear()
    began = time.perf_counter()
    with suppress(segue.Stopped), redirect_stderr(StringIO()):
        segue.train(config | settings, out=out)
    return STEPS[0][1] - began


def resuming() -> None:
    train("late", {"jump_to": 999_999, "pause": True})
    pairs = [(train(f"fresh{i}", {"pause": True}), train("late", {"pause": True})) for i in range(REPEATS)]
    assert os.path.isdir(f"late/stages/main/checkpoints/step-{1_000_000 + REPEATS}")
    fresh, late = map(median, zip(*pairs, strict=True))
    print(f"First step of 10 million samples: fresh {fresh:.2f} s, resumed at step 1,000,000 {late:.2f} s")


def saving() -> None:
    task = {"type": Holder, "megabytes": 100}
    train("saves", {"step_seconds": 1.5}, task=task, length=REPEATS + 2, checkpoint={"every": 1})
    first, *stalls = (after[0] - before[1] for before, after in pairwise(STEPS))
    state, plain = Holder(100).state_dict(), []
    for index in range(REPEATS):
        began = time.perf_counter()
        with open(f"{index}.pt", "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        plain.append(time.perf_counter() - began)
    print(
        f"Saving 100 MB stalls training for {1000 * median(stalls):.0f} ms ({1000 * first:.0f} ms the first time); "
        f"torch.save with fsync takes {1000 * median(plain):.0f} ms"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as scratch, chdir(scratch):
        resuming()
        saving()
