"""What a transform draws, cuts or mixes is found by running it, whatever its name."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from preparing import (
    BUILT_IN,
    FILES,
    STANDARDISE,
    WithTransform,
    input_for,
    pixels,
    standardised,
    trained,
    write_pictures,
)
from torch import nn
from torchvision import transforms
from torchvision.transforms import v2

from segue.data.transforms import WrappedTransform


@pytest.fixture(autouse=True)
def pictures():
    write_pictures()


def here(name, /, **arguments):
    return {"type": f"{__name__}.{name}", **arguments}


class Chain:
    def __init__(self, *parts):
        self.transforms = list(parts)

    def __call__(self, image):
        for part in self.transforms:
            image = part(image)
        return image


class Sometimes(Chain):
    def __call__(self, image):
        return super().__call__(image) if random.random() < 0.9 else image


class Mirror:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, image):
        return image.flip(-1) if self.generator.random() < 0.99 else image


class NoiseFloor:
    """Its name suggests that it draws, and it does not."""

    def __call__(self, image):
        return (image - 0.4) / 0.2


AUGMENTATIONS = {
    "compose": transforms.Compose([transforms.RandomRotation(40), STANDARDISE]),
    "own": Chain(transforms.ToTensor(), Mirror(), Sometimes(torch.neg), NoiseFloor()),
    "sequential": Chain(transforms.ToTensor(), nn.Sequential(v2.RandomInvert(0.9), v2.Normalize([0.4], [0.2]))),
}


def augmented(name: str):
    return WithTransform(AUGMENTATIONS[name])


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_without_a_split_only_what_draws_is_left_out(name, capsys):
    predictor = trained(here("augmented", name=name), has_split=False)
    capsys.readouterr()
    for file in ("new.png", FILES[0], "new.png"):
        torch.testing.assert_close(input_for(predictor, file), standardised(file))
    assert not capsys.readouterr().err


def window(image):
    top = random.randrange(image.shape[1] - 5)
    return image[:, top : top + 6, top : top + 6]


@pytest.mark.parametrize(
    ("split", "side"),
    [
        ({"transforms": [here("window")]}, 6),
        ({"transforms": [{"type": "RandomCrop", "size": 10}]}, 10),
        ({"batch_transforms": [{"type": "random_crop", "padding": 1}]}, 12),
        ({"batch_transforms": ["random_flip", {"type": "MixUp", "num_classes": 2}]}, None),
    ],
)
def test_without_a_split_a_random_crop_becomes_the_middle_whatever_its_name(split, side):
    predictor = trained(BUILT_IN, has_split=False, **split)
    Image.open("new.png").resize((16, 8)).save("wide.png")
    expected = pixels("wide.png")
    if side:
        expected = v2.functional.resize(expected, [side, 2 * side])[..., side // 2 : side // 2 + side]
    torch.testing.assert_close(input_for(predictor, "wide.png"), expected)


def trim(image):
    return image[:, 2:-2, 2:-2]


def standardise_each(image):
    return (image - image.mean()) / image.std()


@pytest.mark.parametrize(
    ("steps", "crops"),
    [
        ([], False),
        ([{"type": "Resize", "size": [4, 4], "interpolation": "nearest"}], False),
        ([{"type": "Resize", "size": 8}, {"type": "Pad", "padding": 2}], False),
        ([{"type": "Resize", "size": 8}, {"type": "CenterCrop", "size": 8}], True),
        ([here("standardise_each"), here("trim")], True),
    ],
)
def test_a_crop_is_seen_by_what_it_does(steps, crops):
    assert trained(BUILT_IN, transforms=steps).preprocessing.crops is crops


def test_mixing_gets_the_targets_inside_any_container():
    batch = (torch.rand(4, 3, 5, 5), torch.tensor([0, 1, 1, 0]))
    mixing = [v2.MixUp(num_classes=2), v2.CutMix(num_classes=2)]
    for transform in (mixing[0], v2.RandomChoice(mixing), v2.Compose([v2.RandomApply(nn.ModuleList(mixing[:1]), 1)])):
        assert WrappedTransform(transform)(batch)[1].shape == (4, 2)
