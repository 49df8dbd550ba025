import pytest
from helpers import lines, scripted, stop_at, weights
from safetensors.torch import load_file

import segue


def test_an_average_across_a_resume():
    settings = scripted(average={"method": {"type": "ema", "decay": 0.5}})
    stop_at(settings, "run", 2)
    assert segue.train(settings, out="run")["weights"] == "average"
    assert weights("run")["weight"].item() == 2.125 and lines("run", "val/weight") == [0.5, 1.25, 2.125]
    assert load_file("run/stages/main/checkpoints/step-3/task.safetensors")["model.weight"].item() == 3


def newest_only(updates):
    return 1.0


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"average": {"method": "swa", "start": 2}}, [1, 2, 3, 3.5, 4]),
        ({"average": {"method": newest_only, "every": 2}}, [0, 2, 2, 4, 4]),
        ({"average": "swa", "evaluate__weights": "live"}, [1, 2, 3, 4, 5]),
    ],
)
def test_kinds_of_average(changes, expected):
    segue.train(scripted(length=5, **changes), out="run")
    assert lines("run", "val/weight") == expected and weights("run")["weight"].item() == expected[-1]
