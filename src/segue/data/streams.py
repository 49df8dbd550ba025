"""Making a stream from a split's settings."""

from collections.abc import Iterator
from typing import Any

import torch

from segue.config import settings
from segue.config.building import Builder
from segue.config.spec import render
from segue.data import datasets, samplers
from segue.data.batches import Batch, Cut
from segue.data.collation import stack
from segue.data.indexed import IndexedStream
from segue.data.iterable import IterableStream
from segue.data.pipeline import Pipeline
from segue.data.transforms import Applied
from segue.errors import InputError

Stream = IndexedStream | IterableStream


def make_dataset(split: settings.Split, builder: Builder) -> Any:
    dataset = builder.build(split.dataset)
    if datasets.is_iterable(dataset):
        if not isinstance(split.subset, int | None):
            raise InputError("the `subset` of an iterable dataset can only be a count")
        if getattr(split, "sampler", None):
            raise InputError("an iterable dataset has its own order, and takes no `sampler`")
        return dataset
    if split.subset is not None:
        dataset = datasets.subset_of(dataset, split.subset)
    if not len(dataset):
        raise InputError(f"there are no samples in {str(render(split.dataset))[:300]}")
    return dataset


def make_stream(
    name: str,
    split: settings.Split,
    dataset: Any,
    builder: Builder,
    cut: Cut,
    seed: int,
    device: torch.device,
    drop_last: bool,
) -> Stream:
    transforms, batch_transforms = (
        [Applied(transform) for transform in builder.build(each)] for each in (split.transforms, split.batch_transforms)
    )
    for applied in batch_transforms:
        if isinstance(applied.transform, torch.nn.Module):
            applied.transform.to(device)
    if any(transform.takes_rows for transform in transforms):
        raise InputError("a transform with a `rows` argument works on batches; move it to `batch_transforms`")
    collate = builder.build(split.collate) or stack
    pipeline = Pipeline(name, transforms, collate, batch_transforms, device, split.skip_unreadable)
    if split.on_device:
        datasets.keep_on(dataset, device)
    workers = 0 if split.on_device else split.workers
    if datasets.is_iterable(dataset):
        limit = split.subset if isinstance(split.subset, int) else None
        return IterableStream(dataset, pipeline, cut, seed, drop_last, workers, split.shards, limit)
    return IndexedStream(dataset, _sampler(split, dataset, builder), pipeline, cut, seed, drop_last, workers)


def side_by_side(streams: dict[str, Stream], start: int, stop: int) -> Iterator[Batch]:
    """The main stream's batches, where each micro-batch is a mapping with one from every stream."""
    for main, *others in zip(*(stream.batches(start, stop) for stream in streams.values()), strict=True):
        by_index = [{part.index: part.data for part in other.parts} for other in others]
        for part in main.parts:
            found = [parts.get(part.index, next(iter(parts.values()))) for parts in by_index]
            part.data = dict(zip(streams, (part.data, *found), strict=True))
        main.skipped += [reason for other in others for reason in other.skipped]
        yield main


def _sampler(split: settings.Split, dataset: Any, builder: Builder) -> Any:
    if not isinstance(split, settings.Stream):
        return samplers.Sequential(dataset)
    if split.sampler:
        return builder.build(split.sampler, dataset=dataset, data_source=dataset, batch_size=split.batch_size)
    if not split.shuffle:
        return samplers.Sequential(dataset)
    weights = datasets.weights_of(dataset)
    return samplers.Shuffled(dataset) if weights is None else samplers.Weighted(dataset, weights)  # type: ignore[arg-type]
