"""Building the stream of a split, from its settings and its dataset."""

from collections.abc import Iterable

import torch

from segue import protocols
from segue._utils.seeds import derive
from segue.build.declarations import ask_factory
from segue.config import sections
from segue.config.building import Builder
from segue.config.loading import Stage
from segue.config.nodes import KeyPath, dotted
from segue.data import datasets, samplers, wrappers
from segue.data.batches import BatchSplitter
from segue.data.collation import pad, stack
from segue.data.indexed import IndexedStream
from segue.data.iterable import IterableStream
from segue.data.pipeline import Pipeline
from segue.data.streams import Stream
from segue.data.transforms import WrappedTransform
from segue.data.wrappers import AnyDataset
from segue.errors import InputError


def stream_seed(stage: Stage, path: KeyPath, seed: int | None = None) -> int:
    """`seed` is the stage's unless it is given."""
    return derive(stage.settings.seed if seed is None else seed, stage.name, dotted(path))


def build_stream(
    path: KeyPath,
    split: sections.Split,
    dataset: AnyDataset,
    builder: Builder,
    *,
    splitter: BatchSplitter,
    seed: int,
    device: torch.device,
    drop_last: bool = False,
    task: object = None,
) -> Stream:
    """The caller closes it. `task` is the one in the settings, which may want to know what `pad` adds."""
    pipeline = _build_pipeline(path, split, builder, device)
    adapt_pad = ask_factory(protocols.Factory, task).adapt_pad
    if adapt_pad and protocols.unbound(pipeline.collate) is pad:
        pipeline.collate = adapt_pad(pipeline.collate, bool(pipeline.batch_transforms))
    if split.on_device:
        wrappers.move_to_device(dataset, device)
    workers = 0 if split.on_device else split.workers
    if datasets.is_iterable(dataset):
        limit = split.subset if isinstance(split.subset, int) else None
        return IterableStream(dataset, pipeline, splitter, seed, drop_last, workers, split.shards, limit)
    sampler = _build_sampler(split, dataset, builder)
    return IndexedStream(dataset, sampler, pipeline, splitter, seed, drop_last, workers)


def _build_pipeline(path: KeyPath, split: sections.Split, builder: Builder, device: torch.device) -> Pipeline:
    transforms = [WrappedTransform(transform) for transform in builder.build(split.transforms)]
    batch_transforms = [WrappedTransform(transform) for transform in builder.build(split.batch_transforms)]
    for transform in batch_transforms:
        transform.to(device)
    if any(transform.takes_rows for transform in transforms):
        raise InputError("a transform with a `rows` argument works on batches; move it to `batch_transforms`")
    collate = builder.build(split.collate) or stack
    return Pipeline(dotted(path), transforms, collate, batch_transforms, device, split.skip_unreadable)


def _build_sampler(split: sections.Split, dataset: AnyDataset, builder: Builder) -> Iterable[int]:
    if not isinstance(split, sections.Stream):
        return samplers.Sequential(dataset)
    if split.sampler:
        return builder.build(split.sampler, dataset=dataset, data_source=dataset, batch_size=split.batch_size)
    if not split.shuffle:
        return samplers.Sequential(dataset)
    weights = datasets.weights_of(dataset)
    return samplers.Shuffled(dataset) if weights is None else samplers.Weighted(dataset, weights)  # type: ignore[arg-type]
