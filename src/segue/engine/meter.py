"""Means since the last logged line, over all processes, without waiting for the device in between."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from segue import dist
from segue.errors import SegueError


class NonFinite(SegueError):
    def __init__(self, step: int, what: str) -> None:
        super().__init__(step, what)
        self.step, self.what = step, what

    def __str__(self) -> str:
        return f"{self.what} at step {self.step}"


class Meter:
    def __init__(self, prefix: str, strict: bool = False) -> None:
        """A `strict` meter raises NonFinite for a loss that is."""
        self.prefix, self.strict = prefix, strict
        self._pending: list[tuple[int, str, Any, float, float | None]] = []
        self._sums: dict[str, list[float]] = {}
        self._losses: dict[str, list[float]] = {}

    def add(self, step: int, name: str, value: Tensor | float, count: float = 1) -> None:
        """With a count of zero, the values are summed and not averaged."""
        self._pending.append((step, name, value.detach().clone() if isinstance(value, Tensor) else value, count, None))

    def add_loss(self, step: int, term: str, value: Tensor, count: float, weight: float) -> None:
        self._pending.append((step, term, value.detach(), count, weight))

    def muted(self, muted: bool) -> AbstractContextManager[None]:
        """If `muted`, what the block adds is dropped."""
        return self._dropping() if muted else nullcontext()

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        before = len(self._pending)
        yield
        del self._pending[before:]

    def settle(self) -> None:
        """Fetch what is pending. The sums run in the order of the steps, so it never matters when this is called."""
        pending, self._pending = self._pending, []
        remote = [entry[2] for entry in pending if isinstance(entry[2], Tensor) and not entry[2].is_cpu]
        fetched = iter(torch.stack([value.float().reshape(()) for value in remote]).tolist() if remote else ())
        entries = [
            (
                step,
                name,
                next(fetched) if remote and isinstance(value, Tensor) and not value.is_cpu else float(value),
                count,
                weight,
            )
            for step, name, value, count, weight in pending
        ]
        if dist.size() > 1:
            entries = sorted((entry for each in dist.all_gather(entries) for entry in each), key=lambda entry: entry[0])
        for step, name, value, count, weight in entries:
            if weight is not None and self.strict and not math.isfinite(value):
                raise NonFinite(step, f"the non-finite loss term {name!r} is {value}")
            sums = (self._sums if weight is None else self._losses).setdefault(name, [0.0, 0.0, 0.0])
            sums[0] += value * (count or 1)
            sums[1] += count
            sums[2] += value * count * (weight or 0)

    def absorb(self, state: dict[str, Any]) -> None:
        """Add another meter's settled sums. Every process does so with the same ones."""
        for part, own in (("sums", self._sums), ("losses", self._losses)):
            for name, sums in state.get(part, {}).items():
                own[name] = [old + new for old, new in zip(own.get(name, [0.0] * 3), sums, strict=True)]

    def means(self) -> dict[str, float]:
        """Of what has been settled."""
        found = {}
        if self._losses:
            found[f"{self.prefix}/loss"] = sum(weighted / count for _, count, weighted in self._losses.values())
        for term, (total, count, _) in self._losses.items():
            if term != "loss":
                found[f"{self.prefix}/loss/{term}"] = total / count
        for name, (total, count, _) in self._sums.items():
            found[name if name.startswith(f"{self.prefix}/") else f"{self.prefix}/{name}"] = total / (count or 1)
        return found

    def take(self) -> dict[str, float]:
        self.settle()
        found = self.means()
        self._sums, self._losses = {}, {}
        return found

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums, "losses": self._losses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pending, self._sums, self._losses = [], state["sums"], state["losses"]
