"""The training loop."""

from collections.abc import Callable, Iterator

from segue.data.batches import Batch
from segue.engine.context import Context, engine_of, reseed_for
from segue.engine.hooks import Hooks
from segue.engine.step import StandardStep
from segue.optim.weight_average import WeightAverage

StepFunction = Callable[[Context], None]


def run_steps(
    ctx: Context,
    batches: Iterator[Batch],
    step: StepFunction,
    hooks: Hooks,
    average: WeightAverage | None = None,
    first_step: StepFunction | None = None,
) -> Iterator[None]:
    """Run until the stage ends, and yield after each step. That is where the caller logs, evaluates and saves.

    `first_step` takes the place of `step` in the stage's first step, and calls it.
    """
    engine = engine_of(ctx)
    timer = engine.timer
    steps_per_epoch = ctx.clock.steps_per_epoch
    # The standard step seeds each pass. A subclass's draws, like its weights, must be the same on every process.
    needs_seed = type(step) is not StandardStep
    seeded_rank = 0 if isinstance(step, StandardStep) else engine.topology.batch.rank
    engine.optimizers.set_mode(training=True)
    while not ctx.finished:
        engine.optimizers.apply_schedules(ctx.progress)
        ctx.lr = engine.optimizers.lr
        if steps_per_epoch and ctx.step % steps_per_epoch == 0:
            ctx.epoch = ctx.step // steps_per_epoch
            hooks.fire("on_epoch_start", ctx)
        hooks.fire("on_step_start", ctx)
        timer.lap("hooks")

        engine.batch = next(batches)
        ctx.epoch = ctx.step // steps_per_epoch if steps_per_epoch else engine.batch.epoch
        timer.lap("data")

        if ctx.step + 1 not in engine.skipped_steps:
            if needs_seed:
                reseed_for(ctx, "step", seeded_rank)
            if first_step and ctx.step == 0:
                first_step(ctx)
            else:
                step(ctx)
        engine.runtime.strategy.finish_step()
        ctx.step += 1
        ctx.lr = engine.optimizers.lr
        timer.lap("optimizer")

        if average:
            average.update(ctx.step)
            timer.lap("averaging")

        hooks.fire("on_step_end", ctx)
        if steps_per_epoch and ctx.step % steps_per_epoch == 0:
            hooks.fire("on_epoch_end", ctx)
        timer.lap("hooks")
        yield
