"""Looking for the mistakes in a stage's data that would give a wrong result without an error.

Samples are loaded in forked copies of this process, for a limited time. A dataset that is too slow for that is not
checked.
"""

import dataclasses
import itertools
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import Subset

from segue import protocols
from segue._utils import forks, reach
from segue._utils.digests import sample_digest
from segue._utils.notices import warn
from segue.build.datasets import StageData, new_builder
from segue.build.streams import build_stream
from segue.config.loading import Stage
from segue.config.nodes import KeyPath, dotted
from segue.config.sections import EvalSplit
from segue.data import datasets, wrappers
from segue.data.batches import BatchSplitter
from segue.data.overlap import Overlap, count_overlap
from segue.runtime.topology import Group

_SAMPLES_TO_COMPARE = 8
_MOST_SPLITS = 8
"""Of a stage with more, such as one with many named clients, only the first are loaded."""


@dataclasses.dataclass
class _TwoReadings:
    first: list[int]
    second: list[int]
    lacks_last_sample: bool


def check_data(stage: Stage, data: StageData, group: Group, seconds: float) -> None:
    """Every process of the group calls this."""
    splits = stage.settings.all_splits()
    _check_lengths_agree(stage, data, group)
    for path, dataset in data.datasets.items():
        _check_class_numbers(path, dataset, data.facts["classes"])
        if splits[path].workers:
            _check_connections(path, dataset)
    if not forks.CAN_FORK:
        return

    paths = list(data.datasets)[:_MOST_SPLITS]
    evaluated = [path for path in paths if isinstance(splits[path], EvalSplit) and group.is_first]
    # An iterable is read in a second copy too, which shows whether it draws from something unseeded.
    iterables = [path for path in paths if datasets.is_iterable(data.datasets[path])]
    questions: dict[tuple[str, KeyPath], Callable[[], Any]] = {}
    questions |= {("read", path): partial(_read_twice, stage, data, path) for path in paths}
    questions |= {("again", path): partial(_read_twice, stage, data, path) for path in iterables}
    questions |= {("overlap", path): partial(_overlap_with_training, data, path, seconds / 2) for path in evaluated}
    answers = dict(zip(questions, forks.in_copies(list(questions.values()), seconds), strict=True))
    for path in paths:
        readings = answers["read", path]
        if readings and (again := answers.get(("again", path))) and again.first != readings.first:
            readings.second = again.first
        _report_readings(path, data.datasets[path], readings, group)
        overlap = answers.get(("overlap", path))
        if overlap and overlap.shared:
            _report_overlap(path, overlap)


def _check_lengths_agree(stage: Stage, data: StageData, group: Group) -> None:
    for path, dataset in data.datasets.items():
        lengths = group.all_gather(None if datasets.is_iterable(dataset) else len(dataset))
        if len(set(lengths)) > 1:
            reason = f"has another length on each process ({', '.join(map(str, lengths))})"
            raise stage.error(path, f"{reason}. Give every process the whole dataset; Segue shares the batches out")


def _check_class_numbers(path: KeyPath, dataset: wrappers.AnyDataset, trained: list[str] | None) -> None:
    numbers = {name: number for number, name in reversed(list(enumerate(trained or ())))}
    for member in (dataset, *wrappers.members(dataset)):
        names = datasets.classes_of(member) or []
        for number, name in enumerate(names):
            is_the_same = trained is not None and trained[number : number + 1] == [name]
            if name in numbers and not is_the_same:
                warn(
                    f"{dotted(path)}: the class {name!r} is number {number} here and {numbers[name]} in the training "
                    "data, so its labels mean other classes. Give every dataset the same `classes`"
                )
                return


def _check_connections(path: KeyPath, dataset: wrappers.AnyDataset) -> None:
    """A file is opened again in each worker, but a connection cannot be."""
    for route, value in reach.reachable(dataset):
        if isinstance(value, socket.socket) and value.fileno() >= 0:
            warn(
                f"{dotted(path)}: the dataset holds an open connection ({dotted(route)}), which its workers would "
                "share, so they could get each other's answers. Connect on first use in `__getitem__`, or set workers=0"
            )
            return


def _read_twice(stage: Stage, data: StageData, path: KeyPath) -> _TwoReadings:
    """A few samples through all their transforms, under the same seeds both times."""
    split = dataclasses.replace(stage.settings.all_splits()[path].in_plain_order(), batch_transforms=[])
    dataset = data.datasets[path]
    lacks_last_sample = False
    if not datasets.is_iterable(dataset):
        try:
            dataset[len(dataset) - 1]
        except (IndexError, KeyError):
            lacks_last_sample = True
        dataset = Subset(dataset, wrappers.spread_indices(len(dataset), _SAMPLES_TO_COMPARE))
    if lacks_last_sample:
        return _TwoReadings([], [], True)

    cpu = torch.device("cpu")
    stream = build_stream(path, split, dataset, new_builder(stage), splitter=BatchSplitter(1), seed=0, device=cpu)
    components = [*wrappers.members(dataset), stream.pipeline.collate, *stream.pipeline.named_transforms().values()]

    def read() -> list[int]:
        batches = itertools.islice(stream.one_pass(), _SAMPLES_TO_COMPARE)
        return [sample_digest([part.data for part in batch.micro_batches]) for batch in batches]

    first = read()
    if datasets.is_iterable(dataset):
        # In the main process, a pass may depend on those before it: a resume replays their beginnings.
        may_change = not stage.settings.all_splits()[path].workers
    else:
        may_change = any(map(_declares_state, components))
    return _TwoReadings(first, first if may_change else read(), False)


def _declares_state(component: object) -> bool:
    save = protocols.ask(protocols.Stateful, component).state_dict
    return bool(save and save())


def _report_readings(path: KeyPath, dataset: wrappers.AnyDataset, readings: _TwoReadings | None, group: Group) -> None:
    name = dotted(path)
    is_repeatable = readings is not None and readings.first == readings.second
    on_each_process = group.all_gather(readings.first if readings and is_repeatable else None)
    if readings is None:
        return
    if readings.lacks_last_sample:
        warn(f"{name}: the dataset's length is {len(dataset):,}, but it has no sample {len(dataset) - 1:,}")
    elif not is_repeatable:
        warn(
            f"{name} gives other samples when it is read again under the same seeds, so this run cannot be repeated "
            "or resumed exactly, and depends on its workers. Draw from the global generators of torch, NumPy or "
            "`random`, and keep any counter in a `state_dict`"
        )
    elif not datasets.is_iterable(dataset) and any(theirs not in (None, readings.first) for theirs in on_each_process):
        warn(
            f"{name}: one index gives different samples on different processes, so some samples are seen twice and "
            "others never. Build the same whole dataset on each, in a fixed order; Segue shares the batches out"
        )


def _overlap_with_training(data: StageData, path: KeyPath, seconds: float) -> Overlap:
    train_path = (*path[:-1], "train")
    return count_overlap(data.datasets[train_path], data.datasets[path], path in data.same_source_as_training, seconds)


def _report_overlap(path: KeyPath, overlap: Overlap) -> None:
    count = f"{overlap.shared:,} of its {overlap.compared:,} samples"
    if not overlap.is_exact:
        count = f"at least {overlap.shared:,} of the {overlap.compared:,} samples that were compared"
    warn(
        f"{dotted(path)} overlaps the training data: {count} are in both, so its scores are too good. To cut one "
        "dataset in two, give the splits ranges that meet, as in `subset: {stop: 800}` and `subset: {start: 800}`"
    )
