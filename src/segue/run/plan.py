"""Comparing a config with what a run folder holds: which stages are reused, resumed, amended or refused."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from segue._utils.notices import warn
from segue.config.loading import Config, Stage
from segue.config.spec import render
from segue.errors import ConfigError, InputError, suggest
from segue.run import identity, pretrained
from segue.run.survey import Survey, build_datasets, infer_arguments
from segue.store.folder import RunFolder, find_checkpoint, split_address
from segue.store.manifest import Checkpoint


@dataclass
class Planned:
    stage: Stage
    position: int
    parent: list[str] | None
    """The earlier stage that it starts from, and `best` if not from its end."""
    essence: dict[str, Any]
    survey: Survey | None
    """Kept only for the stage that trains next, since datasets can be large."""
    facts: dict[str, Any]
    record: dict[str, Any] = field(default_factory=dict)
    """Empty unless the stage has started."""
    changes: list[str] = field(default_factory=list)
    finished: bool = False

    @property
    def name(self) -> str:
        return self.stage.name

    def source(self, folder: RunFolder) -> Checkpoint | None:
        """The checkpoint whose weights carry over. An error if that, or any pretrained weights, are gone."""
        with self.stage.at("pretrained"):
            for entry in pretrained.pretrained_of(self.stage.settings):
                if isinstance(entry.source, Path):
                    pretrained.locate(entry.source)
        with self.stage.at("start_from"):
            if self.parent:
                return find_checkpoint(folder, self.parent)
            return (
                find_checkpoint(*split_address(external)) if (external := _external(self.stage, self.parent)) else None
            )

    def take_survey(self) -> Survey:
        survey, self.survey = self.survey or build_datasets(self.stage), None
        return survey


def make_plan(
    config: Config, folder: RunFolder | None, started: list[str], accept_changes: bool = False
) -> list[Planned]:
    """`started` are the stages whose results are to be kept. Also fills in the arguments that the data decides."""
    names = [stage.name for stage in config.stages]
    if folder and started != names[: len(started)]:
        first = next((new for old, new in zip(started, names, strict=False) if old != new), None)
        remedy = f"--redo {first} trains from there and moves the old results aside" if first else "--until stops early"
        if first is not None and started == ["main"]:
            remedy += ". To keep what is trained, call the first stage `main`"
        raise InputError(
            f"{folder.path} has started {', '.join(started)}, but the config's stages are {', '.join(names)}. {remedy}"
        )
    plan: list[Planned] = []
    for position, stage in enumerate(config.stages):
        record = folder.record(stage.name) if folder and stage.name in started else {}
        planned = _plan_stage(stage, position, config.stages[:position], record)
        if folder and record:
            planned.changes = list(identity.differences(record["settings"], planned.essence, render(stage.settings)))
            if planned.changes and not (accept_changes and stage.name == started[-1]):
                raise InputError(_refusal(folder, planned, stage.name == started[-1]))
            planned.finished = bool(folder.result(stage.name)) and not planned.changes
            _warn_of_changed_source(planned)
        if planned.finished or any(earlier.survey for earlier in plan):
            planned.survey = None
        plan.append(planned)
    return plan


def _plan_stage(stage: Stage, position: int, earlier: list[Stage], record: dict[str, Any]) -> Planned:
    parent, survey = _parent(stage, earlier), build_datasets(stage)
    found = {"fingerprints": survey.fingerprints()}
    then, facts = record.get("settings", {}), record.get("facts", {})
    survey.facts["of"] = identity.digest(identity.essence(stage.settings)["data"], found)
    if facts.get("of") == survey.facts["of"]:
        survey.facts = facts  # So that resuming loads no sample from before its step.
    infer_arguments(stage, survey)
    origins: dict[str, Any] = {"start_from": ":".join(parent)} if parent else {}
    external: dict[str, Any] = {"start_from": _external(stage, parent)}
    external |= {
        f"pretrained.{index}": each.source for index, each in enumerate(pretrained.pretrained_of(stage.settings))
    }
    for key, source in external.items():
        try:
            origins |= {key: pretrained.describe_source(source)} if source else {}
        except InputError as error:
            if key not in then.get("weights", {}):  # A stage that has started can do without its source.
                if isinstance(error, ConfigError):
                    raise
                hint = suggest(source, [each.name for each in earlier]) if key == "start_from" else ""
                raise stage.error((key.partition(".")[0],), f"{error}.{hint}") from error
            origins[key] = then["weights"][key]
    essence = identity.essence(stage.settings) | found | ({"weights": origins} if origins else {})
    return Planned(stage, position, parent, essence, survey, survey.facts, record)


def _parent(stage: Stage, earlier: list[Stage]) -> list[str] | None:
    wanted = stage.settings.start_from
    if wanted is None or wanted == "best":
        if wanted and not earlier:
            raise stage.error(("start_from",), "there is no earlier stage to take the best checkpoint of")
        parts = [earlier[-1].name, *([wanted] if wanted else [])] if earlier else []
    else:
        parts = wanted.split(":")
    source = next((each for each in earlier if parts and each.name == parts[0]), None)
    if source is None:
        return None
    if parts[1:] not in ([], ["best"], ["final"]):
        raise stage.error(("start_from",), f"an earlier stage is named as {parts[0]} or {parts[0]}:best")
    if parts[1:] == ["best"] and source.settings.evaluate.best is None:
        raise stage.error(("start_from",), f"{source.name} keeps no best checkpoint; give it `evaluate.best`")
    return parts if parts[1:] == ["best"] else parts[:1]


def _external(stage: Stage, parent: list[str] | None) -> str | None:
    return None if parent or stage.settings.start_from == "scratch" else stage.settings.start_from


def _refusal(folder: RunFolder, planned: Planned, is_latest: bool) -> str:
    options = [
        *(["--accept-changes  go on from where it is, with these changes"] if is_latest else []),
        f"--redo {planned.name}  train from this stage again, and move the old results aside",
        "--new or --out DIR  start another run",
    ]
    head = f"{folder.path}: the stage {planned.name} was started with other settings:"
    late = "" if is_latest else " Later stages stand on it, so --accept-changes cannot apply."
    return (
        "\n  ".join([head, *planned.changes]) + f"\nNothing was changed.{late} Choose one:\n  " + "\n  ".join(options)
    )


def _warn_of_changed_source(planned: Planned) -> None:
    now = identity.source_digests(planned.stage.settings)
    if changed := [name for name, digest in planned.record["sources"].items() if now.get(name, digest) != digest]:
        warn(
            f"the source of {', '.join(changed)} has changed since {planned.name} ran; "
            f"--redo {planned.name} trains it again"
        )
