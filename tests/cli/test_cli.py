import json
import os
import pty
import subprocess
import sys

from helpers import command, config, python, stop_at, write


def test_train_then_status(cli):
    path = write("tiny.json", config(stages={"a": {}, "b": {}, "c": {}}, checkpoint__every=4))
    assert "same command" in cli("train", path, "hooks.i={type: parts.Interrupt, at: ['b:5']}", status=75).err
    found = json.loads(cli("status", "runs/tiny", "--json").out)["stages"]
    assert [(each["status"], each["checkpoints"]) for each in found.values()] == [
        ("finished", [4, 8]),
        ("stopped", [4, 5]),
        ("pending", []),
    ]
    printed = cli("train", path)
    assert "val/accuracy" in printed.out and "b step 6/8" in printed.err and "\x1b" not in printed.err + printed.out
    assert "finished" in cli("status", "runs/tiny:b:4").out and "nothing to train" in cli("train", path).err
    assert "not a Segue run" in cli("status", "runs", status=2).err


def test_bad_input_gives_status_two_without_a_traceback():
    process = command("train", "digit", status=2)
    assert "Did you mean 'digits'" in process.stderr and "Traceback" not in process.stderr and not process.stdout


def test_help_and_status_do_not_import_torch():
    stop_at(config(), "run", 2)
    for arguments in (["--help"], ["status", "run"], ["list"]):
        process = python("-X", "importtime", "-m", "segue", *arguments)
        assert process.stdout and " torch\n" not in process.stderr


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    arguments = [sys.executable, "-m", "segue", "train", "digits", "length=5"]
    subprocess.run(arguments, stdout=theirs, stderr=theirs, env=environment, check=True, timeout=120)
    shown = os.read(ours, 100_000).decode(errors="replace")
    assert "━" in shown and "steps/s" in shown and "loss " in shown


def test_show_list_and_schema(cli):
    assert json.loads(cli("show", "digits", "optimizer.lr=1e-2", "--json").out)["optimizer"]["lr"] == 0.01
    assert "length: 10 epochs" in cli("show", "digits").out
    assert "fashion_mnist" in cli("list").out and "AdamW" in cli("list", "optimizer").out
    assert "widths: a list (default (32, 64, 128))" in cli("list", "convnet").out
    assert "momentum" in cli("list", "sgd").out and "'convnet'" in cli("list", "convnte", status=2).err
    assert "optimizer" in json.loads(cli("schema").out)["properties"]
