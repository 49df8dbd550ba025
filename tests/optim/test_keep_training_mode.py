"""Frozen modules that stay in training mode."""

import pytest
import torch
from helpers import assert_same_bits, interrupted, refusal, stop_at, weights
from torch import nn
from torch.utils.data import TensorDataset

import segue

INPUTS = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(8) % 2


def network(dropout: float = 0.0):
    torch.manual_seed(1)
    return nn.Sequential(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(dropout)), nn.Linear(4, 2))


def dataset():
    return TensorDataset(INPUTS, LABELS)


def config(pattern, dropout=0.0):
    return {
        "task": {"type": "classification", "model": {"type": network, "dropout": dropout}},
        "data": {"train": {"dataset": dataset, "batch_size": 8}, "val": {"dataset": dataset}},
        "optimizer": {"type": "sgd", "lr": 0.1},
        "length": 4,
        "evaluate": {"every": 1},
        "checkpoint": {"every": 1},
        "freeze": ["model.0"],
        "keep_training_mode": [pattern],
    }


@pytest.mark.parametrize("pattern", ["model.0", "type:BatchNorm1d", "model.0 and kind:norm", "not type:Dropout"])
def test_against_a_plain_loop(pattern):
    model = network()
    optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(INPUTS), LABELS).backward()
        optimizer.step()
    segue.train(config(pattern, dropout=0.0 if pattern == "model.0" else 0.5), out="run")
    torch.testing.assert_close(weights("run"), dict(model.state_dict()))


def test_resume_has_the_statistics_that_moved():
    settings = config("model.0", dropout=0.5)
    segue.train(interrupted(settings), out="straight")
    stop_at(settings, "resumed", 3)
    segue.train(interrupted(settings), out="resumed")
    assert_same_bits("straight", "resumed")


def test_a_pattern_must_match():
    assert "keep_training_mode: 'model.9' matches no module" in refusal(config("model.9"))
