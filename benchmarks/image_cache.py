"""The input pipeline of a cached image folder, from its second epoch, against torchvision's ImageFolder."""

import argparse
import tempfile
import time
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import segue

EPOCHS, BATCH = 4, 128


class Idle(segue.Task):
    """Does next to nothing with a batch, and notes when each epoch begins."""

    def __init__(self) -> None:
        super().__init__()
        self.model, self.starts = nn.Linear(1, 1), {}

    def loss(self, batch: Any, ctx: segue.Context) -> Tensor:
        self.starts.setdefault(ctx.epoch, time.perf_counter())
        return self.model.bias.sum()


def with_segue(root: str) -> float:
    changes = [{"type": "random_crop", "padding": 4}, "random_flip", {"type": "normalize", "mean": 0.5, "std": 0.25}]
    data = {"dataset": {"type": "image_folder", "root": root, "cache": True}, "batch_size": BATCH}
    config = {"task": (task := Idle()), "data": {"train": data | {"batch_transforms": changes}}, "optimizer": "sgd"}
    with tempfile.TemporaryDirectory() as out:
        segue.train(config | {"length": f"{EPOCHS + 1} epochs", "loggers": {"console": None}}, out=out)
    return (task.starts[EPOCHS] - task.starts[1]) / (EPOCHS - 1)


def with_torchvision(root: str, workers: int) -> float:
    folder = datasets.ImageFolder(root)
    crop, flip = transforms.RandomCrop(folder[0][0].size[::-1], padding=4), transforms.RandomHorizontalFlip()
    folder.transform = transforms.Compose([crop, flip, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    loader = DataLoader(folder, BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    for _ in range(2):
        began = time.perf_counter()
        for _ in loader:
            pass
    return time.perf_counter() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="class folders of images of one size")
    root, workers = parser.parse_args().root, torch.get_num_threads()
    rounds = [(with_segue(root), with_torchvision(root, 0), with_torchvision(root, workers)) for _ in range(3)]
    own, alone, helped = map(median, zip(*rounds, strict=True))
    print(
        f"Seconds per epoch: Segue {own:.3f}; ImageFolder {alone:.3f} ({alone / own:.1f}x), "
        f"with {workers} workers {helped:.3f} ({helped / own:.1f}x)"
    )
