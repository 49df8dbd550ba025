import random
from pathlib import Path

import numpy as np
import parts
import pytest
import torch
from helpers import assert_same_bits, config, eventful, refusal, weights

import segue


def test_digits_are_learnt_and_the_run_can_be_repeated():
    result = segue.train("digits")
    assert result.status == "finished" and result.metrics["val/accuracy"] >= 0.97
    assert "num_classes: 10" in Path("runs/digits/config.yaml").read_text()
    segue.train("runs/digits/config.yaml", out="again")
    assert_same_bits("runs/digits", "again")
    assert segue.train("runs/digits/config.yaml", out="runs/digits") == result


@pytest.mark.parametrize(
    "override",
    [
        "data.train.workers=2",
        "log.every=1",
        "evaluate=null",
        "checkpoint.every=1",
        "hooks.watch=setups.Events",
        "log.timing=true",
        "runtime.recompute=[model.backbone]",
    ],
)
def test_what_only_watches_changes_no_bit(override):
    segue.train(eventful(), out="plain")
    segue.train(eventful(), [override], out="changed")
    assert_same_bits("plain", "changed", ["model.safetensors"])


def test_the_seed_decides_and_the_callers_state_stays():
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate(), torch.get_num_threads()
    segue.train(eventful(runtime={"threads": 1, "deterministic": True}), out="zero")
    segue.train(eventful(seed=1), out="one")
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()
    assert (
        before[2:] == (random.getstate(), torch.get_num_threads()) and not torch.are_deterministic_algorithms_enabled()
    )
    assert not torch.equal(weights("zero")["head.weight"], weights("one")["head.weight"])


def test_live_objects_need_resume():
    segue.train(config(task__model=parts.Net()), out="run")
    model = parts.Net()
    assert "resume=True" in refusal(config(task__model=model))
    segue.train(config(task__model=model), out="run", resume=True)
    torch.testing.assert_close(model.state_dict(), weights("run"), rtol=0, atol=0)
