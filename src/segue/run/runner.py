"""A whole run: plan, rehearse what comes later, then train each stage that is not finished."""

import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from segue import dist
from segue._utils.notices import say
from segue._utils.randomness import preserved
from segue.checkpoint.reading import newest_whole
from segue.config.loading import Config
from segue.engine.context import RunInfo
from segue.errors import InputError, Stopped, suggest
from segue.run import identity
from segue.run.assembly import Start, Training
from segue.run.federating import assemble
from segue.run.plan import Planned, make_plan
from segue.run.records import Records
from segue.run.rehearsal import rehearse_all
from segue.run.stage import StageRun
from segue.runtime.device import configured, pick_device, pick_precision
from segue.runtime.processes import joined, pin_to_cores
from segue.runtime.stops import Stops, handling_signals
from segue.store.folder import MODEL, RunFolder, dated
from segue.store.manifest import Checkpoint, steps_in


@dataclass
class Options:
    new: bool = False
    resume: bool = False
    accept_changes: bool = False
    redo: str | None = None
    until: str | None = None
    reuse: list[Path] = field(default_factory=list)
    instrument: Callable[[Training], None] | None = None
    """Called on each stage once it is built. `verify` attaches its probes so."""


def run(config: Config, out: Path, options: Options) -> tuple[Path, dict[str, Any]]:
    """Returns the run's folder and result."""
    names, stops = [stage.name for stage in config.stages], Stops()
    for flag, name in (("--redo", options.redo), ("--until", options.until)):
        if name is not None and name not in names:
            raise InputError(f"{flag}: the config has no stage {name!r}.{suggest(name, names)}")
    if options.new and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        raise InputError("with --new, each of torchrun's restarts would begin another run; name a folder with --out")
    with config.stages[0].at("runtime", "device"):
        device = pick_device(config.stages[0].settings.runtime.device)
    with preserved(), handling_signals(stops.on_signal), joined(device):
        if any(dist.all_gather(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))):
            options.redo = None  # The first attempt did that, and this one continues it.
        folder = RunFolder(dist.broadcast(dated(out) if options.new else out))
        with folder.claimed() if dist.rank() == 0 else nullcontext():
            dist.barrier()
            result = _Run(config, folder, options, stops).train()
            dist.barrier()
            return folder.path, result


class _Run:
    def __init__(self, config: Config, folder: RunFolder, options: Options, stops: Stops) -> None:
        self.config, self.folder, self.options, self.stops = config, folder, options, stops
        self.names = [stage.name for stage in config.stages]
        self.records = Records(config, folder)

    def train(self) -> dict[str, Any]:
        config, folder, options = self.config, self.folder, self.options
        started = folder.started()
        if started and config.has_live_objects and not (options.resume or options.redo):
            raise InputError(
                f"{folder.path} already holds a run, and Segue cannot tell whether the live objects are the same. "
                "Pass resume=True if they are, or choose another folder"
            )
        kept = started[: self.names.index(options.redo)] if options.redo else started
        self.records.superseded = started[len(kept) :]
        plan = make_plan(config, folder, kept, options.accept_changes)
        plan = plan[: self.names.index(options.until) + 1] if options.until else plan
        if all(each.finished for each in plan) and self._is_concluded(plan) and not self.records.superseded:
            say(f"{folder.path} has finished {plan[-1].name}; there is nothing to train.")
            return folder.result()
        self._reopen_if_damaged(plan, kept)
        rehearse_all([each for each in plan if not each.finished][1:])
        if config.stages[0].settings.runtime.affinity:
            pin_to_cores(pick_device(config.stages[0].settings.runtime.device))
        try:
            for planned in plan:
                if planned.finished:
                    say(f"Reusing the finished stage {planned.name}.")
                else:
                    self._train_stage(planned)
        except BaseException as error:
            self.records.interrupt(error)
            raise
        return self.records.conclude(plan)

    def _is_concluded(self, plan: list[Planned]) -> bool:
        result = self.folder.result()
        if len(plan) < len(self.names):
            return bool(result)
        return result.get("status") == "finished" and (self.folder.path / MODEL).exists()

    def _reopen_if_damaged(self, plan: list[Planned], started: list[str]) -> None:
        """What comes next stands on the last checkpoint of a finished stage. If that is damaged, its end is redone."""
        last = next((each for each in plan if started and each.name == started[-1]), None)
        if last and last.finished and steps_in(self.folder.stage(last.name)):
            whole = self._newest_whole(last.name)
            last.finished = bool(whole and whole.step == self.folder.result(last.name)["step"])

    def _newest_whole(self, stage: str) -> Checkpoint | None:
        return dist.broadcast(newest_whole(self.folder.stage(stage)) if dist.rank() == 0 else None)

    def _train_stage(self, planned: Planned) -> None:
        stage, folder, runtime = planned.stage, self.folder, planned.stage.settings.runtime
        if self.records.announced and any(dist.all_gather(self.stops.requested(runtime.time_limit))):
            raise Stopped(f"Stopped by {self.stops.reason or 'request'} before {stage.name}")
        checkpoint = self._newest_whole(stage.name) if planned.record else None
        if planned.record and not checkpoint:
            if folder.result(stage.name):
                raise InputError(
                    f"{stage.name} has no checkpoint left to go on from; --redo {stage.name} trains it again"
                )
            say(f"{stage.name} has no checkpoint yet, so it starts again from step 0.")
        with stage.at("runtime", "device"):
            device = pick_device(runtime.device)
        start = Start(device, pick_precision(runtime.precision, device))
        if runtime.precision == planned.record.get("settings", {}).get("runtime", {}).get("precision") == "auto":
            start.precision = planned.record["precision"]
        # A checkpoint has all the weights, so the first ones matter only to a hook that looks at the start.
        start.load_weights = not checkpoint or any(
            identity.has_method(hook, "on_stage_start") for hook in stage.settings.hooks.values()
        )
        try:
            start.source = planned.source(folder)
        except InputError:
            if not checkpoint:
                raise
            start.load_weights = False
        record = self.records.stage_record(planned, start, checkpoint)
        if not planned.record and self._adopt(planned, record):
            return
        with ExitStack() as undo:
            undo.enter_context(configured(runtime, device, record["threads"]))
            training = assemble(stage, planned.take_survey(), start, undo)
            if self.options.instrument:
                self.options.instrument(training)
            stage_run = StageRun(training, folder, record["identity"], self.stops, undo)
            self.records.announce()
            before = sum(folder.result(name)["step"] for name in self.names[: planned.position])
            training.ctx.run = RunInfo(folder.path, folder.info()["id"], before, self.config.resolved())
            stage_run.begin(checkpoint)
            self.records.begin(planned, training, record)
            stage_run.run()

    def _adopt(self, planned: Planned, record: dict[str, Any]) -> bool:
        """Copy the stage from another run that has finished the very same one."""
        places = [] if self.config.has_live_objects else self.options.reuse
        others = [RunFolder(path) for place in places for path in (place, *sorted(place.glob("*")))]
        keys = ("identity", "circumstances", "sources", "processes", "threads")
        for other in others:
            theirs = other.record(planned.name)
            if (
                all(theirs.get(key) == record[key] for key in keys)
                and other.result(planned.name)
                and other.path != self.folder.path
            ):
                self.records.announce()
                if dist.rank() == 0:
                    self.folder.adopt(other, planned.name)
                dist.barrier()
                say(f"Reusing the stage {planned.name} from {other.path}.")
                return True
        return False
