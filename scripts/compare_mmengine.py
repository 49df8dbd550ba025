"""Train mmpretrain's CIFAR ResNet-18 on FOLDER/{train,test}/<class>/*.jpg with MMEngine's Runner, and imported."""

import argparse
import json
import tempfile
from pathlib import Path

from mmengine import Config
from mmengine.runner import Runner

import segue
from segue.cli.main import app

CONFIG = """
_base_ = 'mmpretrain::resnet/resnet18_8xb16_cifar10.py'
load = [dict(type='LoadImageFromFile')]
# 128 is the batch of its eight GPUs.
train_dataloader = dict(batch_size=128, num_workers=0, persistent_workers=False, dataset=dict(
    _delete_=True, type='CustomDataset', data_root={train!r}, pipeline=load + _base_.train_pipeline))
val_dataloader = dict(batch_size=100, num_workers=0, persistent_workers=False, dataset=dict(
    _delete_=True, type='CustomDataset', data_root={test!r}, pipeline=load + _base_.test_pipeline))
test_dataloader = val_dataloader
train_cfg = dict(max_epochs={epochs})
param_scheduler = dict(milestones=[{epochs} - 1])
default_hooks = dict(logger=dict(interval=8))
randomness = dict(seed={seed})
log_level = 'ERROR'
work_dir = {out!r}
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, imported, run = (Path(scratch, name) for name in ("resnet.py", "resnet.yaml", "run"))
        places = {name: str(options.folder / name) for name in ("train", "test")}
        source.write_text(CONFIG.format(**places, **vars(options), out=f"{scratch}/theirs"))
        app(["import", str(source), "-o", str(imported)], standalone_mode=False)
        segue.train(imported, out=run)
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        ours = [line["val/accuracy/top1"] for line in lines if "val/accuracy/top1" in line]
        runner = Runner.from_cfg(Config.fromfile(source))
        runner.train()
        theirs = runner.message_hub.get_scalar("val/accuracy/top1").data[0]
    for name, scores in (("Segue", ours), ("MMEngine", theirs)):
        print(f"{name}, top-1 by epoch:", *(f"{score:.1f}" for score in scores))


if __name__ == "__main__":
    main()
