"""Building a stage's datasets."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import Subset

from segue._utils.randomness import reseed
from segue.config import sections
from segue.config.building import Builder
from segue.config.loading import Stage
from segue.config.nodes import KeyPath, dotted
from segue.config.sections import TRAIN
from segue.config.spec import render
from segue.data import datasets
from segue.data.wrappers import AnyDataset, spread_indices
from segue.errors import InputError
from segue.runtime.topology import Group


def new_builder(stage: Stage) -> Builder:
    return Builder(stage.settings.seed, reseed)


@dataclass
class StageData:
    datasets: dict[KeyPath, AnyDataset]
    """By the key path of their split."""
    facts: dict[str, Any]
    """What the training data has told so far: `classes`, `num_classes` and `input_shape`. `stage.json` keeps them."""

    @property
    def main_datasets(self) -> list[AnyDataset]:
        """Those of every `data.train` in the settings, without further streams."""
        return [dataset for path, dataset in self.datasets.items() if path[-2:] == TRAIN]

    def fingerprints(self) -> dict[str, object]:
        """One for each dataset that is trained on, by its key path."""
        return {
            dotted(path): datasets.fingerprint(dataset)
            for path, dataset in self.datasets.items()
            if TRAIN in (path[:2], path[-2:])
        }


def build_datasets(stage: Stage, group: Group, with_manual: bool = False) -> StageData:
    """A split that only `segue eval` scores is left out unless `with_manual`, so its data need not be there yet."""
    builder = new_builder(stage)
    built = {}
    with group.rank_zero_first():
        for path, split in stage.settings.all_splits().items():
            is_manual = isinstance(split, sections.EvalSplit) and split.when == "manual"
            if with_manual or not is_manual:
                with stage.at(*path):
                    built[path] = build_dataset(split, builder)
    datasets.align_classes(built.values())
    data = StageData(built, {})
    data.facts["classes"] = datasets.longest_class_list(data.main_datasets)
    return data


def build_dataset(split: sections.Split, builder: Builder) -> AnyDataset:
    dataset = builder.build(split.dataset)
    if datasets.is_iterable(dataset):
        if not isinstance(split.subset, int | None):
            raise InputError("the `subset` of an iterable dataset can only be a count")
        if isinstance(split, sections.Stream) and split.sampler:
            raise InputError("an iterable dataset has its own order, and takes no `sampler`")
        return dataset
    if split.subset is not None:
        dataset = Subset(dataset, _subset_indices(split.subset, len(dataset)))
    if not len(dataset):
        raise InputError(f"there are no samples in {str(render(split.dataset))[:300]}")
    return dataset


def _subset_indices(subset: int | float | list[int] | sections.Range, size: int) -> range | list[int]:
    if isinstance(subset, sections.Range):
        return range(size)[subset.start : subset.stop]
    if not isinstance(subset, list):
        return spread_indices(size, subset) if size else []
    if subset and max(subset) >= size:
        raise InputError(f"index {max(subset)} is beyond the dataset's {size} samples")
    return subset
