import parts
import pytest
import torch
from helpers import ids
from torch.utils.data import TensorDataset
from torchvision import tv_tensors
from torchvision.transforms import v2

import segue
from segue.data.transforms import WrappedTransform
from segue.jobs.vision.transforms.colour import ColorJitter, Normalize, RandomErasing
from segue.jobs.vision.transforms.geometry import RandomCrop, RandomFlip, RandomResizedCrop
from segue.jobs.vision.transforms.mixing import CutMix, MixUp

IMAGES = torch.rand(16, 3, 8, 10, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(16)


def apply(transform, batch):
    torch.manual_seed(0)
    return WrappedTransform(transform)(batch, segue.Rows(torch.arange(16), 16, torch.device("cpu")))


class Keeping(parts.Recorder):
    def loss(self, batch, ctx):
        parts.EVENTS.append(batch)
        return self.model.weight.sum()


@pytest.mark.parametrize(
    "last",
    [
        {"type": "random_resized_crop", "size": 6},
        {"type": "color_jitter", "brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1},
        "random_erasing",
        {"type": "mixup", "alpha": 1},
        "cutmix",
    ],
)
def test_augmentation_ignores_the_micro_batch_size(last):
    transforms = ["random_flip", {"type": "random_crop", "padding": 2}, last]
    found = []
    for size in (7, 3):
        parts.EVENTS.clear()
        changes = {"task": Keeping, "data__train__batch_transforms": transforms, "data__train__micro_batch_size": size}
        segue.train(ids(TensorDataset(IMAGES, LABELS), 7, 3, **changes), new=True)
        found.append([torch.cat(column) for column in zip(*parts.EVENTS, strict=True)])
    torch.testing.assert_close(*found)


def test_flips_are_per_sample_and_move_masks():
    masks = (IMAGES[:, 0] * 1000).long()
    images, moved = apply(RandomFlip(), (IMAGES, masks))
    flipped = [torch.equal(new, old.flip(-1)) for new, old in zip(images, IMAGES, strict=True)]
    assert 0 < sum(flipped) < 16 and torch.equal(images[~torch.tensor(flipped)], IMAGES[~torch.tensor(flipped)])
    assert torch.equal(moved, (images[:, 0] * 1000).long())


def test_a_crop_is_a_window_of_the_padded_image():
    images, labels = apply(RandomCrop(padding=1), (IMAGES, LABELS))
    padded = torch.nn.functional.pad(IMAGES, [1] * 4)
    windows = [(y, x) for y in range(3) for x in range(3)]
    places = [
        [(y, x) for y, x in windows if torch.equal(new, old[:, y : y + 8, x : x + 10])]
        for new, old in zip(images, padded, strict=True)
    ]
    assert all(places) and len({place[0] for place in places}) > 4 and labels is LABELS


def test_a_whole_resized_crop_is_a_resize():
    resized = apply(RandomResizedCrop((4, 5), (1, 1), (10 / 8, 10 / 8)), IMAGES)
    torch.testing.assert_close(resized, torch.nn.functional.interpolate(IMAGES, (4, 5), mode="bilinear"))


def test_colour():
    mean, std = [0.1, 0.2, 0.3], [1.0, 2.0, 4.0]
    torch.testing.assert_close(apply(Normalize(mean, std), (IMAGES, LABELS))[0], v2.Normalize(mean, std)(IMAGES))
    torch.testing.assert_close(Normalize(mean, std)(IMAGES[0]), v2.Normalize(mean, std)(IMAGES[0]))
    factors = (apply(ColorJitter(brightness=0.5), IMAGES / 2) / (IMAGES / 2)).flatten(1)
    assert factors.std(1).max() < 1e-4 < factors[:, 0].std() and factors.min() >= 0.5 and factors.max() <= 1.5
    dull = IMAGES / 4 + 0.4
    turned = apply(ColorJitter(hue=0.5), dull)
    torch.testing.assert_close((turned.mean(1), turned.std(1)), (dull.mean(1), dull.std(1)))
    erased = (apply(RandomErasing(p=1, scale=(0.25, 0.25), ratio=(1.25, 1.25)), IMAGES) == 0).float().mean((1, 2, 3))
    assert erased.tolist() == [0.25] * 16


@pytest.mark.parametrize("mixer", [MixUp, CutMix])
def test_mixed_targets_match_the_mixed_pixels(mixer):
    images, targets = apply(mixer(16, alpha=1), (LABELS.float().view(16, 1, 1, 1).expand(16, 3, 8, 10), LABELS))
    torch.testing.assert_close(images.mean((1, 2, 3)), targets @ LABELS.float())
    assert targets.diagonal().min() < 1 and torch.allclose(
        targets.diagonal() + targets.flip(1).diagonal(), torch.ones(16)
    )


def test_what_a_transform_is_given():
    sample = IMAGES[0], 3
    assert WrappedTransform(lambda x: x.shape)(sample) == ((3, 8, 10), 3)
    assert WrappedTransform(lambda sample: len(sample))(sample) == 2
    assert WrappedTransform(v2.Resize((4, 4)))({"image": IMAGES[0], "label": 3})["image"].shape == (3, 4, 4)
    assert WrappedTransform(v2.Resize((4, 4)))((IMAGES[0], tv_tensors.Mask(torch.zeros(8, 10))))[1].shape == (4, 4)
    assert WrappedTransform(v2.Resize((4, 4)))((IMAGES[0], tv_tensors.Mask(torch.zeros(8, 10))))[0].shape == (3, 4, 4)
