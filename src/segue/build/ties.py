"""Finding rules that disagree about one tensor, which each reaches by another of its names."""

from collections.abc import Iterable
from typing import NamedTuple

from segue._utils.notices import warn
from segue._utils.patterns import Match


class Claim(NamedTuple):
    """What one rule wants for one parameter."""

    rule: str
    """Its key path."""
    match: Match
    value: object


def warn_of_conflicts(claims: Iterable[Claim], setting: str) -> None:
    """The claims are on one setting, and the last on a parameter wins. To be overridden by name is no conflict."""
    by_parameter: dict[int, list[Claim]] = {}
    for claim in claims:
        by_parameter.setdefault(id(claim.match.parameter), []).append(claim)

    conflicts: dict[tuple[str, str], list[tuple[Claim, Claim]]] = {}
    for *losers, winner in by_parameter.values():
        overridden = set(winner.match.names)
        for loser in reversed(losers):
            if loser.value != winner.value and overridden.isdisjoint(loser.match.names):
                conflicts.setdefault((loser.rule, winner.rule), []).append((loser, winner))
            overridden.update(loser.match.names)
    for (loser, winner), *others in conflicts.values():
        more = f" The same goes for {len(others)} more." if others else ""
        warn(
            f"{loser.match.names[0]} and {winner.match.names[0]} are one tied tensor, but {loser.rule} and "
            f"{winner.rule} disagree on {setting}. {winner.rule} prevails.{more} "
            "Leave the tensor out of one rule, or name it alike in both"
        )


def warn_of_products(first_factors: Iterable[Claim], second_factors: Iterable[Claim]) -> None:
    """The last claim of each sort scales a parameter's rate, which surprises if they mean different names."""
    firsts = {id(claim.match.parameter): claim for claim in first_factors}
    seconds = {id(claim.match.parameter): claim for claim in second_factors}
    for parameter_id, first in firsts.items():
        second = seconds.get(parameter_id)
        if second and set(first.match.names).isdisjoint(second.match.names):
            warn(
                f"{first.match.names[0]} and {second.match.names[0]} are one tied tensor, so both {first.rule} and "
                f"{second.rule} scale its rate. Leave the tensor out of one rule, or name it alike in both"
            )
