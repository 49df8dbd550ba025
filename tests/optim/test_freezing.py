from pathlib import Path

import parts
import pytest
from helpers import assert_same_bits, config, stop_at, weights
from safetensors.torch import load_file
from setups import settings_at

import segue


def test_a_frozen_batchnorm_never_moves_and_is_written_once():
    changes = {"task__model__norm": True, "evaluate__every": 2, "checkpoint__every": 2, "average": "ema"}
    segue.train(config(**changes, freeze=["model.backbone"]), out="run")
    assert (
        not weights("run")["backbone.0.1.running_mean"].any()
        and weights("run")["backbone.0.1.num_batches_tracked"] == 0
    )
    assert len(list(Path("run/stages/main/frozen").iterdir())) == 1
    assert not [
        key
        for file in Path("run").glob("stages/*/checkpoints/*/*.safetensors")
        for key in load_file(file)
        if "backbone" in key
    ]


class Lora(parts.Net):
    def __init__(self):
        super().__init__()
        self.backbone.requires_grad_(False)


@pytest.mark.parametrize(
    ("patterns", "thawed"), [(["model"], False), (["kind:bias"], False), (["model.backbone"], True)]
)
def test_what_was_built_frozen_stays_so_unless_named(patterns, thawed):
    assert ("backbone.0.0.bias" in settings_at(1, "lr", task__model=Lora, train_only=patterns)) == thawed


class Following:
    def on_step_end(self, ctx):
        ctx.task.model.backbone[0][0].bias.data += 1


def test_a_frozen_weight_that_a_hook_moves_is_resumed():
    settings = config(task__model=Lora, hooks={"follow": Following}, checkpoint={"every": 1, "keep": 2})
    segue.train(settings, out="straight")
    stop_at(settings, "run", 4)
    segue.train(settings, out="run")
    assert_same_bits("straight", "run")
    assert len(list(Path("run/stages/main/frozen").iterdir())) == 2
