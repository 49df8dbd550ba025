"""Pairs in their published layouts. A sample is (both images as six channels, flow, where the flow is known)."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

import segue
from segue.jobs.flow.files import read_flow

Triple = tuple[Path, Path, Path]


def read_pair(first: Any, second: Any) -> Tensor:
    one, other = (torch.from_numpy(np.array(segue.read_image(each))).permute(2, 0, 1) for each in (first, second))
    if one.shape != other.shape:
        raise segue.InputError(f"{first} and {second} differ in size")
    return torch.cat([one, other]) / 255


class Pairs(Dataset[tuple[Tensor, Tensor, Tensor]]):
    def __init__(self, triples: Iterable[Triple], expected: str) -> None:
        self.samples = list(triples)
        if not self.samples:
            raise segue.InputError(f"found no pairs; expected {expected}")
        if absent := [file for triple in self.samples for file in triple if not file.is_file()]:
            raise segue.InputError(f"{len(absent)} file(s) of the pairs do not exist, such as {absent[0]}")

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        first, second, truth = self.samples[index]
        images, (flow, known) = read_pair(first, second), read_flow(truth)
        if images.shape[1:] != known.shape:
            raise segue.InputError(f"{truth} is {tuple(known.shape)}, and its images are {tuple(images.shape[1:])}")
        return images, flow, known


def _found(root: Path, pattern: str) -> list[Path]:
    return sorted(each for each in Path(root).glob(pattern) if not each.name.startswith("."))


def _next_frame(image: Path) -> Path:
    return image.with_stem(re.sub(r"\d+$", lambda number: str(int(number[0]) + 1).zfill(len(number[0])), image.stem))


def pairs(path: Path) -> Pairs:
    """A text file with `first second flow` on each line, relative to it. Spaces, commas or tabs part them."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").replace("\\", "/").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise segue.InputError(f"cannot read {path} as UTF-8 text: {error}") from error
    found: list[Triple] = []
    for number, line in enumerate(map(str.strip, lines), 1):
        delimiter = next((each for each in "\t,;" if each in line), " ")
        names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if name]
        if names and not line.startswith("#") and (found or "." in line):  # A heading names no file.
            if len(names) != 3:
                raise segue.InputError(f"{path}:{number}: expected three files, and found {len(names)}")
            first, second, truth = (Path(path).parent / name for name in names)
            found.append((first, second, truth))
    return Pairs(found, f"`first second flow` on the lines of {path}")


def flying_chairs(root: Path, split: Literal["train", "val"] = "train") -> Pairs:
    """`NNNNN_{img1.ppm,img2.ppm,flow.flo}` in `root` or its `data`, split by any `FlyingChairs_train_val.txt`."""
    flows = _found(root, "*_flow.flo") or _found(root, "data/*_flow.flo")
    listing = Path(root, "FlyingChairs_train_val.txt")
    if listing.exists() or split == "val":
        if not listing.exists():
            raise segue.InputError(f"the split `val` needs {listing}")
        marks = dict(enumerate(listing.read_text(encoding="utf-8-sig").split(), 1))
        flows = [each for each in flows if (marks.get(int(each.name.partition("_")[0])) == "2") == (split == "val")]
    stems = [(each, each.name.removesuffix("flow.flo")) for each in flows]
    triples = [(each.with_name(f"{stem}img1.ppm"), each.with_name(f"{stem}img2.ppm"), each) for each, stem in stems]
    return Pairs(triples, f"{root}/NNNNN_flow.flo")


def flying_things(
    root: Path,
    split: Literal["train", "test"] = "train",
    rendering: Literal["clean", "final"] = "clean",
    disparity: bool = False,
) -> Pairs:
    """FlyingThings3D: `frames_<rendering>pass`, with both cameras' forward `optical_flow`, or `disparity`."""
    frames, found = Path(root, f"frames_{rendering}pass"), []
    for image in _found(frames, f"{split.upper()}/*/*/{'left' if disparity else '*'}/*.png"):
        *scene, camera, _ = (inner := image.relative_to(frames)).parts
        if disparity:
            found.append(
                (
                    image,
                    frames.joinpath(*scene, "right", image.name),
                    Path(root, "disparity", inner.with_suffix(".pfm")),
                )
            )
        elif _next_frame(image).exists():
            name = f"OpticalFlowIntoFuture_{image.stem}_{camera[0].upper()}.pfm"
            found.append((image, _next_frame(image), Path(root, "optical_flow", *scene, "into_future", camera, name)))
    return Pairs(found, f"{frames}/{split.upper()}/<letter>/<scene>/left/*.png")


def sintel(root: Path, rendering: Literal["clean", "final"] = "clean") -> Pairs:
    """`training/flow/<scene>/frame_NNNN.flo`, with the frames in `training/<rendering>`."""
    flows = _found(root, "training/flow/*/*.flo")
    images = [Path(root, "training", rendering, each.parent.name, f"{each.stem}.png") for each in flows]
    return Pairs(zip(images, map(_next_frame, images), flows, strict=True), f"{root}/training/flow/<scene>/*.flo")


def kitti(root: Path, disparity: bool = False) -> Pairs:
    """KITTI 2015 or 2012: `training/flow_occ`, or `training/disp_occ_0` for the disparity."""
    folder = Path(root, "training")
    left, right = ("image_2", "image_3") if (folder / "image_2").exists() else ("colored_0", "colored_1")
    truths = (
        (_found(folder, "disp_occ_0/*.png") or _found(folder, "disp_occ/*.png"))
        if disparity
        else _found(folder, "flow_occ/*.png")
    )
    firsts = [folder / left / each.name for each in truths]
    seconds = [folder / right / each.name if disparity else _next_frame(each) for each in firsts]
    return Pairs(
        zip(firsts, seconds, truths, strict=True), f"{folder}/{'disp_occ_0' if disparity else 'flow_occ'}/*.png"
    )


def middlebury(root: Path, disparity: bool = False) -> Pairs:
    """`other-gt-flow/<scene>/flow10.flo` with `other-data`; or `disp0[GT].pfm` beside `im0.png` and `im1.png`."""
    if disparity:
        truths = _found(root, "**/disp0GT.pfm") or _found(root, "**/disp0.pfm")
        return Pairs(
            [(each.with_name("im0.png"), each.with_name("im1.png"), each) for each in truths], f"{root}/**/disp0GT.pfm"
        )
    flows = _found(root, "other-gt-flow/*/flow10.flo")
    images = [Path(root, "other-data", each.parent.name, "frame10.png") for each in flows]
    return Pairs(zip(images, map(_next_frame, images), flows, strict=True), f"{root}/other-gt-flow/<scene>/flow10.flo")
