"""Predictors. Each takes a loaded run and the sources to predict on, and yields one result for each source."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from segue import toolkit

if TYPE_CHECKING:
    from segue import Predictor


def outputs(run: "Predictor", sources: list[Any]) -> Iterator[dict[str, Any]]:
    """The task's outputs, as numbers.

    Args:
        run: The loaded run. Segue passes it.
        sources: The files, images or tensors to predict on. Segue passes them.

    Example:
        predictor: outputs
    """
    for source, task_outputs in run.outputs(sources):
        yield _file_entry(source) | {"outputs": toolkit.map_tensors(Tensor.tolist, task_outputs)}


def classes(run: "Predictor", sources: list[Any], top_k: PositiveInt = 5) -> Iterator[dict[str, Any]]:
    """The likeliest class, its probability, and those of the `top_k` likeliest.

    Args:
        run: The loaded run. Segue passes it.
        sources: The files, images or tensors to predict on. Segue passes them.
        top_k: How many classes a result's `scores` lists.

    Example:
        predictor: {type: classes, top_k: 3}
    """
    class_names = dict(enumerate(run.classes or ()))
    for source, probabilities in run.outputs(sources, _probabilities):
        top = probabilities.topk(min(top_k, len(probabilities)))
        scores = {class_names.get(number, number): probabilities[number].item() for number in top.indices.tolist()}
        likeliest = next(iter(scores))
        yield _file_entry(source) | {"class": likeliest, "score": top.values[0].item(), "scores": scores}


def _probabilities(scores: Tensor) -> Tensor:
    """The softmax over classes. A single score per sample is the logit of the second of two classes."""
    if scores.ndim == 1:
        scores = scores[:, None]
    if scores.shape[1] == 1:
        scores = torch.cat([torch.zeros_like(scores), scores], 1)
    return scores.softmax(1)


def _file_entry(source: object) -> dict[str, Any]:
    """A result names its source only if that is a file."""
    return {"file": str(source)} if isinstance(source, Path) else {}
