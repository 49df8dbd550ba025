"""Re-identification data. A sample is (image, identity number, camera or -1, whether it is a query)."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.utils.data import Dataset

from segue.errors import InputError
from segue.jobs.vision.images import Size, as_pair, images_in, normal, read_image, to_bytes

Split = Literal["train", "test"]
Share = Annotated[float, Field(ge=0, le=1)]
_CAMERA = re.compile(r"_c(\d+)", re.ASCII)


class _Identities(Dataset[tuple[Tensor, int, int, bool]]):
    def __init__(self, found: list[tuple[str, str, int, bool]], size: Size, where: str, trains: bool = False) -> None:
        if not found:
            raise InputError(f"there are no images in {where}")
        self.size, self.files = size, [each[0] for each in found]
        self._names = [each[1] for each in found]
        self.cameras, self.queries = (np.array([each[field] for each in found]) for field in (2, 3))
        self.use_identities(sorted(set(self._names)))
        if trains:  # So that all clients' data is numbered alike. Those who are only ranked need no class.
            self.use_classes = self.use_identities

    def use_identities(self, names: list[str]) -> None:
        numbers = {name: number for number, name in enumerate(names)}
        self.targets, self.classes = np.array([numbers[name] for name in self._names]), names

    @staticmethod
    def reader(size: Size = (256, 128)) -> Callable[[Any], Tensor]:
        height, width = as_pair(size) or (0, 0)
        return lambda source: to_bytes(read_image(source).resize((width, height), Image.Resampling.BILINEAR)) / 255

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int, int, bool]:
        labels = int(self.targets[index]), int(self.cameras[index]), bool(self.queries[index])
        return self.image(index), *labels

    def image(self, index: int) -> Tensor:
        return self.reader(self.size)(self.files[index])


class Market1501(_Identities):
    """`<identity>_c<camera>...jpg` in `bounding_box_train`, or in `query` and `bounding_box_test`. -1 is left out."""

    def __init__(self, root: Path, split: Split = "train", size: Size = (256, 128)) -> None:
        found = []
        for folder in ["bounding_box_train"] if split == "train" else ["query", "bounding_box_test"]:
            for file in _required(Path(root, folder)):
                if not (named := re.match(r"(-?\d+)_c(\d+)", Path(file).name, re.ASCII)):
                    raise InputError(f"{file} is not named <identity>_c<camera>...")
                found += [(file, str(int(named[1])), int(named[2]), folder == "query")] * (int(named[1]) != -1)
        super().__init__(found, size, str(root), split == "train")


class ReIdTasks(_Identities):
    """`task-<client>-<task>/{train,query,gallery}/<identity>/<image>`; `root` holds those folders, or is one.

    A folder's name is one identity in all tasks. `_c<number>` in a file's name is its camera. The attributes `clients`
    and `tasks` are for the partition `by_key`.
    """

    def __init__(self, root: Path, split: Split = "train", size: Size = (256, 128)) -> None:
        numbered = [(re.fullmatch(r"task-(\d+)-(\d+)", each.name), each) for each in Path(root).glob("task-*")]
        folders = sorted((int(named[1]), int(named[2]), each) for named, each in numbered if named and each.is_dir())
        found, places = [], []
        for client, task, folder in folders or [(0, 0, Path(root))]:
            for part in ["train"] if split == "train" else ["query", "gallery"]:
                for file in _required(folder / part):
                    *identity, name = Path(file).relative_to(folder / part).parts
                    if identity:
                        camera = _CAMERA.search(name)
                        found.append((file, normal(identity[0]), int(camera[1]) if camera else -1, part == "query"))
                        places.append((client, task))
        super().__init__(found, size, f"identity folders under {root}", split == "train")
        self.clients, self.tasks = np.array(places).T


class Omniglot(_Identities):
    """Omniglot (Lake, Salakhutdinov and Tenenbaum): `<alphabet>/<character>/<id>_<drawer>.png`, with ink as 1.

    Characters are identities, drawers are cameras, and drawers 1 to 5 are the queries. `characters` is the stretch of
    each alphabet to take. The attribute `alphabets` is for the partition `by_key`.
    """

    def __init__(self, root: Path, characters: tuple[Share, Share] = (0.0, 1.0), size: PositiveInt = 28) -> None:
        root = inner if (inner := Path(root, "images_background")).is_dir() else Path(root)
        by_alphabet: dict[str, dict[str, list[tuple[str, int]]]] = {}
        for file in _required(root):
            parts = Path(file).relative_to(root).parts
            if len(parts) == 3 and (named := re.fullmatch(r"(\d+)_(\d+)\.\w+", parts[2], re.ASCII)):
                by_alphabet.setdefault(parts[0], {}).setdefault(named[1], []).append((file, int(named[2])))
        found, alphabets = [], []
        for alphabet, own in by_alphabet.items():
            for identity in sorted(own)[round(characters[0] * len(own)) : round(characters[1] * len(own))]:
                found += [(file, identity, drawer, drawer <= 5) for file, drawer in own[identity]]
                alphabets += [alphabet] * len(own[identity])
        super().__init__(found, size, f"{root}/<alphabet>/<character>")
        self.alphabets = np.array(alphabets)
        self._pixels, self._read = np.zeros((len(found), 1, size, size), np.uint8), np.zeros(len(found), bool)

    @staticmethod
    def reader(size: int = 28) -> Callable[[Any], Tensor]:  # type: ignore[override]
        return lambda source: torch.from_numpy(_ink(source, size))[None] / 255

    def image(self, index: int) -> Tensor:
        return self.get_batch(np.array([index]))[0][0]

    def get_batch(self, indices: np.ndarray) -> tuple[Tensor, ...]:
        for index in indices[~self._read[indices]]:
            self._pixels[index], self._read[index] = _ink(self.files[index], self._pixels.shape[-1]), True
        images, *labels = (
            torch.from_numpy(each[indices]) for each in (self._pixels, self.targets, self.cameras, self.queries)
        )
        return images / 255, *labels


def _ink(source: Any, size: int) -> np.ndarray:
    return 255 - np.asarray(read_image(source, "L").resize((size, size), Image.Resampling.BILINEAR))


def _required(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    return images_in(folder)
