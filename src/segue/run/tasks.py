"""Building a stage's task, with its first weights."""

from contextlib import ExitStack

from torch import nn

from segue import dist
from segue.config.building import Builder
from segue.config.loading import Stage
from segue.engine.task import Task, overrides
from segue.optim import freezing
from segue.run import identity, weights
from segue.store.manifest import Checkpoint


def build(stage: Stage, builder: Builder, undo: ExitStack) -> Task:
    with dist.rank_zero_first():
        task = builder.build(stage.settings.task)
    if not isinstance(task, Task):
        raise stage.error(("task",), f"a {type(task).__name__} is no segue.Task; a network goes in `task.model`")
    if not overrides(task, "loss") and not stage.settings.loop:
        raise stage.error(("task",), f"{type(task).__name__} has no loss(batch, ctx)")
    for name, parameter in task.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise stage.error(("task",), f"{name} is lazy; call the model once in its constructor, on `input_shape`")
        # A live model goes back to its owner, and on to the next stage, as it came.
        undo.callback(parameter.requires_grad_, parameter.requires_grad)
    return task


def set_first_weights(
    task: Task, stage: Stage, builder: Builder, source: Checkpoint | None, classes: list[str] | None
) -> set[str]:
    """Returns the keys that are as the source had them."""
    carried = set()
    if source:
        with stage.at("start_from"):
            spec = identity.essence(stage.settings)["task"]
            carried = weights.carry(task, source, spec, classes, bool(stage.settings.lifelong))
    return carried - weights.initialize(task, stage, builder)


def freeze(task: Task, stage: Stage) -> None:
    for key, apply in (("train_only", freezing.train_only), ("freeze", freezing.freeze)):
        if patterns := getattr(stage.settings, key):
            with stage.at(key):
                apply(task, patterns)
