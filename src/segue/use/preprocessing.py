"""From a file to a model's input, the way a run's own evaluation does it, without the run's data."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from segue.config.signatures import signature_of
from segue.config.spec import Spec, walk
from segue.data.collation import image_to_tensor
from segue.data.transforms import Applied
from segue.datasets.arrays import Arrays
from segue.datasets.images import read_image
from segue.errors import InputError, suggest
from segue.notices import warn
from segue.use.opening import Opened

_TAKE_PIL = {"ToTensor", "PILToTensor", "ToImage"}


class Preprocessing:
    """The dataset's `reader`, then the split's transforms. Without an evaluation split, training's that do not draw."""

    def __init__(self, opened: Opened, split_name: str | None, device: torch.device) -> None:
        data = opened.stage.settings.data
        if split_name and split_name not in data.splits:
            raise InputError(f"the run has no split {split_name!r}.{suggest(split_name, data.splits)}")
        split = data.splits[split_name] if split_name else next(iter(data.splits.values()), data.train)
        self._opened, self._dataset, self._reader = opened, split.dataset, None
        self.transforms, self.batch_transforms = (
            [each for each in map(Applied, opened.builder.build(specs)) if split is not data.train or not _draws(each)]
            for specs in (split.transforms, split.batch_transforms)
        )
        for each in self.batch_transforms:
            if isinstance(each.transform, nn.Module):
                each.transform.to(device)
        specs = [value for _, value in walk([split.dataset, split.transforms]) if isinstance(value, Spec)]
        self._names = {spec.factory.__name__ for spec in specs}
        self.crops = any("Crop" in name for name in self._names)

    @property
    def reader(self) -> Any:
        self._reader = self._reader or self._make_reader()  # type: ignore[assignment]
        return self._reader

    def sample(self, source: Any) -> Any:
        """A tensor stands for what the dataset gives. Anything else is read as the dataset would."""
        inputs = torch.as_tensor(source) if isinstance(source, Tensor | np.ndarray) else self.reader(source)
        for transform in self.transforms:
            inputs = transform.on_input(inputs)
        return image_to_tensor(inputs) if isinstance(inputs, Image.Image) else inputs

    def batch(self, inputs: Any) -> Any:
        for transform in self.batch_transforms:
            inputs = transform.on_input(inputs)
        return inputs

    def _make_reader(self) -> Callable[[Any], Any]:
        builder = self._opened.builder
        specs = [value for _, value in walk(self._dataset) if isinstance(value, Spec)]
        for spec in specs:
            if reader := getattr(spec.factory, "reader", None):
                named = signature_of(reader).parameters
                return reader(**builder.build({key: value for key, value in spec.arguments.items() if key in named}))
        own = builder.build(specs[0].arguments.get("transform"))
        from_torchvision = specs[0].factory.__module__.startswith("torchvision")
        if not from_torchvision:
            warn(f"{specs[0].name} has no `reader`, so whatever it does to a file itself is not done here")
        mode = "L" if self._opened.input.get("shape", [])[:1] == [1] else "RGB"

        def read(source: Any) -> Any:
            if isinstance(source, Path) and source.suffix.lower() == ".npy":
                return Arrays.reader()(source)
            image = read_image(source, mode)
            inputs = image if from_torchvision or self._names & _TAKE_PIL else image_to_tensor(image)
            return own(inputs) if own else inputs

        return read


def _draws(applied: Applied) -> bool:
    name = type(applied.transform).__name__
    return applied.takes_rows or any(part in name for part in ("Rand", "Jitter", "Augment", "Noise", "Mix", "Elastic"))
