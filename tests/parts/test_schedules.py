import pytest
import torch
from helpers import lines, scripted, stop_at
from torch.optim import lr_scheduler

import segue
from segue._utils.durations import Clock, Progress
from segue.config.building import Builder
from segue.config.loading import load


def build(spec):
    return Builder(0, lambda seed: None).build(load({"schedule": spec}, complete=False).stages[0].settings.schedule)


def curve(spec, total=20):
    schedule = build(spec)
    return [schedule(Progress(step, Clock(total, 4))) for step in range(total)]


def warm_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5), lr_scheduler.CosineAnnealingLR(optimizer, 15)]
    return lr_scheduler.SequentialLR(optimizer, parts, [5])


RAMP = {"schedule": {"type": "linear", "start": 0.1, "end": 1}, "end": 5}
TORCH = [
    ({"type": "linear", "end": 0.2}, lambda o: lr_scheduler.LinearLR(o, 1, 0.2, 20)),
    ({"type": "step", "every": "1 epoch", "gamma": 0.5}, lambda o: lr_scheduler.StepLR(o, 4, 0.5)),
    ({"type": "multistep", "milestones": [3, "50%"]}, lambda o: lr_scheduler.MultiStepLR(o, [3, 10])),
    ({"type": "exponential", "gamma": 0.9}, lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
    ({"type": "polynomial", "power": 2}, lambda o: lr_scheduler.PolynomialLR(o, 20, 2)),
    ({"type": "cosine", "end": 0.1}, lambda o: lr_scheduler.CosineAnnealingLR(o, 20, 0.1)),
    (
        {"type": "cosine_restarts", "period": 3, "period_scale": 2},
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3, 2),
    ),
    ("one_cycle", lambda o: lr_scheduler.OneCycleLR(o, 1, 20)),
    ({"type": "cosine", "warmup": "25%", "warmup_from": 0.1}, warm_cosine),
    ({"type": "chain", "windows": [RAMP, {"schedule": "cosine"}]}, warm_cosine),
    (
        {"type": "product", "windows": [RAMP, {"schedule": {"type": "exponential", "gamma": 0.9}}]},
        lambda o: lr_scheduler.ChainedScheduler(
            [lr_scheduler.LinearLR(o, 0.1, 1, 5), lr_scheduler.ExponentialLR(o, 0.9)]
        ),
    ),
]


@pytest.mark.parametrize(("spec", "reference"), TORCH)
def test_against_torch(spec, reference):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler, expected = reference(optimizer), []
    for _ in range(20):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert curve(spec) == pytest.approx(expected, abs=1e-9)


def test_warmup_stable_decay():
    assert curve({"type": "wsd", "warmup": 2, "decay": 4}, 8) == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_fixed_step_drops_one_update_late():
    assert curve({"type": "fixed_step", "base_lr": 1, "steps": [1, 3], "max_steps": 5}, 5) == [1, 1, 0.5, 0.5, 0.25]


@pytest.mark.parametrize(
    ("spec", "rate", "drops", "length"),
    [
        ("S_long", 1e-4, [400_000, 500_000, 600_000, 800_000, 1_000_000], 1_200_000),
        ("S_fine_half", 1e-5, [100_000, 150_000, 200_000], 250_000),
        ({"type": "S_pretrain", "stretch": 0.0003}, 1e-4, [], 30),
        ({"type": "S_experimental_second_phase_half", "stretch": 0.0003}, 5e-5, [7, 15, 22, 30], 30),
        ("S_none", 1e-4, [], 100_000_000),
    ],
)
def test_presets(spec, rate, drops, length):
    preset = build(spec)
    assert (preset.base_lr, preset.drops, preset.length) == (rate, drops, length)


@pytest.mark.parametrize(
    ("changes", "overrides", "expected"),
    [
        ({"stages": {"a": {"schedule": "S_fine"}}}, [], (1e-5, 500_000)),
        ({"schedule": "S_fine"}, [], (1.0, 3)),
        ({"stages": {"a": {"schedule": "S_fine", "length": 9}}}, [], (1e-5, 9)),
        ({"stages": {"a": {"schedule": "S_fine"}}}, ["optimizer.lr=0.5"], (0.5, 500_000)),
        ({"stages": {"a": {"length": 9}}}, ["schedule=S_short"], (1e-4, 600_000)),
        ({"schedule": "S_fine", "length": None, "optimizer": "adam"}, [], (1e-5, 500_000)),
    ],
)
def test_the_nearer_rate_and_length_win(changes, overrides, expected):
    settings = load(scripted(**changes), overrides).stages[0].settings
    assert (settings.optimizer.arguments["lr"], settings.length.written) == expected


def test_plateau_keeps_its_state():
    plateau = {"type": "plateau", "metric": "val/score", "mode": "max", "patience": 1, "gamma": 0.5}
    settings = scripted([3, 2, 2, 1, 1, 5], schedule={"type": "product", "windows": [{"schedule": plateau}]})
    for step in (2, 4):
        stop_at(settings, "run", step)
    segue.train(settings, out="run")
    assert lines("run", "lr") == [1, 1, 1, 0.5, 0.5, 0.25]


def halfway(progress, floor: float = 0.0):
    return max(1 - 2 * progress, floor)


def test_a_function_is_a_schedule():
    segue.train(scripted(schedule={"type": "test_schedules.halfway", "floor": 0.1}, length=4), out="run")
    assert lines("run", "lr") == [1, 0.5, 0.1, 0.1]
