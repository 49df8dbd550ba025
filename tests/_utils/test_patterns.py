import pytest
from helpers import config, refusal
from torch import nn

from segue._utils.patterns import select


def test_patterns():
    model = nn.ModuleDict({"a": nn.Conv2d(2, 2, 1, groups=2), "ab": nn.LayerNorm(2), "c": nn.Linear(2, 2)})
    for pattern, expected in {
        "a": "a.weight a.bias",
        "a* and not kind:bias": "a.weight ab.weight",
        "kind:norm": "ab.weight ab.bias",
        "kind:depthwise and kind:weight": "a.weight",
        "kind:1d and not type:LayerNorm": "a.bias c.bias",
        "kind:matrix": "c.weight",
    }.items():
        assert list(select(model, [pattern])) == expected.split()


@pytest.mark.parametrize("setting", ["freeze=[head]", "train_only=model.haed", "param_groups.a.match=[model.hed]"])
def test_a_pattern_that_matches_nothing(setting):
    assert "matches no parameter. Did you mean 'model.head'" in refusal(config(), setting)
