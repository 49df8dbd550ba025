"""Each takes what `segue.load` returns and the sources, and gives one result for each."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from segue._utils import trees

Results = Iterator[dict[str, Any]]


def outputs(run: Any, sources: list[Any]) -> Results:
    """The task's outputs, as numbers."""
    for source, found in run.outputs(sources):
        yield _named(source) | {"outputs": trees.map_tensors(Tensor.tolist, found)}


def classes(run: Any, sources: list[Any], top_k: PositiveInt = 5) -> Results:
    """The likeliest class, its probability, and those of the `top_k` likeliest."""
    names = dict(enumerate(run.classes or ()))
    for source, chances in run.outputs(sources, _probabilities):
        best = chances.topk(min(top_k, len(chances)))
        scores = {names.get(number, number): chances[number].item() for number in best.indices.tolist()}
        yield _named(source) | {"class": next(iter(scores)), "score": best.values[0].item(), "scores": scores}


def _probabilities(scores: Tensor) -> Tensor:
    """One score is the logit of the second of two classes."""
    scores = scores[:, None] if scores.ndim == 1 else scores
    return (torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores).softmax(1)


def _named(source: Any) -> dict[str, Any]:
    return {"file": str(source)} if isinstance(source, Path) else {}
