"""One of `verify`'s processes: a few steps of each stage, with a digest of every intermediate result."""

import json
import random
import sys
import zlib
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from segue._utils import trees
from segue._utils.durations import parse
from segue.config.loading import load
from segue.config.nodes import dotted
from segue.engine.context import Context
from segue.engine.hooks import Hooks
from segue.errors import SegueError
from segue.run.assembly import Training
from segue.run.runner import Options, run

_MODULE_OWN = set(vars(nn.Module())) - {"training"}


def digest(value: Any) -> int:
    total = 0
    for leaf in trees.leaves(list(value) if isinstance(value, deque) else value):
        if isinstance(leaf, Tensor):
            dense = leaf.detach().to_dense().cpu()
            content: Any = dense.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).numpy().data
        elif isinstance(leaf, np.ndarray | Image.Image):
            content = leaf.tobytes()
        else:
            content = repr(leaf).encode() if isinstance(leaf, str | bytes | int | float | np.generic) else b""
        total = zlib.crc32(content, total)
    return total


def _attribute_digest(value: Any) -> int:
    if isinstance(value, np.random.Generator):
        return digest(value.bit_generator.state)
    if isinstance(value, np.random.RandomState | torch.Generator):
        return digest(value.get_state())
    if isinstance(value, random.Random):
        return digest(value.getstate())
    # A dataset's samples are too many to read, and are compared as they are used.
    large = (isinstance(value, Tensor | np.ndarray) and value.nbytes > 2**24) or (
        isinstance(value, list | dict | tuple) and len(value) > 10_000
    )
    return 0 if large else digest(value)


class _Weights:
    """Sits after a part that may change the weights or the optimizers' settings."""

    def __init__(self, trace: "Trace", after: str | None) -> None:
        self.trace, self.after = trace, after

    def _note(self, ctx: Context, part: str) -> None:
        settings = [
            {k: v for k, v in group.items() if k != "params"}
            for each in ctx.optimizers.values()
            for group in each.param_groups
        ]
        self.trace.note(self.after or part, [ctx.task.state_dict(), settings])

    def on_step_start(self, ctx: Context) -> None:
        self._note(ctx, "schedule" if ctx.step else "task (its first weights)")

    def on_step_end(self, ctx: Context) -> None:
        if self.after is None:
            self.trace.note("task", [ctx.meter.state_dict(), [each.grad for each in ctx.task.parameters()]])
        self._note(ctx, "optimizer")

    def on_evaluation(self, ctx: Context, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items() if self.after is None else ():
            self.trace.note(f"the metric {name}", value)
        self._note(ctx, "task (in evaluation)")


class Trace:
    def __init__(self, training: Training, steps: int, pause: bool, file: Any) -> None:
        self.training, self.ctx, self.file, self.pause = training, training.ctx, file, pause
        self.steps = min(steps, self.ctx.length)
        self.current = 0
        named: dict[str, Any] = {"verify": self, "verify.weights": _Weights(self, None)}
        for name, hook in training.hooks.named.items():
            named |= {name: hook, f"verify.{name}": _Weights(self, name)}
        training.hooks = Hooks(named)
        for evaluator in training.evaluators.values():
            evaluator.limit = 2
        for stream in training.streams.values():
            stream.pipeline.observer = self.note
        for name, module in self.ctx.task.named_modules(prefix="task"):
            # If a module's input is the first thing to differ, the code that called it is to blame.
            module.register_forward_pre_hook(partial(self._on_tensors, name.rpartition(".")[0] or name))
            module.register_forward_hook(partial(self._on_tensors, name))

    def note(self, part: str, value: Any) -> None:
        if self.current:
            self._write(part=part, digest=digest(value))

    def on_step_start(self, ctx: Context) -> None:
        self.current = ctx.step + 1
        if ctx.step == self.steps // 2:
            self._write(attributes=self._attributes())

    def on_step_end(self, ctx: Context) -> None:
        if ctx.step == self.steps:
            ctx.stop()
        elif self.pause and ctx.step == self.steps // 2:
            ctx.pause()

    def _on_tensors(self, part: str, module: nn.Module, *values: Any) -> None:
        self.note(part, values[-1])

    def _write(self, **entry: Any) -> None:
        print(json.dumps({"stage": self.ctx.stage, "step": self.current, **entry}), file=self.file, flush=True)

    def _attributes(self) -> dict[str, int]:
        training = self.training
        parts = {dotted(path): part for path, part in training.builder.built.items() if not isinstance(part, nn.Module)}
        parts |= dict(self.ctx.task.named_modules(prefix="task"))
        for stream in training.streams.values():
            parts[f"{stream.pipeline.name}.dataset"] = stream.dataset
            for key in ("transforms", "batch_transforms"):
                parts |= {
                    f"{stream.pipeline.name}.{key}.{i}": each.transform
                    for i, each in enumerate(getattr(stream.pipeline, key))
                }
        found: dict[str, int] = {}
        for name, part in parts.items():
            if not type(part).__module__.startswith(("torch", "segue.")) and not getattr(part, "watches_only", False):
                own = {key: value for key, value in getattr(part, "__dict__", {}).items() if key not in _MODULE_OWN}
                own |= dict(part.named_buffers(recurse=False)) if isinstance(part, nn.Module) else {}
                found |= {f"{name}.{key}": _attribute_digest(value) for key, value in own.items()}
        return found


def main(request: dict[str, Any]) -> None:
    config = load(request["config"], request["overrides"])
    for stage in config.stages:
        settings = stage.settings
        for split in (settings.data.train, *settings.data.train.streams.values(), *settings.data.splits.values()):
            split.workers = 0  # The probes must be in this process.
        settings.evaluate.every = parse(2) if settings.evaluate.every else None
        settings.loggers, settings.runtime.time_limit = {"console": None}, None
    with open(request["trace"], "a") as file:
        probe = partial(Trace, steps=request["steps"], pause=request["pause"], file=file)
        run(config, Path(request["out"]), Options(instrument=probe))  # type: ignore[arg-type]


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv[1]))
    except SegueError as failure:
        print(failure, file=sys.stderr)
        sys.exit(failure.exit_status)
