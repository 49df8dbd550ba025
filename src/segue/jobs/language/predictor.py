"""The predictor of language models."""

from typing import Any

import torch
from pydantic import PositiveInt

from segue._utils import trees
from segue.errors import InputError
from segue.parts.predictors import Results, _named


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
