"""What a run writes about itself: `run.json`, `result.json`, its config and each stage's record."""

import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from segue import dist
from segue._utils.files import write_json, write_text
from segue._utils.notices import say, warn
from segue.config.loading import Config, to_yaml
from segue.errors import SegueError, Stopped
from segue.run import identity, provenance
from segue.run.assembly import Start, Training
from segue.run.plan import Planned
from segue.runtime.device import pick_device
from segue.runtime.processes import default_threads
from segue.store.folder import CONFIG, FORMAT, RECORD, RESULT, RUN, RunFolder
from segue.store.manifest import Checkpoint
from segue.store.status import forgetting


class Records:
    """Every process calls these, and rank 0 alone writes."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self.config, self.folder = config, folder
        self.names = [stage.name for stage in config.stages]
        self.threads = default_threads()
        self.superseded: list[str] = []
        """The stages whose results are to be moved aside."""
        self.announced = False

    def stage_record(self, planned: Planned, start: Start, checkpoint: Checkpoint | None) -> dict[str, Any]:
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

    def announce(self) -> None:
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

    def begin(self, planned: Planned, training: Training, record: dict[str, Any]) -> None:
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

    def interrupt(self, error: BaseException) -> None:
        if dist.rank() == 0 and self.announced and self.folder.result().get("status") == "running":
            outcome = {"status": "stopped"} if isinstance(error, Stopped) else {"status": "failed", "error": str(error)}
            with suppress(SegueError):  # The disk may be the cause.
                write_json(self.folder.path / RESULT, outcome)

    def conclude(self, plan: list[Planned]) -> dict[str, Any]:
        stages = {each.name: self.folder.result(each.name) for each in plan}
        status = "finished" if len(plan) == len(self.names) else "unfinished"
        result = stages[plan[-1].name] | {"status": status, "stages": stages}
        result |= {"forgetting": found} if (found := forgetting(stages)) else {}
        if dist.rank() == 0:
            write_text(self.folder.path / CONFIG, to_yaml(self.config.resolved(anywhere=True)))
            self.folder.publish_weights(plan[-1].name)
            write_json(self.folder.path / RESULT, result)
        return result
