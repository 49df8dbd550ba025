"""The components and the data of the golden configs. They use only what the first release made public."""

import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, IterableDataset

import segue


def write_data(folder):
    """The files that the configs find through the environment variable GOLDEN_DATA."""
    generator = np.random.default_rng(0)
    folder = Path(folder)
    for name in ("cat", "dog"):
        (folder / "pictures" / name).mkdir(parents=True)
        for number in range(6):
            pixels = generator.integers(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / "pictures" / name / f"{number}.png")

    poses = [[[1, 0, 0, shift], [0, 1, 0, 0], [0, 0, 1, 3], [0, 0, 0, 1]] for shift in (-1, 0, 1)]
    frames = [{"file_path": f"pictures/cat/{n}.png", "transform_matrix": pose} for n, pose in enumerate(poses)]
    (folder / "transforms.json").write_text(json.dumps({"camera_angle_x": 0.7, "frames": frames}))

    inputs = generator.integers(-8, 8, size=(24, 4)) / 8
    np.save(folder / "x.npy", inputs)
    np.save(folder / "y.npy", inputs.sum(1, keepdims=True))
    weight = torch.from_numpy(generator.integers(-8, 8, size=(6, 4)) / 16).float()
    save_file({"encoder.0.weight": weight, "encoder.0.bias": torch.zeros(6)}, folder / "encoder.safetensors")


class Points(Dataset):
    """Four classes. Each sample draws from all three global generators."""

    classes = ["a", "b", "c", "d"]

    def __init__(self, size: int = 24, unreadable: int | None = None, non_finite: int | None = None):
        self.targets = torch.arange(size) % 4
        noise = torch.from_numpy(np.random.default_rng(size).normal(size=(size, 4))).float()
        self.inputs = functional.one_hot(self.targets) + noise / 2
        self.site = [index // 4 % 2 for index in range(size)]
        self.period = [2 * index // size for index in range(size)]
        self.unreadable = unreadable
        if non_finite is not None:
            self.inputs[non_finite] = torch.nan

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        if index == self.unreadable:
            raise OSError("this sample is damaged")
        jitter = torch.rand(4) + np.random.rand() + random.random()
        return self.inputs[index] + jitter / 20, int(self.targets[index])


class PointStream(IterableDataset):
    classes = Points.classes

    def __init__(self, size: int = 22, first: int = 0, stride: int = 1):
        self.points = Points(size)
        self.rows = range(first, size, stride)

    def __iter__(self):
        return (self.points[row] for row in self.rows)

    def shard(self, count, index):
        return PointStream(len(self.points), index, count)


class Sentences(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        ids = torch.arange(index, index + 3 + index % 4) % 7
        return {"input_ids": ids, "labels": ids}


class People(Dataset):
    """Four identities for each of two sites and two periods, as (image, identity, camera, is a query)."""

    def __init__(self):
        self.images = torch.from_numpy(np.random.default_rng(1).random((64, 1, 6, 6))).float()
        self.targets = torch.arange(64) // 4
        self.site = (self.targets // 4 % 2).tolist()
        self.period = (self.targets // 8).tolist()

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], int(self.targets[index]), index % 4, index % 4 == 0


class Net(nn.Module):
    def __init__(self, num_classes: int = 4, dropout: float = 0.1):
        super().__init__()
        first = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh())
        second = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(dropout))
        self.backbone = nn.Sequential(first, second)
        self.head = nn.Linear(6, num_classes)

    def forward(self, inputs):
        return self.head(self.backbone(inputs))


def bigram():
    return nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7))


class Gan(segue.Task):
    def __init__(self):
        super().__init__()
        self.model = nn.Linear(2, 4)
        self.critic = nn.Linear(4, 1)

    def loss(self, batch, ctx):
        real = batch[0]
        fake = self.critic(self.model(torch.rand(len(real), 2)))
        if ctx.phase == "generator":
            return {"loss": functional.softplus(-fake).mean(), "size": self.model.weight.square().mean()}
        return functional.softplus(fake).mean() + functional.softplus(-self.critic(real)).mean()


class TwoStreams(segue.Task):
    def __init__(self, model: nn.Module):
        super().__init__()
        self.model = model

    def loss(self, batch, ctx):
        inputs, targets = batch["train"]
        entropy = self.model(batch["more"][0]).logsumexp(1).mean()
        return {"ce": functional.cross_entropy(self.model(inputs), targets), "entropy": entropy}

    def count(self, batch):
        return {"entropy": len(batch["more"][0])} if isinstance(batch, dict) else None

    def evaluate(self, batch, ctx):
        return self.model(batch[0]), batch[1]


def mean_margin(scores, targets):
    return (scores.max(1).values - scores.gather(1, targets[:, None])[:, 0]).mean()


class Nudge:
    """A hook that has state, draws, logs and changes the weights."""

    def __init__(self):
        self.calls = 0

    @torch.no_grad()
    def on_step_end(self, ctx):
        self.calls += 1
        next(ctx.task.parameters()).add_(1e-3 * self.calls * torch.rand(()))
        ctx.log("calls", self.calls)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Rotating:
    """A sampler with state."""

    def __init__(self, dataset):
        self.size = len(dataset)
        self.epochs = 0

    def __len__(self):
        return self.size

    def __iter__(self):
        self.epochs += 1
        return iter(torch.arange(self.size).roll(5 * self.epochs).tolist())

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


def own_step(ctx):
    optimizer = ctx.optimizers["main"]
    optimizer.zero_grad()
    for batch in ctx.micro_batches:
        ctx.task.loss(batch, ctx)["mse"].backward()
    for parameter in ctx.task.parameters():
        parameter.grad = segue.dist.all_reduce(parameter.grad, "mean")
    optimizer.step()


class Halving(segue.Strategy):
    def backward(self, loss, only):
        super().backward(loss / 2, only)


class Kill:
    """Kills the process at the `stage:step` that the environment variable GOLDEN_KILL names."""

    watches_only = True

    def on_step_end(self, ctx):
        if os.environ.get("GOLDEN_KILL") == f"{ctx.stage}:{ctx.step}":
            os.kill(os.getpid(), signal.SIGKILL)
