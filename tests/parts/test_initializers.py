import math

import pytest
from helpers import config, weights

import segue


def sevens(parameter):
    parameter.fill_(7)


@pytest.mark.parametrize(
    ("initializer", "mean", "std"),
    [
        ({"type": "constant", "value": 2}, 2, 0),
        ({"type": "normal", "std": 0.5}, 0, 0.5),
        ({"type": "truncated_normal", "std": 0.5}, 0, 0.44),
        ("uniform", 0.5, 12**-0.5),
        ("xavier", 0, (2 / 2003) ** 0.5),
        ("kaiming", 0, (2 / 2000) ** 0.5),
        ("orthogonal", 0, 2000**-0.5),
        (sevens, 7, 0),
    ],
)
def test_initializers(initializer, mean, std):
    rules = {
        "all": {"match": "type:Linear", "initializer": initializer},
        "prior": {"match": "model.head.bias", "initializer": "prior_bias"},
    }
    segue.train(config(task__model__width=2000, optimizer__lr=0, init=rules, length=1), out="run")
    found = weights("run")
    assert found["head.weight"].std().item() == pytest.approx(std, rel=0.05)
    assert found["head.weight"].mean().item() == pytest.approx(mean, abs=0.05 * std)
    assert found["head.bias"].tolist() == pytest.approx([-math.log(99)] * 3)
