"""How much of the newest weights a weight average takes."""

from typing import Annotated

from pydantic import Field


def ema(updates: int, decay: Annotated[float, Field(ge=0, lt=1)] = 0.999, warmup: bool = False) -> float:
    """An exponential moving average. With `warmup`, the decay is at most (1 + n) / (10 + n) after n updates."""
    return 1 - (min(decay, (1 + updates) / (10 + updates)) if warmup else decay)


def swa(updates: int) -> float:
    """The plain mean of the weights at each update."""
    return 1 / (updates + 1)
