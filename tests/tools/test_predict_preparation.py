"""The model gets for a file what the dataset and the split's transforms gave it."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from preparing import (
    BUILT_IN,
    FILES,
    STANDARDISE,
    input_for,
    pixels,
    standardised,
    trained,
    write_pictures,
)
from torch.utils.data import ConcatDataset, Dataset, Subset
from torchvision import datasets

import segue
from segue.jobs.vision.datasets.image_folder import ImageFolder


@pytest.fixture(autouse=True)
def pictures():
    write_pictures()


def here(name, /, **arguments):
    return {"type": f"{__name__}.{name}", **arguments}


def ref(name):
    return {"_ref_": f"{__name__}.{name}"}


def blue(picture):
    return torch.from_numpy(np.array(picture))[None, ..., 2] / 255


def load_standardised(sample):
    return STANDARDISE(Image.open(sample))


def folder():
    return datasets.ImageFolder("pictures", STANDARDISE)


def part_of_folder():
    return Subset(ConcatDataset([folder(), folder()]), [7, 2, 4])


class Listed(Dataset):
    def __init__(self):
        self.files = [Path(file) for file in FILES]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        return standardised(file), int(file.parent.name) * int(file.stem[0])


class Relative:
    def __init__(self):
        self.root = "pictures"
        self.samples = [[os.path.relpath(file, self.root), 0] for file in FILES]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        name, label = self.samples[index]
        return {"label": label, "image": standardised(os.path.join(self.root, name)).numpy()}


class Caching(Listed):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = super().__getitem__(index)
        return self.cache[index]


class Reversed(Listed):
    def __getitem__(self, index):
        return super().__getitem__(len(self) - 1 - index)


class Forgiving(Listed):
    def __getitem__(self, index):
        while True:
            try:
                return super().__getitem__(index)
            except Exception:
                index = (index + 1) % len(self)


class ByOtherName(datasets.ImageFolder):
    def __getitem__(self, index):
        return standardised(self.imgs[index][0]), 0


class FromBuiltIn(ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return (image - 0.4) / 0.2, label


IN_CONFIG = [
    {"type": "torchvision.datasets.ImageFolder", "root": "pictures", "transform": ref("STANDARDISE")},
    {"type": "torchvision.datasets.ImageFolder", "root": "pictures", "loader": ref("load_standardised")},
    {
        "type": "torchvision.datasets.DatasetFolder",
        "root": "pictures",
        "loader": ref("load_standardised"),
        "extensions": [".png"],
    },
]
IN_CONFIG.append({"type": "torch.utils.data.Subset", "dataset": IN_CONFIG[0], "indices": [1, 4]})
IN_CODE = [here(name) for name in ("folder", "part_of_folder", "Listed", "Relative", "Caching", "Reversed")]
IN_CODE.append({"type": "preparing.WithTransform"})
IN_CODE += [here("ByOtherName", root="pictures"), here("FromBuiltIn", root="pictures")]


@pytest.mark.parametrize("dataset", IN_CONFIG + IN_CODE, ids=lambda spec: spec["type"].rpartition(".")[2])
def test_a_file_is_prepared_as_by_the_dataset(dataset, capsys):
    predictor = trained(dataset)
    capsys.readouterr()
    before = torch.get_rng_state()
    for file in ("new.png", *FILES):
        torch.testing.assert_close(input_for(predictor, file), standardised(file))
    torch.testing.assert_close(input_for(predictor, Image.open("new.png")), standardised())
    assert torch.equal(input_for(predictor, pixels()), pixels())
    assert torch.equal(torch.get_rng_state(), before)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("dataset", IN_CONFIG)
def test_a_folder_in_the_config_needs_no_data(dataset, capsys):
    predictor = trained(dataset)
    shutil.rmtree("pictures")
    capsys.readouterr()
    torch.testing.assert_close(input_for(predictor, "new.png"), standardised())
    assert not capsys.readouterr().err


def test_a_transform_that_takes_one_channel_gets_all_three():
    predictor = trained(IN_CONFIG[0] | {"transform": ref("blue")})
    assert torch.equal(input_for(predictor, "new.png"), pixels()[2:])


class Unreachable(datasets.ImageFolder):
    pass


def test_without_its_data_a_transform_that_takes_one_channel_gets_all_three():
    predictor = trained(here("Unreachable", root="pictures", transform=ref("blue")))
    shutil.rmtree("pictures")
    assert torch.equal(input_for(predictor, "new.png"), pixels()[2:])


def test_without_its_data_a_factory_gets_a_plain_picture_and_a_warning(capsys):
    predictor = trained(here("folder"))
    shutil.rmtree("pictures")
    assert torch.equal(input_for(predictor, "new.png"), pixels())
    assert "cannot be tried out here" in capsys.readouterr().err


def test_a_dataset_with_a_reader_is_not_built(monkeypatch):
    predictor = trained({"type": "repeat", "dataset": {"type": "image_folder", "root": "pictures"}, "times": 2})
    monkeypatch.setattr(ImageFolder, "use_classes", lambda *_: pytest.fail("built"))
    assert torch.equal(input_for(predictor, "new.png"), pixels())


class InMemory(Listed):
    def __init__(self):
        super().__init__()
        self.images = [standardised(file) for file in self.files]

    def __getitem__(self, index):
        return self.images[index], int(self.files[index].parent.name)


def test_a_dataset_in_memory_gives_its_own_samples_and_warns_for_others(capsys):
    predictor = trained(here("InMemory"))
    capsys.readouterr()
    assert torch.equal(input_for(predictor, FILES[3]), standardised(FILES[3]))
    assert not capsys.readouterr().err
    assert torch.equal(input_for(predictor, "new.png"), pixels())
    assert "Give the dataset a `reader`" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["Listed", "Forgiving"])
def test_a_bad_file_is_named(name):
    predictor = trained(here(name))
    Path("bad.png").write_text("no picture")
    with pytest.raises(segue.InputError, match=r"cannot read bad.png[\s\S]*cannot read gone.png"):
        predictor(["bad.png", "gone.png"])


class Named(Listed):
    def __getitem__(self, index):
        return {"number": index, "photo": pixels(self.files[index])}


def double_photo(row):
    return row | {"photo": 2 * row["photo"]}


def test_the_splits_transforms_get_all_fields():
    predictor = trained(here("Named"), transforms=[here("double_photo"), {"type": "pick", "keys": ["photo", "number"]}])
    assert torch.equal(input_for(predictor, "new.png"), 2 * pixels())


class Doubled(Subset):
    def __getitem__(self, index):
        return 2 * self.dataset[index][0], 0

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def doubling_collate(samples):
    return 2 * torch.stack([image for image, _ in samples]), torch.zeros(len(samples))


@pytest.mark.parametrize(
    ("dataset", "split", "text"),
    [
        (here("Doubled", dataset=BUILT_IN, indices=[0, 1]), {}, "is read as by image_folder"),
        (BUILT_IN, {"collate": here("doubling_collate")}, "`collate` changes the input"),
        (BUILT_IN, {"transforms": ["RandomHorizontalFlip"]}, "at random"),
        (BUILT_IN, {"transforms": [{"type": "RandomHorizontalFlip", "p": 0}], "collate": "pad"}, None),
    ],
)
def test_what_cannot_be_repeated_is_named(dataset, split, text, capsys):
    predictor = trained(dataset, **split)
    capsys.readouterr()
    predictor("new.png")
    printed = capsys.readouterr().err
    assert text in printed if text else not printed


def as_array(picture):
    return np.array(picture.convert("RGB"), dtype=np.float32)


class Unlisted(Dataset):
    def __init__(self, is_pil: bool):
        read = Image.open if is_pil else pixels
        self.images = [read(file) for file in FILES]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], 0


@pytest.mark.parametrize(
    ("is_pil", "transform", "expected"),
    [
        (True, here("as_array"), lambda: (255 * pixels()).permute(1, 2, 0)),
        (True, "PILToTensor", lambda: (255 * pixels()).round().long()),
        (False, {"type": "Normalize", "mean": [0.4], "std": [0.2]}, standardised),
    ],
)
def test_transforms_get_the_kind_of_picture_that_they_take(is_pil, transform, expected):
    predictor = trained(here("Unlisted", is_pil=is_pil), transforms=[transform])
    torch.testing.assert_close(input_for(predictor, "new.png"), expected())
