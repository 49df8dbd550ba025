"""Sharing one dataset out. A partition gives each client its indices, or a mapping from its tasks to theirs."""

from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from segue.data.datasets import column_of, labels_of
from segue.errors import InputError


def iid(dataset: Any, clients: PositiveInt) -> list[np.ndarray]:
    """Equal shares at random."""
    _require_enough(dataset, clients)
    return np.array_split(np.random.permutation(len(dataset)), clients)


def dirichlet(dataset: Any, clients: PositiveInt, alpha: PositiveFloat = 0.5) -> list[np.ndarray]:
    """Each class is shared out by a draw from Dirichlet(`alpha`). A client left empty takes one from the largest."""
    _require_enough(dataset, clients)
    labels = _labels(dataset)
    owners = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        rows = np.random.permutation(np.flatnonzero(labels == label))
        # The logarithm of a gamma draw, because for a small alpha the draws themselves round to zero.
        drawn = np.log(np.random.gamma(alpha + 1, size=clients)) + np.log1p(-np.random.rand(clients)) / alpha
        shares = np.exp(drawn - drawn.max())
        owners[rows] = np.repeat(np.arange(clients), np.random.multinomial(len(rows), shares / shares.sum()))
    sizes = np.bincount(owners, minlength=clients)
    found = [rows.tolist() for rows in np.split(np.argsort(owners, kind="stable"), np.cumsum(sizes)[:-1])]
    for empty in np.flatnonzero(sizes == 0):
        sizes[largest := sizes.argmax()] -= 1
        found[empty].append(found[largest].pop())
    return [np.array(rows) for rows in found]


def shards(dataset: Any, clients: PositiveInt, per_client: PositiveInt = 2) -> list[np.ndarray]:
    """The samples are sorted by class and cut into shards, of which each client gets `per_client`."""
    _require_enough(dataset, clients * per_client)
    pieces = np.array_split(np.argsort(_labels(dataset), kind="stable"), clients * per_client)
    dealt = np.random.permutation(len(pieces)).reshape(clients, per_client)
    return [np.concatenate([pieces[number] for number in hand]) for hand in dealt]


class ByKey:
    """A client for each value of the dataset's attribute or column `key`, with a task for each of its `tasks`.

    With `clients`, the values of `key` are instead dealt out in turn to that many clients, as their tasks. An
    evaluation split that has the same attributes is shared out alike.
    """

    def __init__(self, key: str, tasks: str | None = None, clients: PositiveInt | None = None) -> None:
        if tasks and clients:
            raise InputError("takes `tasks` or `clients`, not both")
        self.key, self.tasks, self.clients = key, tasks, clients

    def __call__(self, dataset: Any) -> dict[str, dict[str, np.ndarray]]:
        for name in filter(None, (self.key, self.tasks)):
            if column_of(dataset, name) is None:
                raise InputError(f"the dataset has no attribute or column {name!r} with one value per sample")
        values = list(_groups(column_of(dataset, self.key)))
        if len(values) < (self.clients or 0):
            raise InputError(f"{self.key!r} has {len(values)} values, too few for {self.clients} clients")
        self._owners = {
            value: str(index % self.clients) if self.clients else value for index, value in enumerate(values)
        }
        return self.like(dataset) or {}

    def like(self, dataset: Any) -> dict[str, dict[str, np.ndarray]] | None:
        keys, tasks = column_of(dataset, self.key), column_of(dataset, self.tasks) if self.tasks else None
        if keys is None or (self.tasks and tasks is None):
            return None
        found: dict[str, dict[str, np.ndarray]] = {}
        for value, rows in _groups(keys).items():
            if value not in self._owners:
                return None  # Held-out writers or sites are for the global model.
            own = {value if self.clients else "0": np.arange(len(rows))} if tasks is None else _groups(tasks[rows])
            found.setdefault(self._owners[value], {}).update({task: rows[inner] for task, inner in own.items()})
        return found


def _groups(values: Any) -> dict[str, np.ndarray]:
    names, numbers, counts = np.unique(values, return_inverse=True, return_counts=True)
    return dict(zip(map(str, names), np.split(np.argsort(numbers, kind="stable"), np.cumsum(counts)[:-1]), strict=True))


def _labels(dataset: Any) -> np.ndarray:
    if (labels := labels_of(dataset)) is None:
        raise InputError("this partition needs each sample's class: give the dataset a `targets` list of whole numbers")
    return labels


def _require_enough(dataset: Any, shares: int) -> None:
    if shares > len(dataset):
        raise InputError(f"{len(dataset):,} samples are too few for {shares:,} shares")
