"""Recording a trace with torch.profiler."""

import torch

from segue import dist
from segue._utils.durations import Interval, Position, parse
from segue._utils.notices import say
from segue.engine.context import Context

_TEN, _FIVE = parse(10), parse(5)


class Profiler:
    """Records `length` steps after `start`, as a Chrome trace in the stage's folder."""

    watches_only = True

    def __init__(
        self, start: Position = _TEN, length: Interval = _FIVE, shapes: bool = False, stacks: bool = False
    ) -> None:
        self.start, self.length, self.shapes, self.stacks = start, length, shapes, stacks
        self._profile: torch.profiler.profile | None = None

    def on_step_start(self, ctx: Context) -> None:
        if ctx.step == ctx.clock.steps(self.start) and self._profile is None:
            self._path = ctx.out / f"trace-step-{ctx.step}-rank-{dist.rank()}.json"
            self._profile = torch.profiler.profile(record_shapes=self.shapes, with_stack=self.stacks)
            self._profile.start()

    def on_step_end(self, ctx: Context) -> None:
        if ctx.step >= ctx.clock.steps(self.start) + ctx.clock.steps(self.length):
            self.close()

    def close(self) -> None:
        if self._profile:
            self._profile.stop()
            self._profile.export_chrome_trace(str(self._path))
            self._profile = None
            say(f"Wrote the trace {self._path}")
