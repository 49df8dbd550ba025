"""For tests in which ordinary PyTorch code meets Segue, with a plain loop as the oracle."""

import collections
import copy
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import merged
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import segue


class Anything(segue.Task):
    def __init__(self):
        super().__init__()
        self.model = nn.Linear(1, 1)

    def loss(self, batch, ctx):
        return self.model.bias.square().sum()


class KeepBatches:
    """Adds each step's samples to a file for each process, so that they outlive a stop."""

    watches_only = True

    def on_step_end(self, ctx):
        with open(ctx.out / f"seen-{segue.dist.rank()}.jsonl", "a") as file:
            file.writelines(json.dumps(batch.tolist()) + "\n" for batch in ctx.micro_batches)


def samples_seen(out):
    files = sorted(Path(out).glob("stages/main/seen-*.jsonl"))
    return [sample for file in files for line in file.read_text().splitlines() for sample in json.loads(line)]


def reading(dataset, steps, batch_size=6, **changes):
    base = {
        "task": "own_code.Anything",
        "data": {"train": {"batch_size": batch_size}},
        "optimizer": "sgd",
        "length": steps,
        "hooks": {"keep": "own_code.KeepBatches"},
    }
    settings = merged(base, changes)
    settings["data"]["train"]["dataset"] = dataset
    return settings


def fitting(model, dataset, steps=4, loss=None, task="supervised", **changes):
    """Whole-batch SGD on a copy of the model."""
    base = {
        "task": {"type": task, "model": copy.deepcopy(model)},
        "data": {"train": {"batch_size": len(dataset), "shuffle": False}},
        "optimizer": {"type": "sgd", "lr": 0.1},
        "length": steps,
    }
    if loss or task == "supervised":
        base["task"]["losses"] = {"error": loss or nn.MSELoss()}
    settings = merged(base, changes)
    settings["data"]["train"]["dataset"] = dataset
    return settings


def plane(size=12):
    inputs = torch.randn(size, 3, generator=torch.Generator().manual_seed(size))
    return TensorDataset(inputs, inputs @ torch.tensor([[2.0], [-1.0], [0.5]]))


def fixed(make):
    torch.manual_seed(1)
    return make()


def by_hand(
    model, dataset, steps=4, make_optimizer=None, loss=nn.functional.mse_loss, before_step=None, wrap=nn.Module.train
):
    """The trained copy of the model. `before_step` gets that copy."""
    model = wrap(copy.deepcopy(model))
    optimizer = make_optimizer(model.parameters()) if make_optimizer else torch.optim.SGD(model.parameters(), 0.1)
    inputs, targets = dataset.tensors
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        if before_step:
            before_step(model)
        optimizer.step()
    return model


def warnings_of(settings, out="run", **options):
    return "\n".join(segue.train(settings, out=out, **options).warnings)


def stopped_and_resumed(make_settings, step, out="resumed"):
    """`make_settings` gives fresh live objects for each launch."""
    settings = make_settings()
    settings.setdefault("hooks", {})["interrupt"] = {"type": "parts.Interrupt", "at": [step]}
    with pytest.raises(segue.Stopped):
        segue.train(settings, out=out)
    return segue.train(make_settings(), out=out, resume=True)


class Numbers(IterableDataset):
    """The numbers below 48, of which a process may keep its share, in an order that may be its own."""

    def __init__(self, share: bool = False, order: str = "fixed"):
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.share, self.order = share, order

    def __iter__(self):
        numbers = list(range(self.rank, 48, self.size) if self.share else range(48))
        if self.order != "fixed":
            np.random.default_rng(self.rank if self.order == "by rank" else None).shuffle(numbers)
        return iter(numbers)


def share_of_a_list():
    return [torch.tensor(number) for number in range(segue.dist.rank(), 48, segue.dist.size())]


class Ascending(torch.optim.Optimizer):
    """Takes its gradient a little way uphill, and leaves the update to an optimizer that it wraps."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})
        self.inner = torch.optim.SGD(self.param_groups, lr, momentum=0.9)
        self.steps = 0
        self.recent = collections.deque([1.0], maxlen=3)

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        parameters = self.param_groups[0]["params"]
        self.recent.append(float(parameters[0].grad.norm()))
        moves = [parameter.grad / self.steps / sum(self.recent) for parameter in parameters]
        for parameter, move in zip(parameters, moves, strict=True):
            parameter += move
        closure()
        for parameter, move in zip(parameters, moves, strict=True):
            parameter -= move
        self.inner.step()


class Odd(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.wave = nn.Parameter(torch.zeros(3, dtype=torch.complex128))
        self.register_buffer("blocked", torch.tensor([0, -torch.inf, 0]))
        self.register_buffer("graph", torch.eye(3).to_sparse())
        self.register_buffer("rows", torch.eye(3).to_sparse_csr())
        self.register_buffer("history", torch.zeros(0))
        self.register_buffer("first_mean", None)

    def forward(self, inputs):
        if self.training:
            self.history = torch.cat([self.history, self.bias.detach()])
            self.first_mean = inputs.mean() if self.first_mean is None else self.first_mean
        inputs = (self.graph @ (self.rows @ inputs.T)).T * self.blocked.softmax(0)
        return super().forward(inputs) + (inputs * self.wave * 1j).real.sum(1, keepdim=True).float()


def odd():
    return fixed(Odd)
