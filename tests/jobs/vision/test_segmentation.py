import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import config, in_process, merged
from PIL import Image
from torch import nn

import segue
from segue.jobs.vision.segmentation.iou import MeanIoU


def test_masks_move_with_their_images_and_are_predicted_at_full_size(capsys):
    for index in range(8):
        mask = np.zeros((24, 32), np.uint8)
        mask[index : index + 12, :14] = 255
        for folder, suffix in (("images", "BMP"), ("masks", "png")):
            Path(folder).mkdir(exist_ok=True)
            Image.fromarray(mask).save(f"{folder}/{index}.{suffix}")
    split = {"dataset": {"type": "image_masks", "images": "images", "masks": "masks", "classes": 2, "size": 16}}
    moved = {"transforms": ["RandomHorizontalFlip"], "batch_transforms": [{"type": "random_crop", "padding": 2}]}
    model = {"type": "composed", "backbone": "parts.Patches", "head": {"type": "segmentation", "channels": 4}}
    settings = config(task={"type": "segmentation", "model": model}, data={"train": split | moved, "val": split})
    assert (
        segue.train(merged(settings, {"data__train__batch_size": 4, "length": 60}), out="run").metrics["val/miou"] > 0.9
    )
    (result,) = in_process(capsys, "predict", "run", "images/7.BMP", "--tta", "--out=masks")
    assert result["mask"] == "masks/7-2.png" and (np.asarray(Image.open(result["mask"])) == mask // 255).mean() > 0.95


@pytest.mark.parametrize(("other", "expected"), [(1, 255), (0, 1)])
def test_white_in_a_mask_means_the_same_in_every_image(other, expected):
    for folder in ("images", "masks"):
        Path(folder).mkdir()
        for name, value in (("a", 255), ("b", other)):
            Image.new("L", (4, 4), value).save(f"{folder}/{name}.png")
    assert segue.lookup("dataset", "image_masks")("images", "masks", 2, size=2)[0][1].tolist() == [[expected] * 2] * 2


def test_miou_is_over_the_whole_split_and_ignores():
    metric = MeanIoU(255)
    for guesses, truth in (([0, 0, 1], [0, 1, 1]), ([1, 2, 0], [1, 255, 0])):
        metric.update(torch.eye(4)[guesses].T[None], torch.tensor([truth]))
    assert metric.compute() == pytest.approx((2 / 3 + 2 / 3) / 2)


@pytest.mark.parametrize(("own", "task_level", "ignored"), [(-100, None, 255), (7, None, 7), (-100, 0, 0)])
def test_ignored_pixels_count_in_no_loss_and_reach_metrics_as_stated(own, task_level, ignored):
    task = segue.lookup("task", "segmentation")(
        nn.Identity(), {"ce": nn.CrossEntropyLoss(ignore_index=own)}, task_level
    )
    batch = torch.zeros(1, 2, 1, 3), torch.tensor([[[1, ignored, -100]]])
    scored = task.evaluate(batch, None)
    assert task.count(batch) == {"ce": 1} and scored.losses["ce"].item() == pytest.approx(math.log(2))
    assert scored.outputs[1].tolist() == [[[1, ignored, ignored]]]
