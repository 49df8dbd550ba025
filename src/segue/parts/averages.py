"""Weight averages. Each function gives the share that the newest weights get in an update of the average."""

from typing import Annotated

from pydantic import Field


def ema(updates: int, decay: Annotated[float, Field(ge=0, lt=1)] = 0.999, warmup: bool = False) -> float:
    """An exponential moving average.

    Args:
        updates: The number of earlier updates. Segue passes it.
        decay: The share of the old average that an update keeps.
        warmup: Limit the decay to (1 + n) / (10 + n) after n updates, so that the first weights fade quickly.

    Example:
        average:
          method: {type: ema, decay: 0.99, warmup: true}
    """
    if warmup:
        decay = min(decay, (1 + updates) / (10 + updates))
    return 1 - decay


def swa(updates: int) -> float:
    """The plain mean of the weights at each update.

    Args:
        updates: The number of earlier updates. Segue passes it.

    Example:
        average: {method: swa, start: 75%, every: 1 epoch}
    """
    return 1 / (updates + 1)
