"""From a file to a model's input, the way a run's own evaluation does it, without the run's data."""

import copy
import inspect
import math
import pickle
import random
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segue import protocols
from segue._utils import trees
from segue._utils.notices import warn
from segue.build.datasets import new_builder
from segue.build.declarations import ask_factory
from segue.config.sections import Data, Split
from segue.config.signatures import signature_of
from segue.config.spec import AsIs, Spec, walk
from segue.data.collation import image_to_tensor
from segue.data.transforms import WrappedTransform
from segue.errors import InputError, describe, suggest
from segue.jobs.vision.images import read_image
from segue.parts.datasets.arrays import Arrays
from segue.tools.trained import TrainedStage

_NAMES_THAT_TAKE_PIL = ("ToTensor", "PILToTensor", "ToImage")
_NAMES_THAT_DRAW = ("Rand", "Jitter", "Augment", "Noise", "MixUp", "CutMix", "Elastic")


class Preprocessing:
    """The dataset's `reader`, and then the split's transforms.

    Without an evaluation split, it takes those of training's transforms that do not draw. A random crop then becomes a
    crop of the middle.
    """

    def __init__(self, trained: TrainedStage, split_name: str | None, device: torch.device, has_masks: bool) -> None:
        """`has_masks` says that the targets are masks."""
        data = trained.stage.settings.data
        split = _choose_split(data, split_name)
        self._builder = new_builder(trained.stage)
        self._dataset = split.dataset
        self._input_shape: list[int] = trained.input.get("shape") or []
        self._has_masks = has_masks
        self._is_from_training = split is data.train
        self._dropped_a_crop = False
        self._names = _names_of_components(split)
        self.crops = "Crop" in self._names and not self._is_from_training

        self._transforms = self._usable(self._builder.build(split.transforms))
        self._batch_transforms = self._usable(self._builder.build(split.batch_transforms))
        for transform in self._batch_transforms:
            transform.to(device)

    @cached_property
    def reader(self) -> Any:
        """A function from a file to what the dataset would give for it."""
        specs = [value for _, value in walk(self._dataset) if isinstance(value, Spec)]
        for spec in specs:
            if make_reader := ask_factory(protocols.Factory, spec).reader:
                wanted = signature_of(make_reader).parameters
                arguments = {key: value for key, value in spec.arguments.items() if key in wanted}
                return make_reader(**self._builder.build(arguments))
        return self._image_reader(specs[0])

    def read(self, source: Any) -> Any:
        """A tensor stands for what the dataset gives. Anything else is read as the dataset would."""
        return torch.as_tensor(source) if isinstance(source, Tensor | np.ndarray) else self.reader(source)

    def sample(self, inputs: Any) -> Any:
        for transform in self._transforms:
            try:
                inputs = self._apply(transform, inputs, is_batch=False)
            except (TypeError, AttributeError) as error:
                problem = f"transforming a {type(inputs).__name__} failed: {describe(error)}"
                advice = "Give the dataset a `reader` that returns what its transforms take"
                raise InputError(f"{problem}\n{advice}") from error
        if isinstance(inputs, Image.Image):
            inputs = image_to_tensor(inputs)
        if self._dropped_a_crop and not self._has_masks and len(self._input_shape) == 3:
            return _resize_and_crop_middle(inputs, self._input_shape[1:])
        return inputs

    def batch(self, inputs: Any) -> Any:
        for transform in self._batch_transforms:
            inputs = self._apply(transform, inputs, is_batch=True)
        return inputs

    def _apply(self, transform: WrappedTransform, inputs: Any, is_batch: bool) -> Any:
        """One of training's transforms has no effect if it turns out to draw."""
        target = self._dummy_target(inputs, is_batch)
        if not (self._is_from_training and transform.draws):
            return transform.on_input(inputs, target)
        before = _state_of_generators()
        transformed = transform.on_input(copy.deepcopy(inputs), target)
        return transformed if _state_of_generators() == before else inputs

    def _dummy_target(self, inputs: Any, is_batch: bool) -> object:
        """A transform of the whole sample expects one."""
        if isinstance(inputs, Image.Image):
            return Image.new("L", inputs.size) if self._has_masks else 0
        first = trees.tensors(inputs)[0]
        batch_shape = first.shape[:1] if is_batch else ()
        mask_shape = first.shape[-2:] if self._has_masks else ()
        return first.new_zeros((*batch_shape, *mask_shape), dtype=torch.long)

    def _usable(self, transforms: list[Any]) -> list[WrappedTransform]:
        if not self._is_from_training:
            return [WrappedTransform(transform) for transform in transforms]
        usable = []
        for transform in transforms:
            name = type(transform).__name__
            wrapped = WrappedTransform(transform)
            if name == "Compose":
                usable += self._usable(transform.transforms)
            elif wrapped.draws and (wrapped.takes_rows or any(part in name for part in _NAMES_THAT_DRAW)):
                # These are not even tried, since they may not take an input on its own.
                self._dropped_a_crop |= "Crop" in name
            else:
                usable.append(wrapped)
        return usable

    def _image_reader(self, dataset: Spec) -> Callable[[Any], Any]:
        """For a dataset without a `reader`. Its own `transform`, if it has one, goes before the split's."""
        own_transform = self._builder.build(dataset.arguments.get("transform"))
        if own_transform:
            self._transforms = self._usable([own_transform]) + self._transforms
        takes_pil = inspect.isfunction(own_transform) or any(name in self._names for name in _NAMES_THAT_TAKE_PIL)
        is_torchvisions = dataset.factory.__module__.startswith("torchvision")
        if not is_torchvisions:
            besides = ", besides its `transform`," if own_transform else ""
            warn(f"{dataset.name} has no `reader`, so nothing that it does to a file{besides} is done here")
        mode = "L" if self._input_shape[:1] == [1] else "RGB"

        def read(source: Any) -> Any:
            if isinstance(source, Path) and source.suffix.lower() == ".npy":
                return Arrays.reader()(source)
            if is_torchvisions:  # Its loaders neither turn an image upright nor heed transparency.
                with nullcontext(source) if isinstance(source, Image.Image) else Image.open(source) as image:
                    return image.convert(mode)
            upright = read_image(source, mode)
            return upright if takes_pil else image_to_tensor(upright)

        return read


def _choose_split(data: Data, name: str | None) -> Split:
    if not name:
        return next(iter(data.splits.values()), data.train)
    if name not in data.splits:
        raise InputError(f"the run has no split {name!r}.{suggest(name, data.splits)}")
    return data.splits[name]


def _names_of_components(split: Split) -> str:
    names = []
    for _, value in walk([split.dataset, split.transforms, split.batch_transforms]):
        if isinstance(value, Spec):
            names.append(value.factory.__name__)
        elif isinstance(value, AsIs) and callable(value.value):
            names.append(repr(value.value))  # An object such as a Compose names its parts only there.
    return " ".join(names)


def _resize_and_crop_middle(image: Tensor, size: list[int]) -> Tensor:
    from torchvision.transforms.v2 import functional

    scale = max(size[0] / image.shape[1], size[1] / image.shape[2])
    resized = functional.resize(image, [math.ceil(scale * side) for side in image.shape[1:]])
    return functional.center_crop(resized, size)


def _state_of_generators() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
