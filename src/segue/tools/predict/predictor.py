"""`segue.load`."""

import os
from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from segue._utils import trees
from segue._utils.files import unused
from segue._utils.notices import warn
from segue._utils.randomness import preserved
from segue.config import registry
from segue.data.collation import stack
from segue.data.pipeline import UNREADABLE
from segue.engine.task import model_of
from segue.errors import InputError, SegueError, describe
from segue.jobs.vision.images import images_in
from segue.runtime.device import Precision, pick_device, pick_precision
from segue.tools.predict.preprocessing import Preprocessing
from segue.tools.trained import Opened

_MOST_VALUES = 2**22
"""In one batch of inputs, so that large photographs go one at a time."""


class Predictor:
    """A trained `task` and its `model`, in evaluation mode, with the run's preprocessing and `classes`."""

    def __init__(self, opened: Opened, split: str | None = None) -> None:
        settings = opened.stage.settings
        self.device = pick_device(settings.runtime.device)
        self.task = opened.build_task()
        opened.load_weights(self.task)
        self.task.to(self.device).eval()
        self.model, self.classes, self.input = model_of(self.task), opened.classes, opened.input
        self.preprocessing = Preprocessing(opened, split, self.device, self.task.predictor == "masks")
        self.tta = False
        self.out: Path | None = None
        self._precision = Precision(pick_precision(settings.runtime.precision, self.device), self.device)
        self._results = opened.builder.build(settings.predictor) or registry.lookup("predictor", self.task.predictor)
        self._results = self._results() if isinstance(self._results, type) else self._results
        self._unreadable: list[str] = []
        self._warned = self.task.predictor == "masks" or not self.input
        self._takes_clips = len(self.input.get("shape", ())) == 4

    def __call__(
        self, inputs: Any, *, tta: bool = False, out: str | PathLike[str] | None = None
    ) -> list[dict[str, Any]]:
        """One result per sample. `inputs` is a file, a folder, a PIL image or a sample's tensor, or a list of those.

        `tta` averages with the mirrored image. Results that are pictures are written into `out`, if given.
        """
        return list(self.stream(inputs, tta=tta, out=out))

    def stream(self, inputs: Any, *, tta: bool = False, out: Any = None) -> Iterator[dict[str, Any]]:
        """The same, one by one. Files that cannot be read are named in an error after all the others' results."""
        self.tta, self.out, self._unreadable = tta, out and Path(out), []
        sources = [
            each for given in (inputs if isinstance(inputs, list | tuple) else [inputs]) for each in self._find(given)
        ]
        yield from self._results(self, sources)
        if self._unreadable:
            raise InputError("\n".join(self._unreadable))

    def outputs(
        self, sources: list[Any], then: Callable[[Any], Any] = lambda outputs: outputs
    ) -> Iterator[tuple[Any, Any]]:
        """Each source with its row of `then(task.predict(batch))`, on the CPU."""
        waiting: list[tuple[Any, Any]] = []
        for source, sample in self.samples(sources):
            shapes = [each.shape for each in trees.tensors(sample)]
            full = len(waiting) >= min(64, _MOST_VALUES // max(sum(shape.numel() for shape in shapes), 1))
            if waiting and (full or shapes != [each.shape for each in trees.tensors(waiting[0][1])]):
                yield from self._forward(waiting, then)
                waiting = []
            waiting.append((source, sample))
        yield from self._forward(waiting, then) if waiting else ()

    def keep(self, content: Image.Image | bytes, name: str) -> Any:
        """Write a result into `out`, under a name that is still free, and return that. Or return it as it is."""
        if self.out is None:
            return content
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            path = unused(self.out / name)
            path.write_bytes(content) if isinstance(content, bytes) else content.save(path)
        except OSError as error:
            raise InputError(f"cannot write {name} into {self.out}: {error.strerror}") from error
        return str(path)

    def samples(self, sources: list[Any]) -> Iterator[tuple[Any, Any]]:
        for source in sources:
            try:
                inputs = self.preprocessing.read(source)
            except UNREADABLE as error:
                self._unreadable.append(f"cannot read {source}: {getattr(error, 'strerror', None) or error}")
            else:
                yield source, self.preprocessing.sample(inputs)

    def _forward(self, waiting: list[tuple[Any, Any]], then: Callable[[Any], Any]) -> Iterator[tuple[Any, Any]]:
        sources, samples = zip(*waiting, strict=True)
        inputs = self.preprocessing.batch(trees.to_device(stack(list(samples)), self.device))
        try:
            outputs = self._predict(inputs, then)
        except RuntimeError as error:
            shape = list(inputs.shape[1:]) if isinstance(inputs, Tensor) else None
            if shape == self.input.get("shape"):
                raise SegueError(f"predicting failed: {describe(error)}") from error
            self._unreadable += [
                f"{each} makes an input of the shape {shape}, and the model needs {self.input.get('shape')}: {error}"
                for each in sources
            ]
            return
        if (
            isinstance(inputs, Tensor)
            and not self._warned
            and list(inputs.shape[1:]) != (usual := self.input.get("shape"))
        ):
            self._warned = True
            warn(f"the input has the shape {list(inputs.shape[1:])}, and in the run it had {usual}")
        if self.tta:
            if not isinstance(inputs, Tensor) or inputs.ndim < 4 or not isinstance(outputs, Tensor):
                raise InputError("test-time augmentation mirrors images, and needs an image in and one tensor out")
            mirrored = self._predict(inputs.flip(-1), then)
            outputs = (outputs + (mirrored.flip(-1) if mirrored.ndim == inputs.ndim else mirrored)) / 2
        for row, source in enumerate(sources):
            yield source, trees.map_tensors(Tensor.cpu, _row(outputs, row, len(sources)))

    @torch.no_grad()
    def _predict(self, inputs: Any, then: Callable[[Any], Any]) -> Any:
        with self._precision.autocast():
            outputs = self.task.predict(inputs)
        return then(trees.map_tensors(lambda each: each.float() if each.is_floating_point() else each, outputs))

    def _find(self, given: Any) -> list[Any]:
        if not isinstance(given, str | PathLike):
            return [given]
        if not os.path.isdir(path := Path(given).expanduser()):
            return [path]
        if len(self.input.get("shape", ())) < 3:
            files = [str(each) for each in sorted(path.glob("[!.]*")) if each.is_file()]
        else:
            files = images_in(path) or [str(each) for each in sorted(path.glob("[!.]*.npy"))]
        if not files:
            raise InputError(f"there is nothing to predict on in {path}")
        frames = self._takes_clips and not files[0].endswith(".npy")
        return list(dict.fromkeys(Path(file).parent if frames else Path(file) for file in files))


def _row(outputs: Any, row: int, size: int) -> Any:
    """A list has one item per sample, as a detector's does."""
    if (isinstance(outputs, list) or (isinstance(outputs, Tensor) and outputs.ndim)) and len(outputs) == size:
        return outputs[row]
    items = trees.branches(outputs)
    return trees.rebuild(outputs, {key: _row(each, row, size) for key, each in items.items()}) if items else outputs


def load(
    run: str | PathLike[str],
    overrides: Iterable[str] = (),
    *,
    weights: str | None = None,
    split: str | None = None,
    client: str | None = None,
) -> Predictor:
    """The predictor of `RUN`, `RUN:best`, `RUN:stage` or `RUN:stage:step`. It needs none of the run's data.

    `weights` is `live` or `average`, and `split` says whose preprocessing to use: by default the first evaluation
    split's. `client` takes a federation's client's own model. The run's config imports code, so load only runs that
    you would trust as a script.
    """
    with preserved():
        return Predictor(
            Opened(Path(run), [overrides] if isinstance(overrides, str) else overrides, weights, client), split
        )
