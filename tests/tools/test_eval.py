import json
import shutil
import threading
from pathlib import Path

import pytest
from helpers import command, config, eventful, in_process, lines, snapshot, write
from setups import photos

import segue


def test_eval_gives_the_logged_scores_and_writes_nothing(capsys):
    stages = {"one": {}, "two": {"data": {"test": {"dataset": "parts.Points", "when": "manual"}}}}
    segue.train(eventful(average="ema", checkpoint={"every": 2, "keep": 9}, stages=stages), out="run")
    before, logged = (
        snapshot("run"),
        {(each["stage"], each["step"]): each for each in lines("run") if "val/loss" in each},
    )
    best = json.loads(Path("run/result.json").read_text())["best"]["step"]
    for address, place in {"run": ("two", 8), "run:one:4": ("one", 4), "run:best": ("two", best)}.items():
        (line,) = in_process(capsys, "eval", address, "--split=val")
        assert line == logged[place] | {"weights": "average"}
    (live,) = in_process(capsys, "eval", "run", "--weights=live")
    assert live["val/loss"] != logged["two", 8]["val/loss"] and "test/accuracy" in live and snapshot("run") == before


def test_eval_on_other_data_keeps_the_class_numbers(run, capsys):
    photos("few", ["sky blue"])
    shutil.rmtree("train")
    assert in_process(capsys, "eval", run, "data.val.dataset.root=few")[0]["val/accuracy"] == 1
    shutil.move("few/sky blue", "few/blue")
    with pytest.raises(segue.InputError, match="not trained on the class 'blue'"):
        in_process(capsys, "eval", run, "data.val.dataset.root=few")


def test_eval_follows_a_live_run(capsys):
    path = write("c.json", config(checkpoint={"every": 2, "keep": 9}, evaluate={"every": 2}, stages={"a": {}, "b": {}}))
    training = threading.Thread(target=command, args=("train", path, "--out=run"))
    training.start()
    followed = in_process(capsys, "eval", "run", "--follow")
    training.join()
    assert [each["val/loss"] for each in followed] == lines("run", "val/loss") and len(followed) == 8
