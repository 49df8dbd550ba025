"""Driving one stage. After each step, in this order: log, evaluate, save."""

import json
import resource
import sys
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch

from segue import dist
from segue._utils.durations import Duration
from segue._utils.files import read_json, write_json, write_text
from segue._utils.notices import say, warn
from segue.checkpoint.reading import newest_whole, read
from segue.checkpoint.writing import Writer, clear_beyond
from segue.data.fields import describe_input
from segue.engine.loop import steps
from segue.engine.meter import NonFinite
from segue.engine.task import model_of
from segue.errors import InputError, SegueError, Stopped
from segue.optim.freezing import frozen_keys
from segue.run.assembly import Training
from segue.run.journal import Journal, for_json
from segue.run.state import State
from segue.run.weights import write_weights
from segue.runtime.stops import Stops, Watchdog
from segue.store.folder import MODEL, RESULT, TABLES, RunFolder
from segue.store.manifest import Checkpoint


class _Books:
    """What has been done at which step, so that nothing is done twice."""

    def __init__(self, identity: str) -> None:
        self.identity, self.closed, self.logged_at = identity, False, 0
        self.evaluated_at: dict[str, int] = {}
        self.scores: dict[str, Any] = {}
        self.input: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class StageRun:
    def __init__(self, training: Training, folder: RunFolder, identity: str, stops: Stops, undo: ExitStack) -> None:
        self.training, self.folder, self.identity, self.stops, self._undo = training, folder, identity, stops, undo
        self.ctx, self.settings = training.ctx, training.stage.settings
        self.ctx.out = folder.stage(self.ctx.stage)
        self.books = _Books(identity)
        self.books.input = next((each.input for each in training.evaluators.values()), None)
        self.state = State(training, books=self.books)
        checkpoint, evaluate = self.settings.checkpoint, self.settings.evaluate
        self.log_every, self.evaluate_from = self._steps(self.settings.log.every), self._steps(evaluate.start)
        later = sorted((self._steps(each.start), self._steps(each.every)) for each in evaluate.then)
        self.evaluate_every = [(0, self._steps(evaluate.every)), *later]
        self.save_every, self.keep_every = self._steps(checkpoint.every), self._steps(checkpoint.keep_every)

    def begin(self, checkpoint: Checkpoint | None) -> None:
        """A resumed stage starts as it first did, and then has its state replaced."""
        self.ctx.out.mkdir(parents=True, exist_ok=True)
        self.training.hooks.fire("on_stage_start", self.ctx)
        self.state.check()
        if checkpoint:
            self._restore(checkpoint)
            say(f"Resuming {self.ctx.stage} from the checkpoint at step {checkpoint.step}.")

    def run(self) -> None:
        ctx, runtime = self.ctx, self.settings.runtime
        self._forget_later_work()
        self.journal = Journal(self.folder.path, self.training.loggers, ctx, self._undo)
        self.writer = Writer(ctx.out, frozen_keys(ctx.task))
        self._undo.callback(self.writer.close)
        self.watchdog = Watchdog(runtime.watchdog)
        self._undo.callback(self.watchdog.rest)
        self._saved_at, first_step = time.monotonic(), ctx.step
        if runtime.rollbacks and ctx.step == 0:
            self._save()
        while not self.books.closed:
            try:
                self._train()
                self._close()
            except NonFinite as error:
                self._roll_back(error)
        self.writer.wait()
        if ctx.timer.on and ctx.step > first_step:
            say(ctx.timer.report(ctx.step - first_step))
        self._publish()

    def _train(self) -> None:
        ctx, training, timer = self.ctx, self.training, self.ctx.timer
        self._window, self._samples = (time.perf_counter(), ctx.step), 0
        timer.restart()
        self._look_ahead()
        for _ in steps(ctx, training.batches(), training.step, training.hooks, training.average):
            self._after_update()
            if ctx.logs_this_step:
                self._log()
            self.journal.tick(ctx)
            self.journal.write_images(ctx)
            timer.lap("logging")
            if self._evaluation_is_due():
                self._evaluate(("interval",))
            self._agree()
            if ctx.finished:
                return
            if ctx.saving or ctx.pausing:
                self._save()
            if ctx.pausing:
                self.writer.wait()
                raise Stopped(f"Stopped by {self.stops.reason or 'request'} at step {ctx.step} of {ctx.stage}")
            self._look_ahead()

    def _evaluation_is_due(self) -> bool:
        step = self.ctx.step
        every = next(every for start, every in reversed(self.evaluate_every) if step >= start)
        return every > 0 and step % every == 0 and self.evaluate_from <= step < self.ctx.length

    def _look_ahead(self) -> None:
        coming = self.ctx.step + 1
        self.ctx.logs_this_step = coming % self.log_every == 0 or coming == self.ctx.length
        self.watchdog.feed()

    def _after_update(self) -> None:
        ctx = self.ctx
        self._samples += ctx.batch.total
        ctx.log_skipped(ctx.batch)
        if self.books.input is None and ctx.batch.parts:
            self.books.input = describe_input(ctx.batch.parts[0].data) or {}
        if ctx.step == 1 and not ctx.skipped_steps:
            self.training.check_loss_weights()
        if self.settings.runtime.rollbacks:
            self._require_finite()  # At every step, so that the batch to blame is the one that is skipped.
        self.writer.poll()

    def _agree(self) -> None:
        """All processes act on a request that any of them has."""
        ctx, seconds = self.ctx, self.settings.checkpoint.every.seconds
        ctx.pausing |= self.stops.requested(self.settings.runtime.time_limit)
        ctx.saving |= any(every and ctx.step % every == 0 for every in (self.save_every, self.keep_every))
        ctx.saving |= bool(seconds and time.monotonic() - self._saved_at >= seconds)
        if dist.size() > 1:
            requests = dist.all_reduce(torch.tensor([ctx.stopping, ctx.pausing, ctx.saving], dtype=torch.int32), "max")
            ctx.stopping, ctx.pausing, ctx.saving = map(bool, requests.tolist())

    def _log(self) -> None:
        ctx, now = self.ctx, time.perf_counter()
        line = {"stage": ctx.stage, "step": ctx.step, "epoch": ctx.epoch, **ctx.meter.take(), "lr": ctx.lr}
        if (taken := ctx.step - self._window[1]) > 0:
            line |= {"time/samples_per_s": self._samples / (now - self._window[0]), **ctx.timer.take(taken)}
            line["time/peak_memory_mb"] = _peak_memory(ctx.device) / 2**20
        self.journal.write(line)
        self.books.logged_at, self._window, self._samples = ctx.step, (now, ctx.step), 0

    def _evaluate(self, occasions: tuple[str, ...]) -> None:
        ctx, training, started = self.ctx, self.training, time.perf_counter()
        due = [
            name
            for name in training.evaluators
            if training.split_settings[name].when in occasions and self.books.evaluated_at.get(name) != ctx.step
        ]
        if not due:
            return
        self.watchdog.rest()
        self._require_finite()
        with self._scored_weights():
            lines = {name: training.evaluators[name].run(ctx) for name in due}
        scores = {key: value for line in lines.values() for key, value in line.items()}
        with ctx.logging_as(due[-1]) as meter:
            training.hooks.fire("on_evaluation", ctx, dict(scores))
            lines[due[-1]] |= meter.take()
        for name, line in lines.items():
            self.journal.write({"stage": ctx.stage, "step": ctx.step, **line})
            self.books.evaluated_at[name], self.books.scores[name] = ctx.step, line
        self.journal.write_images(ctx)
        self._write_tables(due)
        if training.best and training.best.update(ctx.step, scores):
            ctx.save()
        self._window = self._window[0] + time.perf_counter() - started, self._window[1]
        ctx.timer.lap("evaluation")

    def _write_tables(self, splits: list[str]) -> None:
        tables = {name: found for name in splits if (found := self.training.evaluators[name].tables())}
        if tables and dist.rank() == 0:
            write_text(self.ctx.out / TABLES, json.dumps(read_json(self.ctx.out / TABLES) | tables))

    def _save(self) -> None:
        ctx, keep, every = self.ctx, self.settings.checkpoint.keep, self.keep_every
        self._require_finite()
        best = self.training.best and self.training.best.step

        def survivors(found: list[int]) -> set[int]:
            return {*found[-keep:], *(step for step in found if step == best or (every and step and step % every == 0))}

        self.journal.flush()
        self.writer.save(ctx.step, self.state.state_dict(), survivors, self.journal.sync)
        ctx.saving, self._saved_at = False, time.monotonic()
        ctx.timer.lap("saving")

    def _close(self) -> None:
        if self.books.logged_at != self.ctx.step:
            self._log()
        self._evaluate(("interval", "end"))
        self.training.hooks.fire("on_stage_end", self.ctx)
        self.ctx.runtime.strategy.finish_step()
        self.journal.write_images(self.ctx)
        self.books.closed = True
        self._save()

    def _publish(self) -> None:
        ctx, best = self.ctx, self.training.best
        with self._scored_weights():
            write_weights(model_of(ctx.task), ctx.out / MODEL)
        result = {
            "status": "finished",
            "stage": ctx.stage,
            "step": ctx.step,
            "metrics": {k: v for name in self.training.evaluators for k, v in self.books.scores.get(name, {}).items()},
            "higher_is_better": {key: value for key, value in ctx.directions.items() if value is not None},
            "weights": "average" if self.training.scores_average else "live",
            "best": None,
            "totals": self.training.totals(),
            "input": self.books.input,
            "stopped_early": ctx.step < ctx.length,
            "skipped_steps": ctx.skipped_steps,
        }
        if best and best.step is not None:
            place = Checkpoint(ctx.out, best.step).folder.relative_to(self.folder.path).as_posix()
            mode = "max" if best.sign > 0 else "min"
            result["best"] = {
                "metric": best.metric,
                "mode": mode,
                "value": best.value,
                "step": best.step,
                "checkpoint": place,
            }
        if dist.rank() == 0:
            write_json(ctx.out / RESULT, for_json(result))
        dist.barrier()

    def _require_finite(self) -> None:
        self.ctx.meter.settle()
        trained = {name: each for name, each in self.ctx.task.named_parameters() if each.requires_grad}
        local = [getattr(each, "to_local", each.detach)().detach() for each in trained.values()]
        # A sum is far cheaper than a test of every entry, and is finite only if all of them are.
        sums = torch.stack([each.sum(dtype=None if each.is_complex() else torch.float32).abs() for each in local])
        broken = dist.all_reduce((~sums.isfinite()).int().cpu(), "max").tolist()
        if any(broken):
            raise NonFinite(self.ctx.step, f"the weights of {list(trained)[broken.index(1)]} are non-finite")

    def _roll_back(self, error: NonFinite) -> None:
        ctx, allowed = self.ctx, self.settings.runtime.rollbacks
        self.writer.wait()
        checkpoint = dist.broadcast(newest_whole(ctx.out) if dist.rank() == 0 else None)
        if len(ctx.skipped_steps) >= allowed or checkpoint is None:
            kept = f"The checkpoint at step {checkpoint.step} is untouched." if checkpoint else ""
            hint = (
                f"All {allowed} rollbacks are used up."
                if allowed
                else "runtime.rollbacks=N skips up to N such batches."
            )
            raise SegueError(f"{ctx.stage}: {error}. {hint} {kept}".strip()) from error
        warn(f"{error}; rolling back to step {checkpoint.step} and skipping that batch")
        ctx.skipped_steps, ctx.phase = [*ctx.skipped_steps, error.step], None
        self._restore(checkpoint)
        self._forget_later_work()

    def _restore(self, checkpoint: Checkpoint) -> None:
        try:
            self.state.load_state_dict(read(checkpoint, None, self.ctx.runtime.place, verified=True))
        except InputError as error:
            raise InputError(f"cannot resume from {checkpoint.folder}: {error}") from error
        if self.books.identity != self.identity:  # Amended since, so it may have further to go.
            self.books.identity, self.books.closed, self.ctx.stopping = self.identity, False, False

    def _forget_later_work(self) -> None:
        if dist.rank() == 0:
            clear_beyond(self.ctx.out, self.ctx.step)
            self.folder.rewind([self.ctx.stage], self.ctx.step)
        dist.barrier()

    def _scored_weights(self) -> AbstractContextManager[None]:
        average = self.training.average
        return average.applied() if average and self.training.scores_average else nullcontext()

    def _steps(self, interval: Duration | None) -> int:
        """Zero for an interval that is absent, or is a time."""
        return self.ctx.clock.steps(interval) if interval and interval.seconds is None else 0


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
