"""Configs, data and hooks that several test files share."""

import gc
import math
import os
from pathlib import Path

import numpy as np
import parts
import torch
from helpers import config, merged, write
from PIL import Image

import segue


class Groups:
    watches_only = True

    def on_step_end(self, ctx):
        names = {id(each): name.removeprefix("model.") for name, each in ctx.task.named_parameters()}
        groups = [group for optimizer in ctx.optimizers.values() for group in optimizer.param_groups]
        parts.EVENTS.append({names[id(each)]: dict(group) for group in groups for each in group["params"]})


def settings_at(step, key, **changes):
    parts.EVENTS.clear()
    segue.train(config(**{"length": 2, "hooks": {"groups": Groups}, **changes}), new=True)
    return {name: group[key] for name, group in parts.EVENTS[step - 1].items()}


GAN = {
    "task": "parts.Gan",
    "optimizer": None,
    "data__val": None,
    "optimizers": {
        name: {"optimizer": {"type": "sgd", "lr": 0.1}, "parameters": part}
        for name, part in (("critic", "critic"), ("generator", "model"))
    },
    "phases": {"critic": {}, "generator": {"every": 2}},
}
STAGED = config(stages={"a": {}, "b": {}}, hooks={"draw": "setups.Draw"}, log__every=2, checkpoint__every=4)


class Draw:
    watches_only = True

    def __init__(self, name: str = "noise"):
        self.name = name

    def on_stage_end(self, ctx):
        ctx.log_image(self.name, torch.rand(4, 3, 5, 5))

    def on_step_end(self, ctx):
        ctx.log(self.name, 1.0)


COLOURS = {"grün": (20, 200, 20), "red": (200, 20, 20), "sky blue": (20, 20, 200)}


def photos(root, names=COLOURS):
    for name in names:
        Path(root, name).mkdir(parents=True)
        for index in range(4):
            noise = np.random.default_rng(index).integers(40, size=(20 + index, 30, 3))
            Image.fromarray((noise + COLOURS[name]).astype(np.uint8)).save(f"{root}/{name}/{index}.png")


def keep(scores, labels):
    parts.SEEN[:] = [scores]
    return 0


TINY_FLOW = {
    "_base_": "flow",
    "task": {"model": {"width": 8}},
    "data": {"train": {"dataset": {"size": 40, "samples": 50}}, "val": {"dataset": {"size": 40, "samples": 2}}},
    "stages": {"first": {"length": 3}, "stacked": {"length": 3}},
}


def ball(name="transforms.json", count=9):
    """A red ball at the origin, from cameras on a circle around it."""
    frames, (y, x) = [], np.indices((12, 12)) - 5.5
    Path("images").mkdir(exist_ok=True)
    for index in range(count):
        c, s = math.cos(angle := 2 * math.pi * index / count), math.sin(angle)
        Image.fromarray(np.uint8([200, 0, 0, 255]) * (np.hypot(x, y) < 3.6)[..., None]).save(f"images/{index}.png")
        frames.append(
            {
                "file_path": f"./images/{index}",
                "transform_matrix": [[c, 0, s, 4 * s], [0, 1, 0, 0], [-s, 0, c, 4 * c], [0, 0, 0, 1]],
            }
        )
    write(name, content := {"camera_angle_x": 0.7, "frames": frames})
    return content


def tiny_radiance(recipe, length):
    data = {split: {"dataset": {"path": "transforms.json", "hold_out": 8}} for split in ("train", "val")}
    stages = {
        name: {"length": length, "task": {"samples": 24, "model": {"resolution": size}}}
        for name, size in (("coarse", 8), ("fine", 16))
    }
    data["train"]["batch_size"] = 128
    return {"_base_": recipe, "data": data, "stages": stages}


def split_digits(lifelong, **changes):
    def only(split, *classes):
        return {
            "dataset": {"type": "only_classes", "dataset": {"type": "digits", "split": split}, "classes": list(classes)}
        }

    stages = {
        "one": {"data": {"train": only("train", 0, 1), "one": only("test", 0, 1)}},
        "two": {"data": {"train": only("train", 2, 3), "one": only("test", 0, 1), "two": only("test", 2, 3)}},
    }
    base = config(task__model={"type": "mlp", "widths": [16]}, data={"train": {"batch_size": 16}}, stages=stages)
    return merged(base, {"lifelong": lifelong, "optimizer": {"type": "adam", "lr": 0.02}, "length": 40} | changes)


class Events:
    watches_only = True

    def __getattr__(self, name):
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda ctx, *metrics: parts.EVENTS.append((name[3:], ctx.step, ctx.epoch, torch.rand(()).item()))

    def __dir__(self):
        return ["on_step_end"]


class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        Path(f"freed-by-{os.getpid()}").touch()


class Littering:
    def on_stage_start(self, ctx):
        garbage = Garbage()
        gc.collect()  # Now it is old, and only a full collection frees it.
        del garbage


FEDERATED = {"federation": {"partition": {"type": "iid", "clients": 2}, "local_length": 1}, "length": 4}


def train_on_photos():
    photos("train")
    normalize = {"type": "normalize", "mean": 0.5, "std": [0.2, 0.3, 0.4]}
    split = {
        "dataset": {"type": "image_folder", "root": "train", "size": 12},
        "transforms": [{"type": "CenterCrop", "size": 8}],
    }
    data = {
        "train": split | {"batch_size": 6, "batch_transforms": ["random_flip", normalize]},
        "val": split | {"batch_transforms": [normalize], "metrics": {"all": "setups.keep"}},
    }
    model = {"type": "composed", "backbone": {"type": "convnet", "widths": [8]}, "head": "classification"}
    segue.train(config(task__model=model, data=data, length=30, evaluate={"every": 10, "best": "val/loss"}), out="run")
    return "run"
