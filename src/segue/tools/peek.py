"""The very batch of a step."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Subset

from segue._utils import pictures, trees
from segue._utils.durations import Clock
from segue._utils.files import unused
from segue._utils.randomness import reseed
from segue.config.building import Builder
from segue.config.loading import Config
from segue.data.batches import Cut
from segue.data.fields import target_of
from segue.data.indexed import IndexedStream
from segue.data.streams import make_stream
from segue.errors import InputError, suggest
from segue.run.survey import TRAIN, build_datasets, infer_arguments, stream_seed

MAX_PICTURES = 256


def peek(config: Config, stage_name: str | None, step: int) -> tuple[dict[str, Any], Image.Image | None]:
    """Steps count from 1, as in the log. Returns a description and, for images, a picture."""
    names = [stage.name for stage in config.stages]
    if stage_name and stage_name not in names:
        raise InputError(f"the config has no stage {stage_name!r}.{suggest(stage_name, names)}")
    stage = config.stages[names.index(stage_name) if stage_name else 0]
    if stage.settings.federation:
        raise InputError(f"a step of {stage.name} is a round of many batches; add federation=null to see one")
    survey, split = build_datasets(stage), stage.settings.data.train
    infer_arguments(stage, survey)
    dataset, cut = survey.datasets[TRAIN], Cut(split.batch_size, split.micro_batch_size)
    with stage.at(*TRAIN):
        builder, seed = Builder(stage.settings.seed, reseed), stream_seed(stage, TRAIN)
        stream = make_stream("data.train", split, dataset, builder, cut, seed, torch.device("cpu"), split.drop_last)
    assert stage.settings.length is not None
    length = Clock(0, stream.steps_per_epoch).steps(stage.settings.length)
    if not 1 <= step <= length:
        raise InputError(f"the steps of {stage.name} count from 1 to {length}")
    indices = None
    if isinstance(stream, IndexedStream):
        indices = stream.job(step - 1).indices
        indices = (
            np.asarray(dataset.indices)[indices] if isinstance(dataset, Subset) and split.subset else indices
        ).tolist()
    try:
        for batch in stream.batches(step - 1 if indices else 0, step):  # noqa: B007
            pass
    finally:
        stream.close()
    description = {"stage": stage.name, "step": step, "epoch": batch.epoch, "indices": indices}
    images = [next((each for each in trees.tensors(part.data) if each.ndim == 4), None) for part in batch.parts]
    shown = [image for part in images if part is not None and part.shape[1] in (1, 3) for image in part]
    classes: dict[float, str] = dict(enumerate(survey.facts["classes"] or ()))
    labels = [label for part in batch.parts for label in _labels(part.data)]
    captions = [(classes.get(label, f"{label:g}"), "black") for label in labels] if len(labels) == len(shown) else []
    return description, pictures.grid(pictures.to_images(shown[:MAX_PICTURES]), captions=captions) if shown else None


def _labels(batch: Any) -> list[float]:
    target = target_of(batch)
    return target.tolist() if isinstance(target, torch.Tensor) and target.ndim == 1 else []


def save_picture(picture: Image.Image, wanted: Path | None, stem: str) -> Path:
    """A name that the user did not choose never replaces a file."""
    path = wanted or unused(Path(f"{stem}.png"))
    try:
        picture.save(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write the picture {path}: {error}") from error
    return path
