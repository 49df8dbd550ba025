"""Datasets made of others."""

from typing import Any

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch.utils.data import ConcatDataset, Dataset, Subset

from segue.data.datasets import classes_of, is_iterable, labels_of
from segue.errors import InputError


class Concat(ConcatDataset[Any]):
    """One dataset after another."""

    def __init__(self, datasets: list[Dataset[Any]]) -> None:
        if not datasets or any(map(is_iterable, datasets)):
            raise InputError("needs one or more datasets with indices; iterable ones cannot be combined")
        super().__init__(datasets)


class Repeat(Concat):
    """The same dataset several times in each epoch, each time with other augmentation."""

    def __init__(self, dataset: Dataset[Any], times: PositiveInt) -> None:
        super().__init__([dataset] * times)


class Mixture(Concat):
    """Shuffled training draws from each dataset in proportion to its weight, whatever its size."""

    def __init__(self, datasets: list[Dataset[Any]], weights: list[NonNegativeFloat]) -> None:
        super().__init__(datasets)
        if len(weights) != len(datasets):
            raise InputError(f"has {len(datasets)} datasets but {len(weights)} weights")
        sizes = np.diff([0, *self.cumulative_sizes])
        self.mixture_weights = np.repeat(np.asarray(weights) / sizes.clip(min=1), sizes)


class OnlyClasses(Subset[Any]):
    """The samples of these class numbers, which stay as they are. `num_classes` becomes the highest plus one."""

    def __init__(self, dataset: Dataset[Any], classes: list[NonNegativeInt]) -> None:
        if (labels := labels_of(dataset)) is None:
            raise InputError("needs each sample's class: give the dataset a `targets` list of whole numbers")
        if absent := sorted(set(classes) - set(labels.tolist())):
            raise InputError(f"the dataset has no sample of class {absent[0]}")
        super().__init__(dataset, np.flatnonzero(np.isin(labels, classes)).tolist())
        count = max(classes, default=0) + 1
        self.classes = (classes_of(dataset) or [str(number) for number in range(count)])[:count]
