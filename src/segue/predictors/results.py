"""Each takes what `segue.load` returns and the sources, and gives one result for each."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional

from segue import pictures, trees
from segue.datasets.images import SUFFIXES, read_image
from segue.errors import InputError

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


def masks(run: Any, sources: list[Any]) -> Results:
    """A mask whose pixels are class numbers, at the image's own size unless the run crops, and each class's share."""
    names = dict(enumerate(run.classes or ()))
    for source, chances in run.outputs(sources, _probabilities):
        if (
            isinstance(source, Image.Image) or getattr(source, "suffix", "").lower() in SUFFIXES
        ) and not run.preprocessing.crops:
            size = read_image(source).size[::-1]
            scale = min(1, (2**26 / (len(chances) * size[0] * size[1])) ** 0.5)  # A bound on the memory.
            chances = functional.interpolate(chances[None], [round(scale * n) for n in size], mode="bilinear")[0]
            numbers = functional.interpolate(chances.argmax(0)[None, None].float(), size, mode="nearest-exact")[
                0, 0
            ].long()
        else:
            numbers = chances.argmax(0)
        mask = run.keep(pictures.mask_to_image(numbers), f"{source.stem if isinstance(source, Path) else 'mask'}.png")
        shares = numbers.flatten().bincount() / numbers.numel()
        yield _named(source) | {
            "mask": mask,
            "shares": {names.get(i, i): n for i, n in enumerate(shares.tolist()) if n},
        }


def continuation(run: Any, sources: list[Any], tokens: PositiveInt = 50) -> Results:
    """The likeliest next `tokens` after each text."""
    if not hasattr(run.model, "generate") or not hasattr(run.preprocessing.reader, "decode"):
        raise InputError("continuing a text needs a Hugging Face model, and a dataset whose `reader` has `decode`")
    room = getattr(run.model.config, "max_position_embeddings", 2**20) - tokens
    for source, ids in run.samples(sources):
        prompt = ids[None, -max(room, 1) :].to(run.device)
        if not prompt.numel():
            raise InputError(f"{source} is empty, so there is nothing to continue")
        options = {
            "max_new_tokens": tokens,
            "do_sample": False,
            "pad_token_id": (trees.leaves(run.model.config.eos_token_id) or [0])[0],
        }
        generated = run.model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        yield _named(source) | {"text": run.preprocessing.reader.decode(generated[0, prompt.shape[1] :])}


def _probabilities(scores: Tensor) -> Tensor:
    """One score is the logit of the second of two classes."""
    scores = scores[:, None] if scores.ndim == 1 else scores
    return (torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores).softmax(1)


def _named(source: Any) -> dict[str, Any]:
    return {"file": str(source)} if isinstance(source, Path) else {}
