import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import parts
import pytest
from helpers import TESTS, assert_same_bits, command, config, eventful, ids, interrupted, python, stop_at, write
from PIL import Image

import segue
from segue.cli.main import main


@pytest.fixture
def cli(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))

    def call(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["segue", *arguments])
        with pytest.raises(SystemExit) as caught:
            main()
        printed = capsys.readouterr()
        assert caught.value.code == status, printed.err
        return printed

    return call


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


def test_check_prints_the_plan_and_writes_nothing(cli):
    stages = {"head": {"train_only": ["model.head"]}, "full": {"schedule": "cosine", "length": "3 epochs"}}
    printed = cli("check", write("c.json", config(stages=stages))).out
    assert all(part in printed for part in ("train 20  12 ", "batch 6", "3 epochs", "█▇", "27", "of 67", "from head"))
    assert os.listdir() == ["c.json"]


class Pairwise:
    compares_samples = True

    def __call__(self, outputs, targets):
        return (outputs @ outputs.T).mean()


def test_check_warns_of_a_loss_that_compares_samples(cli):
    path = write("c.json", config(task__losses={"pairs": "test_cli.Pairwise"}))
    assert not cli("check", path).err
    assert "task.losses.pairs compares samples" in cli("check", path, "data.train.micro_batch_size=2").err


def test_show_list_and_schema(cli):
    assert json.loads(cli("show", "digits", "optimizer.lr=1e-2", "--json").out)["optimizer"]["lr"] == 0.01
    assert "length: 10 epochs" in cli("show", "digits").out
    assert "fashion_mnist" in cli("list").out and "AdamW" in cli("list", "optimizer").out
    assert "widths: a list (default (32, 64, 128))" in cli("list", "convnet").out
    assert "momentum" in cli("list", "sgd").out and "'convnet'" in cli("list", "convnte", status=2).err
    assert "optimizer" in json.loads(cli("schema").out)["properties"]


def test_peek_gives_the_batch_of_a_step(cli):
    path = write("c.json", ids("parts.Ids", 4, data__train__subset=[9, 8, 7, 3, 2, 1]))
    segue.train(path)
    assert json.loads(cli("peek", path, "--step=3").out)["indices"] == parts.SEEN[2][1]
    assert "count from 1 to 10" in cli("peek", path, "--step=11", status=2).err
    pictures = [json.loads(cli("peek", "digits", "--step=30").out)["picture"] for _ in range(2)]
    assert pictures == ["digits-step-30.png", "digits-step-30-2.png"] and Image.open(pictures[0]).size == (800, 904)


def test_verify_passes_an_exact_config(cli):
    assert "Verified: 2 stage(s)" in cli("verify", write("c.json", eventful(stages={"a": {}, "b": {}}))).out


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (
            "data.train.transforms=[parts.OwnGenerator]",
            ["data.train.transforms.0 diverged first, in step 4", ".0.generator"],
        ),
        ("data.train.transforms=[{type: parts.OwnGenerator, seed: null}]", ["before any stop"]),
        ("hooks.mine=parts.Forgetful", ["hooks.mine diverged first", "hooks.mine.calls", "state_dict"]),
        ("task.model=parts.CountingNet", ["task.model diverged first", "task.model.calls", "register_buffer"]),
    ],
)
def test_verify_names_the_part_with_hidden_state(cli, override, expected):
    message = cli("verify", write("c.json", config()), override, status=1).err
    assert all(part in message for part in expected), message


def test_a_sweep_shares_stages_resumes_and_ranks():
    settings = eventful(stages={"a": {}, "b": {}, "last": {}}, hooks__log="test_cli.StageLog")
    path = write("c.json", interrupted(settings, "last:3", how="group SIGKILL", once="killed"))
    arguments = "sweep", path, "stages.last.optimizer.lr=0.1,-1,0.01,0.001", "--out=grid"
    command(*arguments, status=-9)
    table = command(*arguments).stdout.splitlines()
    assert Path("stages.txt").read_text().split() == ["a", "b", "last", "last", "last"]
    losses = [float(row.split()[2]) for row in table[1:4]]
    assert "val/loss" in table[0] and losses == sorted(losses) and "1 failed" in table[4]
    for rate in (0.1, 0.01, 0.001):
        segue.train(settings, [f"stages.last.optimizer.lr={rate}"], out=f"alone-{rate}")
        assert_same_bits(f"alone-{rate}", f"grid/stages.last.optimizer.lr={rate}")


class StageLog:
    watches_only = True

    def on_stage_end(self, ctx):
        with open("stages.txt", "a") as file:
            print(ctx.stage, file=file)


def test_a_sweep_averages_over_seeds(cli):
    cli("sweep", write("c.json", config()), "seed=0,1", "schedule={type: linear, end: 0.5}")
    (row,) = json.loads(Path("runs/c-sweep/sweep.json").read_text())["rows"]
    one, other = (
        json.loads(Path(f"runs/c-sweep/seed={seed}/result.json").read_text())["metrics"]["val/accuracy"]
        for seed in (0, 1)
    )
    assert (row["mean"], row["spread"]) == pytest.approx(((one + other) / 2, abs(one - other) / 2**0.5))
