"""Filling parameters as a stage's `init` says."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from segue._utils import patterns
from segue._utils.computed_weights import ComputedWeight, computed_weights
from segue._utils.notices import warn
from segue._utils.randomness import reseed
from segue._utils.seeds import derive
from segue.build.ties import Claim, warn_of_conflicts
from segue.config.building import Builder
from segue.config.loading import Stage
from segue.config.spec import render
from segue.errors import InputError

Fill = Callable[[Tensor], object]


def apply_init_rules(task: nn.Module, stage: Stage, builder: Builder) -> set[str]:
    """Returns the keys that were set."""
    claims: list[Claim] = []
    for label, rule in stage.settings.init.items():
        fill = builder.build(rule.initializer)
        with stage.at("init", label, "match"):
            matches = patterns.match(task, rule.match)
            _fill_matches(task, matches, fill, stage)
        claims += [Claim(f"init.{label}", match, render(rule.initializer)) for match in matches]
    warn_of_conflicts(claims, "its first values")
    filled_ids = {id(claim.match.parameter) for claim in claims}
    return {name for name, parameter in task.named_parameters(remove_duplicate=False) if id(parameter) in filled_ids}


@torch.no_grad()
def _fill_matches(task: nn.Module, matches: list[patterns.Match], fill: Fill, stage: Stage) -> None:
    """A computed weight is filled as a whole, unless the pattern picks its stored parameters by their own names."""
    match_by_id = {id(match.parameter): match for match in matches}
    whole: dict[int, tuple[str, ComputedWeight]] = {}
    for name, weight in computed_weights(task).items():
        ids = list(map(id, weight.sources.values()))
        if all(source in match_by_id and name in match_by_id[source].spellings for source in ids):
            whole[ids[0]] = name, weight
            for source in ids:
                del match_by_id[source]

    for key, parameter in task.named_parameters():
        match = match_by_id.get(id(parameter))
        # A parametrization's own parameters are not part of the weight whose plain name reaches them.
        is_named = match is not None and not set(match.names).isdisjoint(match.spellings)
        if is_named or id(parameter) in whole:
            reseed(derive(stage.settings.seed, stage.name, "init", key))
        if id(parameter) in whole:
            _fill_computed(*whole[id(parameter)], fill)
        elif is_named:
            # Filled in the plain layout, so that channels-last does not change which draw goes where.
            values = parameter.detach().contiguous()
            fill(values)
            parameter.copy_(values)


def _fill_computed(name: str, weight: ComputedWeight, fill: Fill) -> None:
    before = weight.value()
    values = before.clone()
    fill(values)
    if torch.equal(values, before):
        return  # Some initializers pass over a vector.
    if not weight.assign(values):
        warn(f"init fills the input of the parametrization of {name}, which has no right_inverse, and not the weight")
    if not weight.value().isfinite().all():
        stored = " or ".join(name.removesuffix(weight.name) + source for source in weight.sources)
        raise InputError(f"{name} is normalised, and would not be finite with these values; match {stored} instead")
