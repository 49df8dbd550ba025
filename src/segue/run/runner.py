"""A whole run: plan, rehearse what comes later, then train each stage that is not finished."""

import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from segue import dist
from segue.checkpoint.manifest import Checkpoint, steps_in
from segue.checkpoint.reading import newest_whole
from segue.config.loading import Config, to_yaml
from segue.engine.context import RunInfo
from segue.errors import InputError, SegueError, Stopped, suggest
from segue.files import write_json, write_text
from segue.notices import say, warn
from segue.randomness import preserved
from segue.run import identity, provenance
from segue.run.assembly import Start, Training
from segue.run.federating import assemble
from segue.run.folder import CONFIG, FORMAT, MODEL, RECORD, RESULT, RUN, RunFolder, dated
from segue.run.plan import Planned, make_plan
from segue.run.rehearsal import rehearse_all
from segue.run.stage import StageRun
from segue.run.status import forgetting
from segue.runtime.device import configured, pick_device, pick_precision
from segue.runtime.processes import default_threads, joined, pin_to_cores
from segue.runtime.stops import Stops, handling_signals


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
    """Every process reads the folder, and rank 0 alone writes to it."""

    def __init__(self, config: Config, folder: RunFolder, options: Options, stops: Stops) -> None:
        self.config, self.folder, self.options, self.stops = config, folder, options, stops
        self.names = [stage.name for stage in config.stages]
        self.threads = default_threads()
        self.announced = False

    def train(self) -> dict[str, Any]:
        config, folder, options = self.config, self.folder, self.options
        started = folder.started()
        if started and config.has_live_objects and not (options.resume or options.redo):
            raise InputError(
                f"{folder.path} already holds a run, and Segue cannot tell whether the live objects are the same. "
                "Pass resume=True if they are, or choose another folder"
            )
        kept = started[: self.names.index(options.redo)] if options.redo else started
        self.superseded = started[len(kept) :]
        plan = make_plan(config, folder, kept, options.accept_changes)
        plan = plan[: self.names.index(options.until) + 1] if options.until else plan
        if all(each.finished for each in plan) and self._is_concluded(plan) and not self.superseded:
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
            self._record_interruption(error)
            raise
        return self._conclude(plan)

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
        if self.announced and any(dist.all_gather(self.stops.requested(runtime.time_limit))):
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
        record = self._record(planned, start, checkpoint)
        if not planned.record and self._adopt(planned, record):
            return
        with ExitStack() as undo:
            undo.enter_context(configured(runtime, device, record["threads"]))
            training = assemble(stage, planned.take_survey(), start, undo)
            if self.options.instrument:
                self.options.instrument(training)
            stage_run = StageRun(training, folder, record["identity"], self.stops, undo)
            self._announce()
            before = sum(folder.result(name)["step"] for name in self.names[: planned.position])
            training.ctx.run = RunInfo(folder.path, folder.info()["id"], before, self.config.resolved())
            stage_run.begin(checkpoint)
            self._begin(planned, training, record)
            stage_run.run()

    def _record(self, planned: Planned, start: Start, checkpoint: Checkpoint | None) -> dict[str, Any]:
        settings, before = planned.stage.settings, planned.record
        same_launch = before.get("processes") == dist.size()
        record = before | {
            "position": planned.position,
            "settings": planned.essence,
            "facts": planned.facts,
            "precision": start.precision,
            "processes": dist.size(),
            "threads": settings.runtime.threads or (before["threads"] if same_launch else self.threads),
            "circumstances": identity.digest(
                identity.circumstances(settings),
                planned.parent and self.folder.record(planned.parent[0])["circumstances"],
            ),
        }
        if checkpoint is None:
            parent = (
                [self.folder.record(planned.parent[0])["identity"], start.source and start.source.step]
                if planned.parent
                else None
            )
            own = identity.digest(planned.name, planned.essence, start.precision, parent)
            return record | {"identity": own, "amendments": [], "sources": identity.source_digests(settings)}
        if planned.changes:
            record["amendments"] = [*before["amendments"], {"step": checkpoint.step, "changes": planned.changes}]
            record["identity"] = identity.digest(before["identity"], planned.essence, checkpoint.step)
        return record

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
                self._announce()
                if dist.rank() == 0:
                    self.folder.adopt(other, planned.name)
                dist.barrier()
                say(f"Reusing the stage {planned.name} from {other.path}.")
                return True
        return False

    def _announce(self) -> None:
        """The first writes of this start. Nothing before them has changed the folder."""
        folder = self.folder
        if not self.announced and dist.rank() == 0:
            home = self.config.folders[-1] if self.config.folders else Path.cwd()
            environment = provenance.environment(pick_device(self.config.stages[0].settings.runtime.device), home)
            info = folder.info() or {"format": FORMAT, **environment, "starts": [], "changes": []}
            last = (info["starts"] or [environment])[-1]
            if differing := [key for key in ("versions", "hardware") if last[key] != environment[key]]:
                warn(f"the {' and '.join(differing)} have changed since the last start, so the bits may too")
            if self.superseded:
                say(f"Moved the old results of {', '.join(self.superseded)} to {folder.set_aside(self.superseded)}.")
            if self.superseded or "id" not in info:
                info["id"] = uuid.uuid4().hex
            info["starts"].append({"time": provenance.now(), "directory": str(Path.cwd()), **environment})
            write_json(folder.path / RUN, info | {"stages": self.names})
        self.announced = True
        dist.barrier()

    def _begin(self, planned: Planned, training: Training, record: dict[str, Any]) -> None:
        """The stage is built and its state fits, so the folder may now say that it is running with these settings."""
        folder, ctx = self.folder, training.ctx
        if planned.changes:
            ctx.optimization.schedule(ctx.progress)
            say("\n  ".join([f"Accepted at step {ctx.step} of {ctx.stage}:", *planned.changes]))
            if ctx.lr is not None and ctx.optimization.lr not in (None, ctx.lr):
                say(f"The rate jumps from {ctx.lr:.3g} to {ctx.optimization.lr:.3g}.")
        record |= {
            "length": ctx.length,
            "steps_per_epoch": ctx.clock.steps_per_epoch,
            "weights": "average" if training.scores_average else "live",
        }
        if dist.rank() == 0:
            info = folder.info()
            info["starts"][-1].setdefault("stages", []).append(
                {"stage": ctx.stage, "step": ctx.step, "threads": record["threads"]}
            )
            if planned.changes:
                info["changes"].append(
                    {"time": provenance.now(), "stage": ctx.stage, "step": ctx.step, "changes": planned.changes}
                )
            write_json(folder.path / RESULT, {"status": "running"})
            (ctx.out / RESULT).unlink(missing_ok=True)
            write_json(ctx.out / RECORD, record)
            write_json(folder.path / RUN, info)
            write_text(folder.path / CONFIG, to_yaml(self.config.resolved(anywhere=True)))
        trainable = sum(each.numel() for each in ctx.task.parameters() if each.requires_grad)
        where = f"{ctx.device.type}{f' x {dist.size()}' if dist.size() > 1 else ''}, {record['precision']}"
        say(
            f"Training {ctx.stage} in {folder.path}: {ctx.length:,} steps, {trainable:,} trainable parameters, {where}."
        )

    def _record_interruption(self, error: BaseException) -> None:
        if dist.rank() == 0 and self.announced and self.folder.result().get("status") == "running":
            outcome = {"status": "stopped"} if isinstance(error, Stopped) else {"status": "failed", "error": str(error)}
            with suppress(SegueError):  # The disk may be the cause.
                write_json(self.folder.path / RESULT, outcome)

    def _conclude(self, plan: list[Planned]) -> dict[str, Any]:
        stages = {each.name: self.folder.result(each.name) for each in plan}
        status = "finished" if len(plan) == len(self.names) else "unfinished"
        result = stages[plan[-1].name] | {"status": status, "stages": stages}
        result |= {"forgetting": found} if (found := forgetting(stages)) else {}
        if dist.rank() == 0:
            write_text(self.folder.path / CONFIG, to_yaml(self.config.resolved(anywhere=True)))
            self.folder.publish_weights(plan[-1].name)
            write_json(self.folder.path / RESULT, result)
        return result
