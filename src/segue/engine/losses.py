"""Loss terms, their weights, and the counts that make a mean of means into the mean of the global batch."""

from typing import Any

from torch import Tensor

from segue import dist
from segue.data.batches import MicroBatch
from segue.engine.context import Context
from segue.errors import InputError, suggest

Counts = dict[str | None, float | None]
"""By term, with the count of all other terms under None. A count of None marks a sum."""


def terms_of(losses: Any) -> dict[str, Tensor]:
    terms = losses if isinstance(losses, dict) else {"loss": losses}
    for name, value in terms.items():
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = (
                f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            )
            raise InputError(f"the loss term {name!r} is {found}; a loss is a tensor of one number, or a dict of those")
    return terms


def counts_of(ctx: Context, part: MicroBatch) -> Counts:
    given = ctx.task.count(part.data)
    by_term: dict[Any, Any] = given if isinstance(given, dict) else {} if given is None else {None: given}
    counts: Counts = {None: len(part.rows)} | {term: None if n is None else float(n) for term, n in by_term.items()}
    return dict.fromkeys(counts, 0) if part.filler else counts


def count_for(counts: Counts, term: str) -> float | None:
    return counts.get(term, counts[None])


def over_all_processes(counts: list[Counts]) -> list[Counts]:
    return counts if dist.size() == 1 else [each for own in dist.all_gather(counts) for each in own]


def weight_of(ctx: Context, term: str) -> float:
    weight = ctx.loss_weights.get(term, 1.0)
    return float(weight(ctx.progress)) if callable(weight) else weight


def check_weights(ctx: Context, terms: set[str]) -> None:
    for name in ctx.loss_weights.keys() - terms:
        hint = "A term that starts later must be there from the start, as zero"
        raise InputError(f"the task gave no loss term {name!r} in the first step.{suggest(name, terms)} {hint}")
