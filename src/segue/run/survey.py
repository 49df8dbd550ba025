"""A stage's datasets, and the arguments that they decide."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from segue import dist
from segue._utils.randomness import reseed
from segue._utils.seeds import derive
from segue.config import settings
from segue.config.building import Builder
from segue.config.checking import is_inferred
from segue.config.loading import Stage
from segue.config.nodes import KeyPath, dotted
from segue.config.signatures import signature_of
from segue.config.spec import Spec, walk
from segue.data import datasets
from segue.data.batches import Cut
from segue.data.fields import describe_input
from segue.data.streams import make_dataset, make_stream
from segue.errors import ConfigError, SegueError, describe

TRAIN: KeyPath = ("data", "train")
_REMEDIES = {
    "num_classes": "Set it, or give the dataset a `classes` list",
    "input_shape": "Set it: the first field of a sample is not a tensor",
    "in_channels": "Set it: the first field of a sample is not an image",
}


def splits_of(stage: Stage) -> dict[KeyPath, settings.Split]:
    data = stage.settings.data
    further = {(*TRAIN, "streams", name): stream for name, stream in data.train.streams.items()}
    found: dict[KeyPath, settings.Split] = {TRAIN: data.train, **further}
    found |= {("data", name): split for name, split in data.splits.items()}
    for path, task in client_tasks(stage):
        found |= {
            (*path, "data", name): split for name, split in {"train": task.data.train, **task.data.splits}.items()
        }
    return found


def client_tasks(stage: Stage) -> Iterator[tuple[KeyPath, settings.ClientTask]]:
    for name, client in stage.settings.federation.clients.items() if stage.settings.federation else ():
        yield from ((("federation", "clients", name, "tasks", i), task) for i, task in enumerate(client.tasks))


def stream_seed(stage: Stage, path: KeyPath, seed: int | None = None) -> int:
    return derive(stage.settings.seed if seed is None else seed, stage.name, dotted(path))


@dataclass
class Survey:
    datasets: dict[KeyPath, Any]
    facts: dict[str, Any]

    @property
    def training(self) -> list[Any]:
        """The main stream's dataset and, in a federation, every named client's."""
        return [dataset for path, dataset in self.datasets.items() if path[-2:] == TRAIN]

    def fingerprints(self) -> dict[str, Any]:
        training = {path: dataset for path, dataset in self.datasets.items() if TRAIN in (path[:2], path[-2:])}
        return {dotted(path): datasets.fingerprint(dataset) for path, dataset in training.items()}


def build_datasets(stage: Stage, manual: bool = False) -> Survey:
    """A split that only `segue eval` scores is left out unless `manual`, so its data need not be there yet."""
    builder, built = Builder(stage.settings.seed, reseed), {}
    with dist.rank_zero_first():
        for path, split in splits_of(stage).items():
            if manual or getattr(split, "when", None) != "manual":
                with stage.at(*path):
                    built[path] = make_dataset(split, builder)
    datasets.align_classes(built.values())
    survey = Survey(built, {})
    survey.facts["classes"] = max(filter(None, map(datasets.classes_of, survey.training)), key=len, default=None)
    return survey


def infer_arguments(stage: Stage, survey: Survey) -> None:
    """Write into the specs what the data says. A fact that the survey already has is not looked up again."""
    specs = [value for _, value in walk(stage.settings) if isinstance(value, Spec)]
    # The batch transforms come first, since the input's shape is what they leave.
    for spec in sorted(specs, key=lambda spec: spec.path[0] != "data"):
        signature = signature_of(spec.receiver)
        for name in signature.parameters:
            if is_inferred(name, spec) and name not in spec.arguments and not _has_fixed_head(spec):
                value = _fact(name, stage, survey)
                if value is not None:
                    spec.arguments[name] = value
                elif name in signature.required and not spec.partial:
                    reason = f"{spec.name} needs {name!r}, which the data does not tell. {_REMEDIES[name]}"
                    raise ConfigError(spec.origin.problem(spec.path, reason))


def _has_fixed_head(spec: Spec) -> bool:
    """torchvision refuses another number of classes beside its pretrained weights."""
    return spec.factory.__module__.startswith("torchvision.models") and spec.arguments.get("weights") is not None


def _fact(name: str, stage: Stage, survey: Survey) -> Any:
    if name == "in_channels":
        shape = _fact("input_shape", stage, survey)
        return shape[0] if shape and len(shape) > 1 else None
    if name == "num_classes" and name not in survey.facts:
        survey.facts[name] = max(filter(None, map(datasets.count_classes, survey.training)), default=None)
    if name not in survey.facts:
        survey.facts[name] = _input_shape(stage, survey.datasets[TRAIN])
    return tuple(survey.facts[name]) if isinstance(survey.facts[name], list) else survey.facts[name]


def _input_shape(stage: Stage, dataset: Any) -> list[int] | None:
    """That of the first readable sample, after all transforms."""
    split = dataclasses.replace(stage.settings.data.train, workers=0, shuffle=False, sampler=None, on_device=False)
    with stage.at(*TRAIN):
        builder = Builder(stage.settings.seed, reseed)
        stream = make_stream("data.train", split, dataset, builder, Cut(1), 0, torch.device("cpu"), False)
    try:
        inputs = next((batch.parts[0].data for batch in stream.one_pass() if batch.parts), None)
    except SegueError:
        raise
    except Exception as error:
        raise stage.error(TRAIN, f"making one batch failed: {describe(error)}") from error
    return (describe_input(inputs) or {}).get("shape")
