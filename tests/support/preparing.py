"""Pictures, and a run that shows what its model is given, for the tests of prediction."""

import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset, Subset
from torchvision import datasets, transforms

import segue

FILES = [f"pictures/{label}/{label}-{number}.png" for label in range(2) for number in range(3)]
STANDARDISE = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.4, 0.2)])


class Watching(segue.Task):
    """Its prediction is its input."""

    def __init__(self):
        super().__init__()
        self.model = nn.Linear(1, 1)

    def loss(self, batch, ctx):
        return self.model.weight.sum()

    def predict(self, inputs):
        return inputs


def write_pictures():
    for seed, file in enumerate(FILES):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(12, 12, 3), dtype=np.uint8)).save(file)
    shutil.copy(FILES[4], "new.png")


def trained(dataset, has_split=True, **split):
    split = {"dataset": dataset, **split}
    data = {"train": split | {"batch_size": 2}}
    if has_split:
        data["val"] = split
    segue.train({"task": "preparing.Watching", "data": data, "optimizer": "sgd", "length": 1}, out="run")
    return segue.load("run")


def input_for(predictor, source):
    return torch.tensor(predictor(source)[0]["outputs"])


def standardised(file="new.png"):
    return (pixels(file) - 0.4) / 0.2


def pixels(file="new.png"):
    return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1) / 255


class WithTransform(Dataset):
    def __init__(self, transform=STANDARDISE):
        self.inner = Subset(datasets.ImageFolder("pictures"), [5, 1, 0])
        self.transform = transform

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        picture, label = self.inner[index]
        return self.transform(picture), label


BUILT_IN = {"type": "image_folder", "root": "pictures"}
