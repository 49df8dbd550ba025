"""`one_cycle` against torch's OneCycleLR."""

import pytest
import torch
from helpers import config, refusal

import segue

CYCLING = {"type": "one_cycle", "cycle_momentum": True}


def momentum_of(group):
    return group["betas"] if "betas" in group else group["momentum"]


class Settings:
    def __init__(self):
        self.rates, self.momenta = [], []

    def note(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])
        self.momenta.append(momentum_of(optimizer.param_groups[0]))

    def on_step_end(self, ctx):
        self.note(ctx.optimizers["main"])


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("steps", [3, 10, 15])
def test_the_momentum_is_torchs(optimizer, steps):
    wanted = Settings()
    plain = optimizer([torch.nn.Parameter(torch.zeros(1))], lr=0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(plain, 0.01, steps, base_momentum=0.8)
    for _ in range(steps):
        wanted.note(plain)
        plain.step()
        scheduler.step()
    seen = Settings()
    changes = {"optimizer": {"type": optimizer, "lr": 0.01}, "schedule": CYCLING | {"base_momentum": 0.8}}
    segue.train(config(length=steps, hooks={"seen": seen}, **changes), out="run")
    assert seen.momenta == wanted.momenta
    assert seen.rates == pytest.approx(wanted.rates, rel=1e-12)


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({}, True),
        ({"schedule__cycle_momentum": False}, False),
        ({"optimizer__momentum": 0}, False),
        ({"schedules": {"momentum": "constant"}}, False),
    ],
)
def test_a_still_momentum_is_mentioned(changes, warns, capsys):
    segue.train(config(length=1, schedule={"type": "one_cycle"}, **changes), out="run")
    assert ("cycle_momentum" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"schedule": CYCLING, "optimizer": "adagrad"}, "has no momentum"),
        ({"schedule": CYCLING, "schedules": {"momentum": "cosine"}}, "remove one of them"),
        ({"schedule": {"type": "chain", "windows": [{"schedule": CYCLING}]}}, "a window cannot cycle"),
        ({"schedule": {"type": "one_cycle", "max_momentum": 0.9}}, "need `cycle_momentum: true`"),
    ],
)
def test_a_cycle_that_cannot_apply_is_refused(changes, message):
    assert message in refusal(config(**changes))
