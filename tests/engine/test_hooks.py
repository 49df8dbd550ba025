from pathlib import Path

import parts
from helpers import config, lines, refusal, scripted
from setups import Events

import segue


def test_the_order_of_events():
    segue.train(scripted(hooks={"events": Events}, evaluate__every=2), out="run")
    assert [event[:3] for event in parts.EVENTS] == [
        ("stage_start", 0, 0), ("epoch_start", 0, 0), ("step_start", 0, 0), ("step_end", 1, 0), ("step_start", 1, 0),
        ("step_end", 2, 0), ("epoch_end", 2, 0), ("evaluation", 2, 0), ("epoch_start", 2, 1), ("step_start", 2, 1),
        ("step_end", 3, 1), ("evaluation", 3, 1), ("stage_end", 3, 1),
    ]  # fmt: skip


def test_a_misspelt_event_is_refused():
    class Hook:
        def on_step_ned(self, ctx): ...

    assert "Did you mean 'on_step_end'" in refusal(config(hooks={"mine": Hook()}))


class Logs:
    def __init__(self, name):
        self.name = name

    def check(self, ctx):
        (ctx.out / "litter").touch()

    def on_step_end(self, ctx):
        ctx.log(self.name, 3)


def test_logged_names_belong_to_their_split_and_leave_the_loss_alone():
    segue.train(config(hooks={"log": {"type": "test_hooks.Logs", "name": "reg/l2"}}, length=1), out="first")
    assert lines("first", "train/reg/l2") == [3]
    assert not Path("litter").exists()
    assert "logged under this name" in refusal(config(hooks={"log": {"type": "test_hooks.Logs", "name": "loss"}}))
