"""Kill real runs with SIGKILL at random moments, and check that each still ends with the bits of an unbroken one.

Half of the kills wait for a checkpoint to be half-written. The run has two stages, workers, dropout, augmentation
and a weight average.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path

from segue.cli.main import main as segue_main

CONFIG = {
    "_base_": "digits",
    "task": {"model": {"dropout": 0.2}},
    "data": {"train": {"workers": 1, "batch_transforms": [{"type": "random_crop", "padding": 1}]}},
    "average": "ema",
    "evaluate": {"every": 20, "best": "val/loss"},
    "checkpoint": {"every": 3, "keep": 2},
    "log": {"every": 7},
    "length": 120,
    "stages": {"head": {"train_only": ["model.head"]}, "full": {}},
}
COMPARED = ("model.safetensors", "metrics.jsonl", "result.json")


def command(config: Path, out: Path) -> None:
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(out.with_suffix(".log"), os.O_WRONLY), 2)
    sys.argv = ["segue", "train", str(config), "--out", str(out)]
    segue_main()


def start(config: Path, out: Path) -> BaseProcess:
    """Returns once training has begun, or the process has ended. A fork spares each start the imports."""
    out.with_suffix(".log").write_text("")
    process = multiprocessing.get_context("fork").Process(target=command, args=(config, out))
    process.start()
    while process.is_alive() and "Training" not in out.with_suffix(".log").read_text():
        time.sleep(0.005)
    return process


def finish(process: BaseProcess, out: Path) -> None:
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"exit status {process.exitcode}:\n{out.with_suffix('.log').read_text()}")


def is_saving(out: Path) -> bool:
    return any(out.glob("stages/*/checkpoints/.*.partial"))


def kill(process: BaseProcess, out: Path, delay: float, during_save: bool, whole_group: bool) -> bool:
    time.sleep(delay)
    while during_save and process.is_alive() and not is_saving(out):
        time.sleep(0.0005)
    if process.is_alive():
        (os.killpg if whole_group else os.kill)(process.pid, signal.SIGKILL)
    process.join()
    return process.exitcode == -signal.SIGKILL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--trials", type=int, default=25, help="the kills are shared out among this many runs")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for module in ("segue.run.api", "sklearn.datasets", "torch._dynamo"):
        import_module(module)
    chance, per_trial = random.Random(options.seed), -(-options.kills // options.trials)
    with tempfile.TemporaryDirectory() as scratch:
        config, unbroken = Path(scratch, "config.json"), Path(scratch, "unbroken")
        config.write_text(json.dumps(CONFIG))
        process, began = start(config, unbroken), time.time()
        finish(process, unbroken)
        span = (unbroken / "result.json").stat().st_mtime - began
        kills = mid_save = trials = same = 0
        while kills < options.kills:
            out, trials = Path(scratch, f"trial-{trials}"), trials + 1
            for _ in range(min(per_trial, options.kills - kills)):
                process = start(config, out)
                killed = kill(process, out, chance.uniform(0, 1.4 * span / per_trial), kills % 2 == 0, kills % 5 != 4)
                kills, mid_save = kills + killed, mid_save + is_saving(out)
                finish(process, out)
                if not killed:
                    break
            finish(start(config, out), out)
            same += all((out / name).read_bytes() == (unbroken / name).read_bytes() for name in COMPARED)
    print(f"{kills} kills, {mid_save} of them during a save: {same} of {trials} trials ended with identical files")
    sys.exit(same != trials)


if __name__ == "__main__":
    main()
