"""Building the evaluator of one split."""

from typing import Any

from segue import dist
from segue.config.building import Builder
from segue.config.loading import Stage
from segue.config.nodes import KeyPath, dotted
from segue.config.settings import EvalSplit
from segue.data.batches import Cut
from segue.data.streams import make_stream
from segue.engine.context import Context
from segue.engine.evaluation import Evaluator
from segue.run.survey import stream_seed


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
