"""Comparisons that a config states about itself, such as `task.model.num_classes == task.losses.arc.classes`."""

import operator
import re
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from segue._utils.durations import Duration, parse
from segue.config.reading import scalar
from segue.config.signatures import signature_of
from segue.config.spec import AsIs, Section, Spec, children, render
from segue.errors import suggest

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
_OPERATOR = re.compile(r"""("[^"]*"|'[^']*')|(==|!=|<=|>=|<|>)""")


def violation(restriction: str, settings: Section) -> str | None:
    """Why a restriction does not hold, or None if it does."""
    signs = [match for match in _OPERATOR.finditer(restriction) if match[2]]
    if len(signs) != 1:
        return f"{restriction!r} is not one comparison of two things with {', '.join(_COMPARISONS)}"
    sides = restriction[: signs[0].start()].strip(), restriction[signs[0].end() :].strip()
    try:
        left, right = (_operand(side, settings) for side in sides)
        holds = _COMPARISONS[signs[0][2]](*_comparable(left, right))
    except (LookupError, TypeError, ValueError) as error:
        return f"{restriction!r}: {error}"
    return (
        None if holds else f"{restriction!r} does not hold: the left is {render(left)!r}, the right {render(right)!r}"
    )


def _comparable(left: Any, right: Any) -> tuple[Any, Any]:
    if not isinstance(left, Duration) and not isinstance(right, Duration):
        return render(left), render(right)
    one, other = (side if isinstance(side, Duration) else parse(side) for side in (left, right))
    if one.seconds is not None and other.seconds is not None:
        return one.seconds, other.seconds
    if one.unit != other.unit:
        raise ValueError(f"cannot compare {one.unit} with {other.unit}")
    return (one.amount, one.offset), (other.amount, other.offset)


def _operand(text: str, settings: Section) -> Any:
    if not text:
        raise ValueError("one side is empty")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if not isinstance(literal := scalar(text), str):
        return literal
    if text[0].isdigit():
        return parse(text, ("steps", "epochs", "rounds", "%", "s", "min", "h"))
    value: Any = settings
    for key in text.split("."):
        known = {str(name): child for name, child in (_defaults(value) | children(value)).items()}
        if key not in known:
            raise LookupError(f"there is no {key!r} in {text!r}.{suggest(key, known)} Text goes in quotes.")
        value = known[key].value if isinstance(known[key], AsIs) else known[key]
    return value


def _defaults(value: Any) -> dict[str, Any]:
    if isinstance(value, Spec):
        parameters = signature_of(value.receiver).parameters
        return {"type": value.name} | {k: p.default for k, p in parameters.items() if p.default is not Parameter.empty}
    return {k: v for k, v in vars(value).items() if k != "written"} if isinstance(value, Section) else {}
