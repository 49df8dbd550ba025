"""Factories whose arguments their signature does not show, and functions that are metrics."""

import functools

import pytest
import torch
from helpers import config, problems, refusal
from torch import nn

import segue
from segue.config.building import Builder
from segue.config.loading import load


def layer(width: int = 2, activation: nn.Module | None = None):
    return nn.Sequential(nn.Linear(2, width), activation or nn.Identity())


def pops_in_a_loop(**options):
    for name in ["rate"]:
        options.pop(name, None)
    return layer(**options)


def filters(**options):
    options = {name: value for name, value in options.items() if name != "rate"}
    return layer(**options)


def passes_to_one_that_pops(**options):
    return pops_in_a_loop(**options)


def taking_rate(function):
    @functools.wraps(function)
    def wrapper(rate=0, **options):
        return function(**options)

    return wrapper


def converts(**options):
    options["width"] = {"wide": 7}[options["width"]]
    return layer(**options)


def passes_on_sometimes(plain: bool = True, **options):
    return nn.Identity() if plain else layer(**options)


def build(factory, **arguments):
    settings = load(config(task__model={"type": factory, **arguments})).stages[0].settings
    return Builder(0, torch.manual_seed).build(settings.task.arguments["model"])


@pytest.mark.parametrize("factory", [pops_in_a_loop, filters, passes_to_one_that_pops, taking_rate(layer)])
def test_the_factory_decides(factory, capsys):
    assert build(factory, rate=0.5, width=3)[0].out_features == 3
    assert "warning" not in capsys.readouterr().err
    with pytest.raises(segue.ConfigError, match="Did you mean 'width'"):
        build(factory, widht=3)


def test_a_value_may_be_converted_on_its_way():
    assert build(converts, width="wide")[0].out_features == 7


def test_a_typo_that_is_swallowed_is_named(capsys):
    build(passes_on_sometimes, widht=3)
    assert "Did you mean 'width'" in capsys.readouterr().err


def largest(errors):
    return errors.max()


def weighted(outputs, targets, shares):
    return ((outputs - targets) * shares).sum()


def make_metric(k: int):
    return largest


class Gives(segue.Task):
    def __init__(self, count: int):
        super().__init__()
        self.model = nn.Linear(1, 1)
        self.outputs = tuple(torch.tensor([value]) for value in (5.0, 3.0, 2.0)[:count])

    def loss(self, batch, ctx):
        return self.model.weight.sum()

    def evaluate(self, batch, ctx):
        return self.outputs


@pytest.mark.parametrize(("metric", "count", "score"), [(largest, 1, 5), (weighted, 3, 4)])
def test_a_metric_takes_what_evaluate_returns(metric, count, score):
    task = {"type": Gives, "count": count}
    settings = config(task=task, length=1, data__val__batch_size=20, data__val__metrics={"m": {"type": metric}})
    assert segue.train(settings, out="run")["metrics"]["val/m"] == score


def test_a_metrics_factory_still_needs_its_settings():
    assert "missing argument 'k'" in refusal(config(data__val__metrics={"m": {"type": make_metric}}))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer=1.5", "expected an optimizer"),
        ("evaluate.every={_ref_: math.sqrt}", "evaluate.every: expected a number of"),
        ("evaluate={_ref_: math.sqrt}", "expected a mapping"),
        ("seed={_ref_: math.pi}", "expected a whole number"),
        ("freeze=[{_ref_: math.sqrt}]", "expected a list"),
    ],
)
def test_a_setting_of_the_wrong_sort(override, message):
    assert message in problems(config(), override)
