"""Recording a trace with torch.profiler."""

import torch

from segue import Context, Interval, Position, dist, toolkit

_DEFAULT_START = toolkit.duration(10)
_DEFAULT_LENGTH = toolkit.duration(5)


class Profiler:
    """Records `length` steps after `start`, as a Chrome trace in the stage's folder.

    Args:
        start: How much of the stage passes before the recording begins.
        length: How long it records.
        shapes: Record the shapes of each operation's inputs too.
        stacks: Record the Python stack of each operation too.

    Example:
        hooks:
          trace: {type: profiler, start: 20, length: 3}
    """

    watches_only = True

    def __init__(
        self,
        start: Position = _DEFAULT_START,
        length: Interval = _DEFAULT_LENGTH,
        shapes: bool = False,
        stacks: bool = False,
    ) -> None:
        self.start = start
        self.length = length
        self.shapes = shapes
        self.stacks = stacks
        self._profile: torch.profiler.profile | None = None

    def on_step_start(self, ctx: Context) -> None:
        if ctx.step == ctx.clock.steps(self.start) and self._profile is None:
            self._trace_path = ctx.out / f"trace-step-{ctx.step}-rank-{dist.rank()}.json"
            self._profile = torch.profiler.profile(record_shapes=self.shapes, with_stack=self.stacks)
            self._profile.start()

    def on_step_end(self, ctx: Context) -> None:
        end = ctx.clock.steps(self.start) + ctx.clock.steps(self.length)
        if ctx.step >= end:
            self.close()

    def close(self) -> None:
        if self._profile is None:
            return
        self._profile.stop()
        self._profile.export_chrome_trace(str(self._trace_path))
        self._profile = None
        toolkit.say(f"Wrote the trace {self._trace_path}")
