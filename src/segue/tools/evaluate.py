"""`segue eval`."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from segue import dist
from segue._utils.durations import Clock
from segue._utils.notices import say, warn
from segue.checkpoint.reading import read
from segue.data.datasets import classes_of, members
from segue.data.streams import make_dataset
from segue.engine.context import Context
from segue.errors import InputError, suggest
from segue.optim.optimizers import Optimizers
from segue.run.assembly import Start
from segue.run.federating import FederatedTraining
from segue.run.streams import make_evaluator
from segue.run.survey import build_datasets
from segue.runtime.device import configured, pick_device
from segue.runtime.processes import default_threads, joined
from segue.runtime.runtime import Runtime
from segue.store.folder import split_address
from segue.store.manifest import Checkpoint, Damaged, steps_in
from segue.tools.trained import Opened

_PATIENCE = 120
"""Seconds to wait for a run to appear."""


def score(
    address: str, overrides: list[str], splits: list[str], weights: str | None, follow: bool
) -> Iterator[dict[str, Any]]:
    """One line of scores per checkpoint. Nothing is written into the run."""
    with ExitStack() as group, ExitStack() as undo:
        opened, scorer = None, None
        for place in _as_they_appear(address) if follow else [address]:
            try:
                if opened is None or place.rpartition(":")[0] != f"{opened.folder.path}:{opened.stage.name}":
                    undo.close()
                    opened = Opened(place, overrides, weights)
                    group.enter_context(joined(pick_device(opened.stage.settings.runtime.device)))
                    scorer = _scorer(opened, splits, undo)
                else:
                    opened.checkpoint = Checkpoint(opened.checkpoint.stage, int(place.rpartition(":")[2]))
                assert scorer is not None
                yield scorer()
            except Damaged as error:
                if not follow:
                    raise
                warn(f"skipping {place}, which the run may have pruned: {error}")


def _as_they_appear(address: str) -> Iterator[str]:
    for waited in itertools.count():
        try:
            folder, parts = split_address(address)
            break
        except InputError:
            if waited == _PATIENCE:
                raise
            say(f"Waiting for {address} to start.") if not waited else None
            time.sleep(1)
    if len(parts) > 1 or (parts and parts[0] not in folder.info()["stages"]):
        raise InputError(f"--follow takes a run or one of its stages: {', '.join(folder.info()['stages'])}")
    done: set[str] = set()
    while True:
        live = folder.is_live()  # Asked first, so that the last checkpoint is not missed.
        stages = [name for name in folder.started() if name in parts[:1] or not parts]
        found = (f"{folder.path}:{name}:{step}" for name in stages for step in steps_in(folder.stage(name)))
        if place := next((each for each in found if each not in done), None):
            done.add(place)
            yield place
        elif live:
            time.sleep(0.5)
        else:
            return


def _scorer(opened: Opened, wanted: list[str], undo: ExitStack) -> Callable[[], dict[str, Any]]:
    stage, record = opened.stage, opened.record
    settings, device = stage.settings, pick_device(stage.settings.runtime.device)
    precision = record["precision"] if settings.runtime.precision == "auto" else settings.runtime.precision
    threads = min(record["threads"], default_threads())
    undo.enter_context(configured(settings.runtime, device, settings.runtime.threads or threads))
    settings.runtime.strategy = "auto"
    training = None
    if settings.federation:
        training = FederatedTraining(
            stage, build_datasets(stage, manual=True), Start(device, precision, load_weights=False), undo
        )
        ctx, evaluators = training.ctx, {name: training.evaluator(name) for name in _chosen(training.splits(), wanted)}
    else:
        task, runtime = opened.build_task(), Runtime(stage, opened.builder, device, precision)
        runtime.prepare(task, undo)
        clock = Clock(record["length"], record["steps_per_epoch"])
        ctx = Context(stage.name, settings.seed, clock, task, Optimizers(task, stage, opened.builder), runtime)
        ctx.loss_weights = opened.builder.build(getattr(settings.task, "extras", {}).get("loss_weights", {}))
        ctx.classes, ctx.out, evaluators = opened.classes, Path(undo.enter_context(tempfile.TemporaryDirectory())), {}
        for name in _chosen(settings.data.splits, wanted):
            split = settings.data.splits[name]
            with stage.at("data", name), dist.rank_zero_first():
                dataset = _numbered_as_trained(make_dataset(split, opened.builder), opened.classes)
            evaluators[name] = make_evaluator(stage, ("data", name), split, dataset, ctx, opened.builder)
            undo.callback(evaluators[name].stream.close)

    def scores() -> dict[str, Any]:
        opened.load_weights(ctx.task)
        if training:
            state = read(opened.checkpoint, ["loop", *(f"data.{name}" for name in evaluators)], ctx.runtime.place)
            training.step.load_state_dict(state.pop("loop"))
            for name, history in state.items():
                if hasattr(evaluator := evaluators[name.removeprefix("data.")], "load_state_dict"):
                    evaluator.load_state_dict(history)
        ctx.step = opened.checkpoint.step
        found = {key: value for evaluator in evaluators.values() for key, value in evaluator.run(ctx).items()}
        return {"stage": stage.name, "step": ctx.step, "weights": opened.weights, **found}

    return scores


def _chosen(splits: Any, wanted: list[str]) -> list[str]:
    if not splits:
        raise InputError(
            "the run has no evaluation split; add one with an override, as in data.test.dataset={type: ...}"
        )
    for name in set(wanted) - set(splits):
        raise InputError(f"the run has no split {name!r}.{suggest(name, splits)}")
    return wanted or list(splits)


def _numbered_as_trained(dataset: Any, classes: list[str] | None) -> Any:
    for member in members(dataset):
        if classes and hasattr(member, "use_classes"):
            for name in set(member.classes) - set(classes):
                raise InputError(f"the model was not trained on the class {name!r}.{suggest(name, classes)}")
            member.use_classes(classes)
    own = classes_of(dataset) or []
    for number, (theirs, trained) in enumerate(zip(own, classes or (), strict=False)):
        if theirs != trained and classes and theirs in classes:
            raise InputError(f"class {number} is {theirs!r} here, and was {trained!r} in training")
    return dataset
