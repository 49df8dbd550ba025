"""From a file to a model's input, the way a run's own evaluation does it, without the run's data."""

import copy
import inspect
import math
import pickle
import random
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from segue._utils import trees
from segue._utils.notices import warn
from segue.config.signatures import signature_of
from segue.config.spec import AsIs, Spec, walk
from segue.data.collation import image_to_tensor
from segue.data.transforms import Applied
from segue.errors import InputError, describe, suggest
from segue.jobs.vision.images import read_image
from segue.parts.datasets.arrays import Arrays
from segue.tools.trained import Opened

_TAKE_PIL = {"ToTensor", "PILToTensor", "ToImage"}


class Preprocessing:
    """The dataset's `reader`, then the split's transforms. Without an evaluation split, training's that do not draw.

    A random crop then becomes a crop of the middle.
    """

    def __init__(self, opened: Opened, split_name: str | None, device: torch.device, dense: bool) -> None:
        """`dense` says that targets are masks."""
        data = opened.stage.settings.data
        if split_name and split_name not in data.splits:
            raise InputError(f"the run has no split {split_name!r}.{suggest(split_name, data.splits)}")
        split = data.splits[split_name] if split_name else next(iter(data.splits.values()), data.train)
        self._opened, self._dataset, self._reader = opened, split.dataset, None
        self._from_training, self._dropped = split is data.train, list[str]()
        self.transforms, self.batch_transforms = (
            self._usable(opened.builder.build(specs)) for specs in (split.transforms, split.batch_transforms)
        )
        for each in self.batch_transforms:
            if isinstance(each.transform, nn.Module):
                each.transform.to(device)
        every = walk([split.dataset, split.transforms, split.batch_transforms])
        # An object that the config refers to, such as a Compose, names its parts only in its repr.
        self._described = " ".join(
            value.factory.__name__ if isinstance(value, Spec) else repr(value.value)
            for _, value in every
            if isinstance(value, Spec) or (isinstance(value, AsIs) and callable(value.value))
        )
        self.crops = "Crop" in self._described and not self._from_training
        self._dense = dense

    @property
    def reader(self) -> Any:
        self._reader = self._reader or self._make_reader()  # type: ignore[assignment]
        return self._reader

    def read(self, source: Any) -> Any:
        """A tensor stands for what the dataset gives. Anything else is read as the dataset would."""
        return torch.as_tensor(source) if isinstance(source, Tensor | np.ndarray) else self.reader(source)

    def sample(self, inputs: Any) -> Any:
        for transform in self.transforms:
            try:
                inputs = self._apply(transform, inputs, batched=False)
            except (TypeError, AttributeError) as error:
                advice = "Give the dataset a `reader` that returns what its transforms take"
                raise InputError(
                    f"transforming a {type(inputs).__name__} failed: {describe(error)}\n{advice}"
                ) from error
        inputs, shape = (
            image_to_tensor(inputs) if isinstance(inputs, Image.Image) else inputs,
            self._opened.input.get("shape"),
        )
        if any("Crop" in name for name in self._dropped) and not self._dense and shape and len(shape) == 3:
            from torchvision.transforms.v2 import functional

            scale = max(shape[1] / inputs.shape[1], shape[2] / inputs.shape[2])
            return functional.center_crop(
                functional.resize(inputs, [math.ceil(scale * n) for n in inputs.shape[1:]]), shape[1:]
            )
        return inputs

    def batch(self, inputs: Any) -> Any:
        for transform in self.batch_transforms:
            inputs = self._apply(transform, inputs, batched=True)
        return inputs

    def _apply(self, transform: Applied, inputs: Any, batched: bool) -> Any:
        stand_in = self._stand_in(inputs, batched)
        if not (self._from_training and transform.draws):
            return transform.on_input(inputs, stand_in)
        before = _generators()
        changed = transform.on_input(copy.deepcopy(inputs), stand_in)
        return changed if _generators() == before else inputs

    def _stand_in(self, inputs: Any, batched: bool) -> Any:
        """For the target, which a transform of the whole sample expects."""
        if isinstance(inputs, Image.Image):
            return Image.new("L", inputs.size) if self._dense else 0
        first = trees.tensors(inputs)[0]
        return first.new_zeros((*first.shape[:batched], *(first.shape[-2:] if self._dense else ())), dtype=torch.long)

    def _usable(self, transforms: list[Any]) -> list[Applied]:
        found = []
        for transform in transforms:
            if self._from_training and type(transform).__name__ == "Compose":
                found += self._usable(transform.transforms)
            elif self._from_training and _draws(Applied(transform)):
                self._dropped.append(type(transform).__name__)
            else:
                found.append(Applied(transform))
        return found

    def _make_reader(self) -> Callable[[Any], Any]:
        builder = self._opened.builder
        specs = [value for _, value in walk(self._dataset) if isinstance(value, Spec)]
        for spec in specs:
            if reader := getattr(spec.factory, "reader", None):
                named = signature_of(reader).parameters
                return reader(**builder.build({key: value for key, value in spec.arguments.items() if key in named}))
        own = builder.build(specs[0].arguments.get("transform"))
        self.transforms = [*self._usable([own] if own else []), *self.transforms]
        takes_pil = inspect.isfunction(own) or any(name in self._described for name in _TAKE_PIL)
        from_torchvision = specs[0].factory.__module__.startswith("torchvision")
        if not from_torchvision:
            besides = ", besides its `transform`," if own else ""
            warn(f"{specs[0].name} has no `reader`, so nothing that it does to a file{besides} is done here")
        mode = "L" if self._opened.input.get("shape", [])[:1] == [1] else "RGB"

        def read(source: Any) -> Any:
            if isinstance(source, Path) and source.suffix.lower() == ".npy":
                return Arrays.reader()(source)
            if from_torchvision:  # Its loaders neither turn an image upright nor heed transparency.
                with nullcontext(source) if isinstance(source, Image.Image) else Image.open(source) as image:
                    return image.convert(mode)
            upright = read_image(source, mode)
            return upright if takes_pil else image_to_tensor(upright)

        return read


def _draws(applied: Applied) -> bool:
    """These are not even tried, since they may not take an input on its own."""
    name = type(applied.transform).__name__
    telling = any(part in name for part in ("Rand", "Jitter", "Augment", "Noise", "MixUp", "CutMix", "Elastic"))
    return applied.draws and (applied.takes_rows or telling)


def _generators() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
