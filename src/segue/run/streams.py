"""Building a stage's training streams and evaluators."""

from contextlib import ExitStack
from typing import Any

from segue import dist
from segue._utils.durations import Clock
from segue.config.building import Builder
from segue.config.loading import Stage
from segue.config.nodes import KeyPath, dotted
from segue.config.settings import EvalSplit
from segue.config.spec import walk
from segue.data.batches import Cut
from segue.data.streams import Stream, make_stream
from segue.engine.context import Context
from segue.engine.evaluation import Evaluator
from segue.run.survey import TRAIN, Survey, splits_of, stream_seed
from segue.runtime.runtime import Runtime


def training_streams(
    stage: Stage, survey: Survey, builder: Builder, runtime: Runtime, undo: ExitStack
) -> dict[str, Stream]:
    def open_stream(path: KeyPath, cut: Cut, drop_last: bool) -> Stream:
        split, dataset, seed = splits_of(stage)[path], survey.datasets[path], stream_seed(stage, path)
        with stage.at(*path):
            stream = make_stream(dotted(path), split, dataset, builder, cut, seed, runtime.device, drop_last)
        undo.callback(stream.close)
        return stream

    train, sharing = stage.settings.data.train, (dist.rank(), dist.size(), runtime.lockstep)
    cut = Cut(train.batch_size, train.micro_batch_size, *sharing)
    streams = {"train": open_stream(TRAIN, cut, train.drop_last)}
    for name, further in train.streams.items():
        path = (*TRAIN, "streams", name)
        if getattr(streams["train"], "by_rank", False):  # Its micro-batches are not dealt out in turn, as these are.
            raise stage.error(path, "a dataset that splits itself by rank cannot have further streams; give it `shard`")
        if further.batch_size < cut.count(train.batch_size):
            reason = f"is too small to give each of the {cut.count(train.batch_size)} micro-batches a sample"
            raise stage.error((*path, "batch_size"), reason)
        streams[name] = open_stream(path, Cut(further.batch_size, None, *sharing, streams["train"].parts_at), True)
    return streams


def clock_of(stage: Stage, steps_per_epoch: int | None) -> Clock:
    assert stage.settings.length is not None
    with stage.at("length"):
        clock = Clock(Clock(0, steps_per_epoch).steps(stage.settings.length), steps_per_epoch)
    for path, value in walk(stage.settings):
        if getattr(value, "unit", None) == "epochs":
            with stage.at(*path):
                clock.steps(value)
    return clock


def make_evaluator(
    stage: Stage, path: KeyPath, split: EvalSplit, dataset: Any, ctx: Context, builder: Builder, with_loss: bool = False
) -> Evaluator:
    """The caller closes its stream. `with_loss` says that something follows the split's loss."""
    train = stage.settings.data.train
    micro_batch_size = split.micro_batch_size or (None if split.batch_size else train.micro_batch_size)
    cut = Cut(split.batch_size or train.batch_size, micro_batch_size, dist.rank(), dist.size(), ctx.runtime.lockstep)
    with stage.at(*path):
        stream = make_stream(dotted(path), split, dataset, builder, cut, stream_seed(stage, path), ctx.device, False)
    configured = {name: builder.build(spec, scored_dataset=dataset) for name, spec in split.metrics.items()}
    metrics = _without_removed(ctx.task.default_metrics() | configured)
    visualizers = _without_removed(ctx.task.default_visualizers() | builder.build(split.visualizers))
    with_loss = with_loss or not metrics if split.loss is None else split.loss
    with stage.at(*path, "metrics"):
        return Evaluator(str(path[-1]), stream, metrics, visualizers, with_loss)


def _without_removed(named: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in named.items() if each is not None}
