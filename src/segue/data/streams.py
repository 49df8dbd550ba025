"""A stream gives a split's batches from any step on. Several streams can run side by side."""

from collections.abc import Iterator

from segue.data.batches import Batch
from segue.data.indexed import IndexedStream
from segue.data.iterable import IterableStream

Stream = IndexedStream | IterableStream


def side_by_side(streams: dict[str, Stream], start: int, stop: int) -> Iterator[Batch]:
    """The first stream's batches, in which each micro-batch's data is a mapping with one from every stream."""
    sources = [stream.batches(start, stop) for stream in streams.values()]
    for main, *others in zip(*sources, strict=True):
        for micro_batch in main.micro_batches:
            further = [_data_at(other, micro_batch.index) for other in others]
            micro_batch.data = dict(zip(streams, [micro_batch.data, *further], strict=True))
        for other in others:
            main.unreadable += other.unreadable
        yield main


def _data_at(batch: Batch, index: int) -> object:
    """The data of the micro-batch with this index or, if all of that was unreadable, of the first."""
    matching = (micro_batch for micro_batch in batch.micro_batches if micro_batch.index == index)
    return next(matching, batch.micro_batches[0]).data
