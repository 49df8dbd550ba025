from pathlib import Path

import parts
import pytest
import torch
from helpers import config, ids, lines, scripted, weights
from torch import nn

import segue


@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9}), ("AdamW", {"fused": True})])
def test_same_weights_as_a_hand_written_loop(name, options):
    model, twin, data = parts.Net(norm=True), parts.Net(norm=True), parts.Points()
    twin.load_state_dict(model.state_dict())
    optimizer = getattr(torch.optim, name)(twin.parameters(), lr=0.1, **options)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
    for _ in range(3):
        for x, y in torch.utils.data.DataLoader(data, batch_size=6):
            optimizer.zero_grad()
            nn.functional.cross_entropy(twin(x), y).backward()
            nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
            optimizer.step()
        scheduler.step()
    settings = config(
        task__model=model,
        data__train__shuffle=False,
        optimizer={"type": name, "lr": 0.1, **options},
        schedule={"type": "multistep", "milestones": ["2 epochs"]},
        gradient_transforms=[{"type": "clip_norm", "max_norm": 0.5}],
        length="3 epochs",
    )
    segue.train(settings, out="run")
    torch.testing.assert_close(weights("run"), twin.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_a_logged_loss_is_the_weighted_mean_since_the_last_line():
    segue.train(ids({"type": "parts.Ids", "size": 5}, 2, 4, data__train__shuffle=False, log__every=3), out="run")
    assert lines("run", "step") == [3, 4] and lines("run", "train/loss") == [2.0, 0.5]


def sign_step(ctx):
    for batch in ctx.micro_batches:
        ctx.task.model.weight.data += len(batch)
        ctx.log("size", len(batch))


class Collecting:
    def log(self, line):
        parts.EVENTS.append(line["step"])
        if line["step"] == 2:
            raise ConnectionError("offline")


def test_a_users_loop_and_a_failing_logger(capsys):
    segue.train(scripted(loop="test_training.sign_step", loggers={"mine": Collecting}), out="run")
    assert weights("run")["weight"].item() == 15 and lines("run", "train/size") == [5, 5, 5]
    assert parts.EVENTS == [1, 1, 2] and "the logger mine failed" in capsys.readouterr().err


def test_the_timer_and_the_profiler(capsys):
    segue.train(config(log__timing=True, hooks={"trace": {"type": "profiler", "start": 2, "length": 2}}), out="run")
    assert "The bottleneck is" in capsys.readouterr().err and "time/forward_ms" in Path("run/timings.jsonl").read_text()
    assert "aten::addmm" in Path("run/stages/main/trace-step-2-rank-0.json").read_text()


class Chatty(segue.Task):
    def __init__(self, model: nn.Module):
        super().__init__()
        self.model = model

    def loss(self, batch, ctx):
        return {"loss": self.model(batch[0]).square().mean(), "acc": torch.ones(())}


def test_a_term_without_a_gradient_gets_one_warning(capsys):
    segue.train(config(task={"type": "test_training.Chatty", "model": "parts.Net"}, length=3), out="run")
    assert capsys.readouterr().err.count("warning: the loss term 'acc' has no gradient") == 1
