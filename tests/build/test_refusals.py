import pytest
from helpers import config, lines, refusal

import segue


def bare_loop(ctx):
    ctx.log("calls", 1)


class Twice(segue.StandardStep):
    def __call__(self, ctx):
        super().__call__(ctx)
        super().__call__(ctx)


def test_settings_that_a_loop_would_ignore_are_refused():
    clipped = {"gradient_transforms": [{"type": "clip_norm", "max_norm": 1}], "length": 1}
    assert "gradient_transforms would have no effect" in refusal(config(loop="test_refusals.bare_loop", **clipped))
    segue.train(config(loop="test_refusals.Twice", **clipped), out="run")
    assert lines("run", "train/loss")


def test_settings_that_contradict_each_other_are_refused():
    assert "no effect beside a `sampler`" in refusal(
        config(data__train__sampler="shuffled", data__train__shuffle=False)
    )
    assert "not both" in refusal(config(schedule={"type": "cosine", "end": 0.1, "end_value": 0.1}))
    assert "at least one loss" in refusal(config(task__losses={"ce": None}))


def nothing(scores, labels):
    pass


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__val__metrics": {"n": "test_refusals.nothing"}}, "the metric val/n returned None"),
        ({"schedule": {"type": "torch.optim.lr_scheduler.StepLR", "step_size": 2}}, "torch's schedulers do not apply"),
        ({"evaluate": {"best": "val_acc"}}, "'val/accuracy'"),
    ],
)
def test_a_newcomers_mistake_is_named(changes, message):
    assert message in refusal(config(**changes))
