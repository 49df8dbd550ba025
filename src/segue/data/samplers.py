"""The order of one epoch.

A sampler is any iterable of indices with a length. It draws from the global generators, which are seeded for each
epoch. One with an `order` method hands over the whole epoch as an array, which is faster.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt
from torch.utils.data import Sampler

from segue.data.datasets import column_of, labels_of
from segue.errors import InputError


class Sequential(Sampler[int]):
    """The dataset's own order."""

    def __init__(self, dataset: Any) -> None:
        self.size = len(dataset)

    def order(self) -> np.ndarray:
        return np.arange(self.size)

    def __iter__(self) -> Iterator[int]:
        return iter(self.order().tolist())

    def __len__(self) -> int:
        return self.size


class Shuffled(Sequential):
    """Every sample once, in a new order each epoch."""

    def order(self) -> np.ndarray:
        return np.random.permutation(self.size)


class Weighted(Sequential):
    """Draws with replacement, in proportion to one weight per sample."""

    def __init__(self, dataset: Any, weights: list[NonNegativeFloat], samples: PositiveInt | None = None) -> None:
        chances = np.asarray(weights, dtype=np.float64)
        if len(chances) != len(dataset) or not chances.sum() > 0:
            raise InputError(f"needs {len(dataset)} weights, one per sample and not all zero, but got {len(chances)}")
        self.chances, self.size = chances / chances.sum(), samples or len(dataset)

    def order(self) -> np.ndarray:
        return np.random.choice(len(self.chances), self.size, p=self.chances)


class ClassBalanced(Weighted):
    """Draws with replacement, so that every class is equally likely."""

    def __init__(self, dataset: Any, samples: PositiveInt | None = None) -> None:
        _, classes, counts = np.unique(_labels(dataset), return_inverse=True, return_counts=True)
        super().__init__(dataset, (1 / counts[classes]).tolist(), samples)


class Identities(Sequential):
    """Batches of P identities with K samples each, where K is `per_identity` and P is `batch_size / K`."""

    def __init__(self, dataset: Any, batch_size: int, per_identity: PositiveInt = 4) -> None:
        labels = _labels(dataset)
        by_label = np.argsort(labels, kind="stable")
        self.groups = np.split(by_label, np.flatnonzero(np.diff(labels[by_label])) + 1)
        self.per_identity, (self.per_batch, rest) = per_identity, divmod(batch_size, per_identity)
        if rest:
            raise InputError(f"batch_size {batch_size} is not a multiple of per_identity {per_identity}")
        if self.per_batch > len(self.groups):
            raise InputError(f"a batch needs {self.per_batch} identities, and the data has {len(self.groups)}")
        self.size = max(len(labels) // batch_size, 1) * batch_size

    def order(self) -> np.ndarray:
        chosen: list[int] = []
        while len(chosen) * self.per_identity < self.size:
            turn = np.random.permutation(len(self.groups))
            chosen += turn[: len(turn) - len(turn) % self.per_batch].tolist()
        # An identity with too few samples repeats them.
        picks = [np.resize(np.random.permutation(self.groups[group]), self.per_identity) for group in chosen]
        return np.concatenate(picks)[: self.size]


class Grouped(Sequential):
    """Shuffled, but each run of `size` samples agrees in the dataset's column `key`. What is left over comes last."""

    def __init__(self, dataset: Any, batch_size: int, key: str, size: PositiveInt | None = None) -> None:
        if (column := column_of(dataset, key)) is None:
            raise InputError(f"the dataset has no attribute or column {key!r} with one value per sample")
        self.column, self.run, self.size = column, size or batch_size, len(dataset)

    def order(self) -> np.ndarray:
        shuffled = np.random.permutation(self.size)
        shuffled = shuffled[np.argsort(self.column[shuffled], kind="stable")]
        groups = np.split(shuffled, np.unique(self.column[shuffled], return_index=True)[1][1:])
        runs = np.concatenate([group[len(group) % self.run :] for group in groups]).reshape(-1, self.run)
        return np.concatenate(
            [np.random.permutation(runs).ravel(), *(group[: len(group) % self.run] for group in groups)]
        )


class RepeatedAugmentation(Sequential):
    """Repeated augmentation: a random share of the samples, each `times` in a row, in an epoch of the usual length."""

    def __init__(self, dataset: Any, times: PositiveInt = 3) -> None:
        self.size, self.times = len(dataset), times

    def order(self) -> np.ndarray:
        return np.random.permutation(self.size)[np.arange(self.size) // self.times]


def _labels(dataset: Any) -> np.ndarray:
    labels = labels_of(dataset)
    if labels is None:
        raise InputError("this sampler needs each sample's class: give the dataset a `targets` list of whole numbers")
    return labels
