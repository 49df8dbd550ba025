"""Loss terms, their weights, and the counts that make a mean of means into the mean of the global batch."""

from dataclasses import dataclass

from torch import Tensor

from segue.data.batches import MicroBatch
from segue.engine.context import Context, engine_of
from segue.engine.task import Losses, Task
from segue.errors import InputError, suggest


@dataclass(slots=True)
class Counts:
    """What each loss term of one micro-batch is a mean over. A count of None marks a term that is a sum."""

    default: float | None
    by_term: dict[str, float | None]

    def of(self, term: str) -> float | None:
        return self.by_term.get(term, self.default)

    def has_zero(self) -> bool:
        return self.default == 0 or 0 in self.by_term.values()


def count_terms(task: Task, micro_batch: MicroBatch) -> Counts:
    stated = task.count(micro_batch.data)
    by_term = stated if isinstance(stated, dict) else {}
    if micro_batch.is_dummy:
        return Counts(0, dict.fromkeys(by_term, 0))
    default = len(micro_batch.rows) if stated is None or isinstance(stated, dict) else float(stated)
    return Counts(default, {term: None if count is None else float(count) for term, count in by_term.items()})


def as_terms(losses: Losses) -> dict[str, Tensor]:
    """A lone tensor is the term `loss`."""
    terms = losses if isinstance(losses, dict) else {"loss": losses}
    for name, value in terms.items():
        if not isinstance(value, Tensor) or value.numel() != 1:
            what = f"tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise InputError(
                f"the loss term {name!r} is a {what}; a loss is a tensor of one number, or a dict of those"
            )
    return terms


def logged_name(term: str, phase: str | None) -> str:
    """Within a phase, a lone loss goes by the phase's name."""
    return phase if phase and term == "loss" else term


def weight_of(ctx: Context, term: str) -> float:
    weight = engine_of(ctx).loss_weights.get(term, 1.0)
    return float(weight(ctx.progress)) if callable(weight) else weight


def check_weights(ctx: Context, terms: set[str]) -> None:
    """Refuse a weight for a term that the task does not give."""
    for name in engine_of(ctx).loss_weights:
        if name not in terms:
            hint = "A term that starts later must be there from the start, as zero"
            raise InputError(f"the task gave no loss term {name!r} in the first step.{suggest(name, terms)} {hint}")
