"""Things that must come out the same whichever way they are reached."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import assert_same_bits, config, in_process, lines, steps_saved, write
from own_code import fitting, plane, stopped_and_resumed
from torch import nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

import segue


class Shaking(segue.StandardStep):
    def __call__(self, ctx):
        ctx.task.model.head.bias.data += torch.randn(3)
        super().__call__(ctx)


def test_a_subclass_of_the_standard_step_is_seeded():
    segue.train(config(loop="test_one_path.Shaking"), out="straight")
    stopped_and_resumed(lambda: config(loop="test_one_path.Shaking", data__train__workers=1), 3)
    assert_same_bits("straight", "resumed")


class LogsRate:
    def on_step_start(self, ctx):
        ctx.log("rate_at_start", ctx.lr)


def test_a_hook_sees_the_rate_of_the_step_that_starts():
    segue.train(config(schedule="linear", hooks={"rate": "test_one_path.LogsRate"}, log__every=1), out="run")
    assert lines("run", "train/rate_at_start") == lines("run", "lr")


class Slow(nn.Linear):
    def forward(self, inputs):
        time.sleep(0.005)
        return super().forward(inputs + torch.randn(4))


def test_runs_in_two_threads_do_not_change_each_other():
    settings = config(task__model={"type": "test_one_path.Slow", "in_features": 4, "out_features": 3})
    segue.train(settings, out="alone")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda out: segue.train(settings, out=out), ["first", "second"]))
    assert_same_bits("alone", "first")
    assert_same_bits("alone", "second")


class Derivative(segue.Task):
    def __init__(self):
        super().__init__()
        self.model = nn.Linear(3, 1)

    def slope(self, inputs):
        inputs = inputs.clone().requires_grad_()
        return torch.autograd.grad(self.model(inputs).sum(), inputs, create_graph=True)[0]

    def loss(self, batch, ctx):
        return self.slope(batch[0]).square().mean()

    def evaluate(self, batch, ctx):
        return self.slope(batch[0]), batch[1]


def largest(slopes, targets):
    return slopes.numpy().max()


def test_a_task_takes_derivatives_in_evaluation_and_eval_gives_the_same_line(capsys):
    val = {"dataset": {"type": "own_code.plane", "size": 5}, "metrics": {"largest": "test_one_path.largest"}}
    settings = fitting(None, plane(), data__val=val, evaluate={"best": "val/loss"})
    result = segue.train(settings | {"task": "test_one_path.Derivative"}, out="run")
    weight = segue.load("run").model.weight
    assert result.metrics == pytest.approx(
        {"val/loss": weight.square().mean().item(), "val/largest": weight.max().item()}
    )
    assert in_process(capsys, "eval", "run")[0].items() >= result.metrics.items()


class Echo(segue.Task):
    def __init__(self):
        super().__init__()
        self.model = nn.Linear(1, 1)

    def loss(self, batch, ctx):
        return self.model.bias.sum()

    def evaluate(self, batch, ctx):
        return batch, None


@pytest.mark.parametrize(
    ("collate", "rows_of"),
    [("pad", list), (lambda samples: pack_sequence(samples, enforce_sorted=False), unpack_sequence)],
    ids=["padded", "packed"],
)
def test_a_metric_function_gets_every_row_of_outputs_of_different_lengths(collate, rows_of):
    samples = [torch.ones(length) for length in (2, 1, 5, 3)]
    metrics = {"lengths": lambda outputs, _: [int(row.sum()) for row in rows_of(outputs)]}
    val = {"dataset": samples, "collate": collate, "batch_size": 2, "metrics": metrics}
    result = segue.train(fitting(None, plane(), data__val=val) | {"task": Echo()}, out="run")
    assert result.metrics["val/lengths"] == [2, 1, 5, 3]


class Asking(segue.Task):
    def __init__(self):
        super().__init__()
        self.model = nn.Linear(1, 1)

    def loss(self, batch, ctx):
        if ctx.progress.step == 0:
            ctx.log_image("seen", torch.ones(2, 2))
            ctx.save()
        if ctx.progress.step == 1:
            ctx.pause()
        return self.model.bias.sum()


def test_a_clients_pictures_and_requests_reach_the_run_and_its_classes_are_read():
    samples = [{"x": torch.zeros(1), "y": number % 2} for number in range(8)]
    federation = {"partition": {"type": "shards", "clients": 2, "per_client": 1}}
    with pytest.raises(segue.Stopped):
        segue.train(fitting(None, samples, "3 rounds", federation=federation) | {"task": Asking()}, out="run")
    assert steps_saved("run") == [1, 2] and list(Path("run/stages/main/images").glob("*seen/step-1.png"))


def test_check_gives_the_errors_of_building_and_of_the_trial_at_once(cli):
    missing = {"type": "arrays", "path": "absent.npz"}
    broken = config(data__val__dataset=missing, data__test={"dataset": missing}, task__model__width=-1)
    said = cli("check", write("building.json", broken), status=2).err
    assert all(place in said for place in ("data.val", "data.test", "task.model"))

    wrong_width = {"type": "torch.nn.Linear", "in_features": 9, "out_features": 3}
    failing = config(task__model=wrong_width, data__test={"dataset": "parts.Points"})
    said = cli("check", write("trial.json", failing), status=2).err
    assert said.count("failed on the first batch") == 2 and "trying one step" in said
