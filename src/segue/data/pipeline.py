"""From samples to a micro-batch on the device: transforms, collation, batch transforms."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from segue._utils import trees
from segue._utils.randomness import reseed
from segue._utils.seeds import derive, nth
from segue.data.batches import Batch, MicroBatch
from segue.data.transforms import Applied, Rows
from segue.errors import InputError, SegueError, describe

# What decoders raise for a bad file. Any other exception is a bug, and is never skipped.
UNREADABLE = (OSError, ValueError, EOFError, SyntaxError, InputError)


@dataclass
class Unreadable:
    reason: str


@dataclass
class Pipeline:
    name: str
    transforms: list[Applied]
    collate: Callable[[list[Any]], Any]
    batch_transforms: list[Applied]
    device: torch.device
    skip_unreadable: bool = False
    observer: Callable[[str, Any], None] | None = None
    """Sees every intermediate result, with the key path of the component that made it."""

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is not forked is sent no batch transform: it runs none, and they may hold device tensors."""
        return vars(self) | {"batch_transforms": [SimpleNamespace(mixes=each.mixes) for each in self.batch_transforms]}

    def sample(self, samples: Any, index: int, seed: int, name: Callable[[int], str]) -> Any:
        """Read and transform one sample under its own seed."""
        reseed(seed)
        source = "dataset"
        try:
            sample = samples[index]
            if self.observer:
                self.observer(f"{self.name}.{source}", sample)
            for position, transform in enumerate(self.transforms):
                source = f"transforms.{position}"
                sample = transform(sample)
                if self.observer:
                    self.observer(f"{self.name}.{source}", sample)
        except Exception as error:
            reason = f"{self.name}.{source}: {name(index)}: {describe(error)}"
            if source != "dataset" or not isinstance(error, UNREADABLE):
                raise SegueError(reason) from error
            if self.skip_unreadable:
                return Unreadable(reason)
            raise InputError(f"{reason}\nTo leave such samples out, set {self.name}.skip_unreadable=true") from error
        return sample

    def needed(self, rows: range | list[int], total: int) -> range | list[int]:
        """These rows of a global batch, and the partners that a batch transform mixes in."""
        mixes = any(transform.mixes for transform in self.batch_transforms)
        return sorted({*rows, *(total - 1 - row for row in rows)}) if mixes else rows

    def fill(self, batch: Batch, sample_at: Callable[[int], Any], gather: Callable[[Any], Any] | None = None) -> Batch:
        """Give each micro-batch its data."""
        for part in batch.parts:
            part.loaded = self.needed(part.rows, batch.total)
            if gather:
                try:
                    part.data = gather(part.loaded)
                    continue
                except UNREADABLE:
                    pass  # One by one, the culprit is named or skipped.
            with one_thread():
                self._collate(batch, part, {row: sample_at(row) for row in part.loaded})
        return batch

    def _collate(self, batch: Batch, part: MicroBatch, samples: dict[int, Any]) -> None:
        if self.skip_unreadable:
            lost = [row for row, sample in samples.items() if isinstance(sample, Unreadable)]
            batch.skipped += [samples[row].reason for row in lost if row in part.rows and not part.filler]
            part.rows = [row for row in part.rows if row not in lost]
            part.loaded = [row for row in part.loaded if row not in lost]
        if not part.rows:
            return
        reseed(derive(batch.seed, "collate", part.index))
        try:
            part.data = self.collate([samples[row] for row in part.loaded])
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error
        if self.observer:
            self.observer(f"{self.name}.collate", part.data)

    def finish(self, batch: Batch) -> Batch:
        """Move to the device and run the batch transforms. This is the part that the main process does."""
        batch.parts = [part for part in batch.parts if part.rows]
        for part in batch.parts:
            if self.device.type != "cpu":
                part.data = trees.to_device(part.data, self.device)
            if self.batch_transforms:
                self._transform(batch, part)
        return batch

    def _transform(self, batch: Batch, part: MicroBatch) -> None:
        loaded = part.loaded
        rows = None
        for position, transform in enumerate(self.batch_transforms):
            if transform.takes_rows and rows is None:
                index = torch.arange(loaded.start, loaded.stop) if isinstance(loaded, range) else torch.tensor(loaded)
                rows = Rows(index, batch.total, self.device)
            if transform.draws:
                seed = nth(batch.seed, position)
                reseed(seed if transform.takes_rows else nth(seed, part.index), self.device)
            part.data = transform(part.data, rows)
            if self.observer:
                self.observer(f"{self.name}.batch_transforms.{position}", part.data)
        if len(loaded) != len(part.rows):
            part.data = trees.take(part.data, [loaded.index(row) for row in part.rows], len(loaded))


@contextmanager
def one_thread() -> Iterator[None]:
    """Workers run one torch thread, and the thread count changes the bits of some transforms."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
