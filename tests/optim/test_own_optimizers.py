"""Optimizers that are neither SGD nor Adam, against their own loops."""

import copy

import pytest
import torch
from helpers import assert_same_bits, in_process, refusal, weights
from own_code import Ascending, by_hand, fitting, fixed, plane, stopped_and_resumed
from torch import nn
from torch.nn import functional

import segue

MODEL = fixed(lambda: nn.Linear(3, 1))


class ByLoss(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        self.zero_grad()
        loss = closure().item()
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= self.param_groups[0]["lr"] * loss * parameter.grad


class OwnForm(torch.optim.SGD):
    def __init__(self, params, lr=0.05):
        super().__init__(params, lr, momentum=0.9)

    def state_dict(self):
        return {"inside": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inside"])


@pytest.mark.parametrize("cls", [Ascending, ByLoss, OwnForm])
def test_closures_wrappers_and_counters_train_and_resume_as_by_hand(cls):
    model = copy.deepcopy(MODEL)
    optimizer = cls(model.parameters())

    def closure():
        optimizer.zero_grad()
        with torch.enable_grad():
            loss = functional.mse_loss(model(plane().tensors[0]), plane().tensors[1])
            loss.backward()
        return loss

    first_rate = optimizer.param_groups[0]["lr"]
    for step in range(5):
        optimizer.param_groups[0]["lr"] = first_rate * (1 - step / 5)
        closure()
        optimizer.step(closure)

    def settings():
        return fitting(MODEL, plane(), 5, optimizer=f"{cls.__module__}.{cls.__name__}", schedule="linear")

    segue.train(settings(), out="straight")
    torch.testing.assert_close(weights("straight"), dict(model.state_dict()))
    stopped_and_resumed(settings, 3)
    assert_same_bits("straight", "resumed")


def linear():
    return fixed(lambda: nn.Linear(3, 1))


def test_a_schedule_free_optimizer_is_scored_exported_and_carried_in_its_evaluation_mode(capsys):
    schedulefree = pytest.importorskip("schedulefree")
    made = []

    def make(parameters):
        made.append(schedulefree.AdamWScheduleFree(parameters, lr=0.1))
        made[0].train()
        return made[0]

    model = by_hand(MODEL, plane(), 6, make)
    made[0].eval()

    def settings(every=None):
        base = fitting({"type": "test_own_optimizers.linear"}, plane(), 6, "mse", evaluate={"every": every})
        base["data"] = {"train": {"dataset": "own_code.plane", "batch_size": 12, "shuffle": False}}
        base["data"]["val"] = {"dataset": {"type": "own_code.plane", "size": 7}}
        return base | {"optimizer": {"type": "schedulefree.AdamWScheduleFree", "lr": 0.1}}

    result = segue.train(settings(), out="straight")
    torch.testing.assert_close(weights("straight"), dict(model.state_dict()))
    stopped_and_resumed(lambda: settings(every=1), 3)
    assert_same_bits("straight", "resumed", ["model.safetensors"])
    assert in_process(capsys, "eval", "straight")[0]["val/loss"] == result.metrics["val/loss"]
    later = settings() | {"start_from": "straight", "optimizer": {"type": "sgd", "lr": 0}}
    assert segue.train(later, out="later").metrics["val/loss"] == result.metrics["val/loss"]


def private(params, lr=0.1):
    from opacus.optimizers import DPOptimizer

    return DPOptimizer(torch.optim.SGD(params, lr, 0.5), noise_multiplier=0, max_grad_norm=1, expected_batch_size=12)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus_clears_its_own_gradients_and_needs_whole_batches():
    opacus = pytest.importorskip("opacus")

    def settings(**changes):
        base = fitting(None, plane(), optimizer={"type": "test_own_optimizers.private"}, **changes)
        base["task"]["model"] = opacus.GradSampleModule(copy.deepcopy(MODEL))
        return base

    stopped_and_resumed(settings, 2)
    wanted = by_hand(MODEL, plane(), make_optimizer=private, wrap=opacus.GradSampleModule)
    torch.testing.assert_close(weights("resumed"), dict(wanted.state_dict()))
    assert "whole batch in one pass" in refusal(settings(data__train__micro_batch_size=6))


def test_state_that_another_optimizer_cannot_take_is_named():
    segue.train(fitting(MODEL, plane(), optimizer__momentum=0.9), out="run")
    changed = fitting(MODEL, plane(), 6, optimizer="adam")
    assert (
        "optimizer's state is not kept" in segue.train(changed, out="run", resume=True, accept_changes=True).warnings[0]
    )


class Moved:
    class SGD(torch.optim.SGD):
        pass


def test_a_class_that_has_moved_keeps_its_state():
    segue.train(fitting(MODEL, plane(), 2, optimizer__momentum=0.9), out="run")
    moved = fitting(MODEL, plane(), 4, optimizer__momentum=0.9, optimizer__type="test_own_optimizers.Moved.SGD")
    assert not segue.train(moved, out="run", resume=True, accept_changes=True).warnings
    wanted = by_hand(MODEL, plane(), make_optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9))
    torch.testing.assert_close(weights("run"), dict(wanted.state_dict()))
