"""Users' own components, at the places where they meet the engine."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pytest
import torch
from helpers import assert_same_bits, command, config, lines, refusal, stop_at, write
from torch import nn

import segue
from segue.config.loading import load
from segue.data.datasets import weights_of
from segue.data.samplers import Grouped, RepeatedAugmentation
from segue.parts.datasets.combined import Mixture, Repeat
from segue.plan.identity import identity_settings
from segue.tools.report.page import write_report

FEDERATED = {"federation": {"partition": {"type": "iid", "clients": 2}, "local_length": 1}, "length": 4}


class Counting:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Share(Counting):
    def __call__(self, updates):
        self.count += 1
        return 1 / (1 + self.count)


class Damped(Counting, segue.FederatedMethod):
    def merge(self, server, replies):
        super().merge(server, replies)
        self.count += 1
        server.move_to({key: value / (1 + 0.1 * self.count) for key, value in server.weights.items()})


@pytest.mark.parametrize(
    "changes",
    [{"average": "test_extending.Share", "length": 4}, FEDERATED | {"federation__method": "test_extending.Damped"}],
)
def test_any_component_with_state_resumes(changes):
    segue.train(config(**changes), out="whole")
    stop_at(config(**changes), "run", 2)
    segue.train(config(**changes), out="run")
    assert_same_bits("whole", "run")


def test_writing_out_a_default_component_changes_no_identity():
    spelt = {"schedule": "constant", "loop": "standard", "data__train__collate": "stack"}
    one, other = (config(**FEDERATED), config(**FEDERATED, **spelt, federation__method="fedavg"))
    assert identity_settings(load(one).stages[0].settings) == identity_settings(load(other).stages[0].settings)


def bare_loop(ctx):
    ctx.log("calls", 1)


class Twice(segue.StandardStep):
    def __call__(self, ctx):
        super().__call__(ctx)
        super().__call__(ctx)


def test_settings_that_a_loop_would_ignore_are_refused():
    clipped = {"gradient_transforms": [{"type": "clip_norm", "max_norm": 1}], "length": 1}
    assert "gradient_transforms would have no effect" in refusal(config(loop="test_extending.bare_loop", **clipped))
    segue.train(config(loop="test_extending.Twice", **clipped), out="run")
    assert lines("run", "train/loss")


class Logs:
    def __init__(self, name):
        self.name = name

    def check(self, ctx):
        (ctx.out / "litter").touch()

    def on_step_end(self, ctx):
        ctx.log(self.name, 3)


def test_logged_names_belong_to_their_split_and_leave_the_loss_alone():
    segue.train(config(hooks={"log": {"type": "test_extending.Logs", "name": "reg/l2"}}, length=1), out="first")
    assert lines("first", "train/reg/l2") == [3]
    assert not Path("litter").exists()
    assert "logged under this name" in refusal(config(hooks={"log": {"type": "test_extending.Logs", "name": "loss"}}))


class Shake:
    def __call__(self, inputs):
        return inputs + torch.randn_like(inputs)


def test_a_run_with_live_and_random_parts_predicts_without_them():
    settings = config(length=1, data__train__transforms=["test_extending.Shake"], data__val=None)
    segue.train(settings | {"optimizer": partial(torch.optim.SGD, lr=0.1)}, out="run")
    trained = segue.load("run")
    sample = torch.ones(trained.input["shape"])
    assert trained(sample) == trained(sample)
    assert torch.equal(trained.preprocessing.sample(sample), sample)


class OnAnyBackbone(nn.Module):
    def __init__(self, backbone: Annotated[Any, segue.Component("backbone")], input_shape, num_classes):
        super().__init__()
        self.backbone = segue.make_part(backbone, input_shape=input_shape, layers=segue.Layers())
        self.level = max(self.backbone.output_specs)
        self.head = nn.Linear(self.backbone.output_specs[self.level].channels, num_classes)

    def forward(self, images):
        return self.head(self.backbone(images)[self.level].mean((2, 3)))


def test_a_model_of_ones_own_takes_a_registered_backbone():
    model = "task.model={type: test_extending.OnAnyBackbone, backbone: {type: convnet, widths: [4]}}"
    assert segue.train("digits", [model, "length=1"]).status == "finished"


def test_an_experiment_of_ones_own_is_named_like_a_built_in():
    write("mine.py", "import segue\n@segue.register('experiment', 'short')\ndef short():\n    return {'length': 7}\n")
    assert "length: 7" in command("show", "short", "imports=mine").stdout
    assert "length: 7" in command("show", write("on.yaml", "imports: [mine]\n_base_: short\n")).stdout


def test_settings_that_contradict_each_other_are_refused():
    assert "no effect beside a `sampler`" in refusal(
        config(data__train__sampler="shuffled", data__train__shuffle=False)
    )
    assert "not both" in refusal(config(schedule={"type": "cosine", "end": 0.1, "end_value": 0.1}))
    assert "at least one loss" in refusal(config(task__losses={"ce": None}))


def test_a_mixture_keeps_its_weights_inside_other_datasets():
    mixture = Mixture([[0] * 2, [1] * 6], [3, 1])
    assert weights_of(Repeat(mixture, 2)).tolist() == pytest.approx(([3] * 2 + [1 / 3] * 6) * 2)
    assert weights_of(Repeat([0, 1], 2)) is None


class Sided(list):
    side = np.arange(23) % 3 == 0


def test_grouped_and_repeated_orders():
    order = np.array(list(Grouped(Sided(range(23)), 4, "side")))
    assert sorted(order) == list(range(23))
    assert all(len(set(Sided.side[run])) == 1 for run in order[:20].reshape(5, 4))
    order = list(RepeatedAugmentation(range(10), 3))
    assert len(order) == 10 and len(set(order)) == 4 and order[0] == order[1] == order[2]


def test_evaluation_starts_late_and_changes_its_interval():
    evaluate = {"every": 2, "start": 4, "then": [{"start": 7, "every": 1}]}
    segue.train(config(length=9, evaluate=evaluate), out="run")
    assert [line["step"] for line in lines("run") if "val/loss" in line] == [4, 6, 7, 8, 9]


def nothing(scores, labels):
    pass


class Chatty(segue.Task):
    def __init__(self, model: nn.Module):
        super().__init__()
        self.model = model

    def loss(self, batch, ctx):
        return {"loss": self.model(batch[0]).square().mean(), "acc": torch.ones(())}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__val__metrics": {"n": "test_extending.nothing"}}, "the metric val/n returned None"),
        ({"schedule": {"type": "torch.optim.lr_scheduler.StepLR", "step_size": 2}}, "torch's schedulers do not apply"),
        ({"evaluate": {"best": "val_acc"}}, "'val/accuracy'"),
    ],
)
def test_a_newcomers_mistake_is_named(changes, message):
    assert message in refusal(config(**changes))


def test_a_term_without_a_gradient_gets_one_warning(capsys):
    segue.train(config(task={"type": "test_extending.Chatty", "model": "parts.Net"}, length=3), out="run")
    assert capsys.readouterr().err.count("'acc' has no gradient") == 1


def test_a_refusal_and_a_report_show_just_what_changed():
    settings = config(length=1, optimizer={"type": "adamw", "lr": 0.003})
    segue.train(settings, out="run")
    assert "optimizer.lr: 0.003 -> 0.001 (default)" in refusal(settings, "optimizer.lr=1e-3")
    assert "call the first stage `main`" in refusal(settings | {"stages": {"a": {}, "b": {}}})
    segue.train(settings | {"stages": {"main": {}, "fine": {"length": 2}}}, out="longer")
    page = write_report(["run", "longer"], None).read_text()
    assert "stages.fine.length" in page and "stages.fine.seed" not in page
