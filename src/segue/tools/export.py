"""`segue export`. What is written is read back and run, and kept only if its outputs are the model's."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from segue._utils import trees
from segue._utils.extras import require
from segue._utils.files import replacing, unused
from segue.engine.task import Task, model_of
from segue.errors import InputError, SegueError, describe
from segue.run.weights import write_weights
from segue.tools.trained import Opened

SUFFIXES = {"safetensors": ".safetensors", "torch": ".pt2", "onnx": ".onnx"}
_TOLERANCE = 1e-3
"""Of the largest output."""
_ONNX = "onnx onnxscript onnxruntime"
_ANY_BATCH = ({0: torch.export.Dim.DYNAMIC},)


class _Predicting(nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, inputs: Tensor) -> Any:
        return self.task.predict(inputs)


def export(opened: Opened, form: str | None, out: Path | None, shape: list[int] | None, force: bool) -> dict[str, Any]:
    form = form or next((name for name, suffix in SUFFIXES.items() if out and out.suffix == suffix), None)
    if form is None and out:
        raise InputError(f"{out} ends in none of {', '.join(SUFFIXES.values())}; say which with --format")
    form = form or "safetensors"
    if out and (out.is_dir() or (out.exists() and not force)):
        raise InputError(f"{out} exists; name another file, or replace a file with --force")
    name = f"{opened.stage.name}-step-{opened.checkpoint.step}{SUFFIXES[form]}"
    path = out or unused(opened.folder.path / "exports" / name)
    task = opened.build_task()
    opened.load_weights(task)
    module, shape = _Predicting(task).eval(), shape or opened.input.get("shape")
    if shape is None and form != "safetensors":
        raise InputError("the run's input is not one tensor; give the shape of one sample's with --shape")
    dtype = getattr(torch, opened.input.get("dtype", "float32"))
    found = {"file": str(path), "format": form, "weights": opened.weights, "input": shape, "classes": opened.classes}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    with replacing(path) as partial, torch.no_grad():
        if form == "safetensors":
            return found | {"max_difference": _write_weights(model_of(task), partial)}
        assert shape is not None
        # Sizes other than the traced one show that the batch is dynamic.
        traced, *others = (_random((size, *shape), dtype) for size in (2, 1, 3))
        try:
            expected = [trees.tensors(module(inputs)) for inputs in others]
        except Exception as error:
            raise InputError(
                f"the model takes no input of the shape {shape}; try --shape. {describe(error)}"
            ) from error
        with _quiet(form):
            run = (_write_onnx if form == "onnx" else _write_program)(module, traced, partial)
            got = [trees.tensors(run(inputs)) for inputs in others]
        pairs = [pair for both in zip(expected, got, strict=True) for pair in zip(*both, strict=True)]
        return found | {"max_difference": _difference(pairs)}


def _random(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    values = torch.rand(shape, generator=torch.Generator().manual_seed(shape[0]))
    return (values if dtype.is_floating_point else values.round()).to(dtype)


def _difference(pairs: list[tuple[Tensor, Tensor]]) -> float:
    worst = 0.0
    for expected, got in pairs:
        gap, expected, got = float("inf"), expected.double(), got.double()
        if expected.shape == got.shape:
            gap = float((expected - got).where(expected != got, 0).abs().max())  # Masks hold infinities.
        if not gap <= _TOLERANCE * max(float(expected.nan_to_num(0, 0, 0).abs().max()), 1):
            raise SegueError(f"the exported outputs differ from the model's by {gap:.3g}, so nothing was written")
        worst = max(worst, gap)
    return worst


def _write_weights(model: nn.Module, path: Path) -> float:
    write_weights(model, path)
    state = model.state_dict()
    return _difference([(state[key], tensor) for key, tensor in load_file(path).items() if tensor.numel()])


def _write_program(module: nn.Module, inputs: Tensor, path: Path) -> Callable[[Tensor], Any]:
    with path.open("w+b") as file:
        torch.export.save(torch.export.export(module, (inputs,), dynamic_shapes=_ANY_BATCH), file)
        file.seek(0)
        return torch.export.load(file).module()


def _write_onnx(module: nn.Module, inputs: Tensor, path: Path) -> Callable[[Tensor], Any]:
    *_, runtime = (require(name, _ONNX) for name in _ONNX.split())
    runtime.disable_telemetry_events()
    program = torch.onnx.export(module, (inputs,), dynamic_shapes=({0: "batch"},), input_names=["input"], dynamo=True)
    assert program is not None
    path.write_bytes(program.model_proto.SerializeToString())
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda batch: [torch.from_numpy(each) for each in session.run(None, {"input": batch.numpy()})]


@contextlib.contextmanager
def _quiet(form: str) -> Iterator[None]:
    """The exporters narrate on stdout, where the result goes."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    except (SegueError, OSError):
        raise
    except Exception as error:
        raise SegueError(f"this model cannot be exported as {form}: {describe(error.__cause__ or error)}") from error
    finally:
        logging.disable(logging.NOTSET)
