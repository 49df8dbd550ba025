from functools import partial

import pytest
import torch
from helpers import config, lines
from torch import nn
from torch.utils.data import TensorDataset

import segue
from segue.lifelong.methods.importance import grown_to
from segue.parts.supervised import Supervised


def test_named_losses_are_weighted_and_logged():
    losses = {"ce": "cross_entropy", "margin": "multi_margin"}
    ramp = {"type": "linear", "start": 0, "end": 2}
    segue.train(config(task__losses=losses, task__loss_weights={"ce": 0.5, "margin": ramp}, log__every=1), out="run")
    for line in lines("run")[:8]:
        expected = 0.5 * line["train/loss/ce"] + (line["step"] - 1) / 4 * line["train/loss/margin"]
        assert line["train/loss"] == pytest.approx(expected)


def test_regression_with_plain_torch_objects():
    x = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
    model = nn.Linear(3, 1)
    task = {"type": "supervised", "model": model, "losses": {"mse": nn.MSELoss()}}
    data = {"train": {"dataset": TensorDataset(x, x @ torch.tensor([[1.0], [2], [3]])), "batch_size": 64}}
    segue.train({"task": task, "data": data, "optimizer": "lbfgs", "length": 3}, out="run")
    torch.testing.assert_close(model.weight.data, torch.tensor([[1.0, 2, 3]]), atol=1e-3, rtol=0)


def test_bound_class_weights_and_remembered_weights_follow_the_device():
    task = Supervised(nn.Linear(2, 3), {"ce": partial(nn.functional.cross_entropy, weight=torch.ones(3))}).to("meta")
    task.loss((torch.ones(4, 2, device="meta"), torch.ones(4, dtype=torch.long, device="meta")), None)
    assert (
        task.terms["ce"].keywords["weight"].is_meta
        and grown_to({"bias": task.model.bias}, {"bias": torch.ones(3)})["bias"].is_meta
    )


def test_a_deterministic_loss_over_pixels_takes_rows_off_the_cpu(monkeypatch):
    scores, masks = torch.randn(2, 3, 4, 5, requires_grad=True), torch.randint(3, (2, 4, 5))
    loss = nn.CrossEntropyLoss(ignore_index=1)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    found = Supervised(nn.Identity(), {"ce": loss}).compare(scores, masks)["ce"]
    assert "NllLossBackward" in found.grad_fn.name()
    torch.testing.assert_close(found, loss(scores, masks))
