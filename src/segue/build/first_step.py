"""The checks around a stage's first step. `segue train` and `segue check` both take that step through here."""

import dataclasses
from contextlib import closing

import numpy as np
import torch
from torch.utils.data import Subset

from segue import protocols
from segue._utils.notices import warn
from segue._utils.randomness import preserved
from segue.build.assembly import Assembly
from segue.build.datasets import StageData
from segue.build.declarations import ask_factory
from segue.config import sections
from segue.config.nodes import KeyPath, dotted
from segue.config.spec import Spec, walk
from segue.data import datasets
from segue.data.batches import BatchSplitter
from segue.engine.context import Context
from segue.engine.first_step import terms_that_depend_on_the_cut
from segue.engine.loop import StepFunction
from segue.errors import InputError, SegueError, describe

_TORCH_IGNORE_INDEX = -100
_OUTPUTS_OF_A_STOCK_HEAD = 100
_SECONDS_TO_TRY_THE_CUT = 0.3
_SECONDS_IN_A_DRY_RUN = 10


class FirstStep:
    def __init__(self, assembly: Assembly, data: StageData, step: StepFunction) -> None:
        self._assembly = assembly
        self._stage = assembly.stage
        self._data = data
        self._step = step

    def __call__(self, ctx: Context) -> None:
        self._check_the_cut(ctx)
        has_checked_labels = self._check_labels(ctx)  # An evaluation's trial may have shown the model's outputs.
        try:
            self._step(ctx)
        except (SegueError, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            raise self._stage.error((), f"trying one step of {self._stage.name} failed: {describe(error)}") from error
        if not has_checked_labels:
            self._check_labels(ctx)

    def _check_the_cut(self, ctx: Context) -> None:
        """A loss that compares samples sees fewer of them at a time if the batch is cut into micro-batches."""
        settings = self._stage.settings
        train = settings.data.train
        group = self._assembly.options.topology.model
        seen_together = BatchSplitter(train.batch_size, train.micro_batch_size, group).micro_batch_size
        if seen_together == train.batch_size:
            return
        sizes = f"{seen_together} of the {train.batch_size} at a time"
        specs = {path: spec for path, spec in walk(settings.task, ("task",)) if isinstance(spec, Spec)}
        declared = {path: ask_factory(protocols.Factory, spec).compares_samples for path, spec in specs.items()}
        for name, module in ctx.task.named_modules(prefix="task"):
            if not any(declared.values()):
                declared[(name,)] = protocols.ask(protocols.Factory, module).compares_samples
        for path, compares in declared.items():
            if compares:
                warn(f"{dotted(path)} compares samples, but sees {sizes}")
        if any(answer is not None for answer in declared.values()) or not group.is_first:
            return
        seconds = _SECONDS_IN_A_DRY_RUN if self._assembly.options.is_dry_run else _SECONDS_TO_TRY_THE_CUT
        for term in terms_that_depend_on_the_cut(ctx, seconds):
            warn(
                f"the loss term {term!r} compares samples, or is no mean over them, and it sees {sizes}. So the result "
                "depends on how the batch is cut. If it is a sum or a mean over something else, say so in the task's "
                "`count`; if this is intended, set `compares_samples = False` on the task"
            )
        ctx.phase = None

    def _check_labels(self, ctx: Context) -> bool:
        """Compare the labels that the datasets state with the model's outputs. False if those are not known yet."""
        offers = protocols.ask(protocols.Module, ctx.task)
        outputs = (offers.findings or {}).get("classes")
        if not outputs:
            return False
        for path, dataset in self._data.datasets.items():
            labels = None if datasets.is_iterable(dataset) else datasets.labels_of(dataset)
            if labels is not None:
                strays = np.flatnonzero(((labels < 0) | (labels >= outputs)) & (labels != _TORCH_IGNORE_INDEX))
                if len(strays):
                    for index in {strays[labels[strays].argmin()], strays[labels[strays].argmax()]}:
                        self._check_sample(offers, path, int(index))
        self._check_size_of_head(outputs)
        return True

    def _check_sample(self, task: protocols.Module, path: KeyPath, index: int) -> None:
        """The sample is loaded, since the dataset or a transform may renumber the labels that it states."""
        split = self._stage.settings.all_splits()[path]
        has_sampler = isinstance(split, sections.Stream) and split.sampler is not None
        plain = dataclasses.replace(split, workers=0, on_device=False)
        if isinstance(plain, sections.Stream):
            plain = dataclasses.replace(plain, shuffle=False, sampler=None)
        sample = Subset(self._data.datasets[path], [index])
        with preserved(), closing(self._assembly.build_stream(path, plain, sample, BatchSplitter(1))) as stream:
            try:
                micro_batches = next(stream.one_pass()).micro_batches
            except Exception:
                return  # That is reported with its own cause when the sample's turn comes.
        try:
            if task.check_batch and micro_batches:
                task.check_batch(micro_batches[0].data)
        except InputError as error:
            if not has_sampler:
                raise self._stage.error(path, f"sample {index}: {error}") from error
            warn(f"{dotted(path)} will fail if its sampler draws sample {index}: {error}")

    def _check_size_of_head(self, outputs: int) -> None:
        """Spare outputs may be meant for later stages, so only a size that the config never states is named."""
        counts = [datasets.count_classes(dataset) for dataset in self._data.datasets.values()]
        classes = max(filter(None, counts), default=None)
        is_stated = any(type(value) is int and value == outputs for _, value in walk(self._stage.settings.task))
        if classes and not is_stated and outputs >= max(_OUTPUTS_OF_A_STOCK_HEAD, 2 * classes):
            warn(
                f"the model gives {outputs:,} scores, and the data has {classes} classes. "
                f"Give the model `num_classes: {classes}`, or whatever sets the size of its head"
            )
