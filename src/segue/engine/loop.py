"""The loop."""

from collections.abc import Callable, Iterator

from segue import dist
from segue.data.batches import Batch
from segue.engine.context import Context
from segue.engine.hooks import Hooks
from segue.optim.weight_average import WeightAverage


def steps(
    ctx: Context,
    batches: Iterator[Batch],
    step: Callable[[Context], None],
    hooks: Hooks,
    average: WeightAverage | None = None,
) -> Iterator[None]:
    """Run until the stage ends, and yield after each step. That is where the caller logs, evaluates and saves."""
    per_epoch, timer = ctx.clock.steps_per_epoch, ctx.timer
    while not ctx.finished:
        ctx.optimization.schedule(ctx.progress)
        if per_epoch and ctx.step % per_epoch == 0:
            ctx.epoch = ctx.step // per_epoch
            hooks.fire("on_epoch_start", ctx)
        hooks.fire("on_step_start", ctx)
        timer.lap("hooks")

        ctx.batch = next(batches)
        ctx.epoch = ctx.step // per_epoch if per_epoch else ctx.batch.epoch
        timer.lap("data")

        if ctx.step + 1 not in ctx.skipped_steps:
            if not getattr(step, "seeds_itself", False):
                ctx.reseed("step", dist.rank())
            step(ctx)
        ctx.runtime.strategy.finish_step()
        ctx.step, ctx.lr = ctx.step + 1, ctx.optimization.lr
        timer.lap("optimizer")
        if average:
            average.update(ctx.step)
            timer.lap("averaging")

        hooks.fire("on_step_end", ctx)
        if per_epoch and ctx.step % per_epoch == 0:
            hooks.fire("on_epoch_end", ctx)
        timer.lap("hooks")
        yield
