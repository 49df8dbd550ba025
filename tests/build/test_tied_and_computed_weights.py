"""Rules that reach a parameter by one of several names, or a weight that is computed from others."""

import pytest
import torch
from helpers import refusal, weights
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.data import TensorDataset

import segue
from segue._utils.computed_weights import computed_weights
from segue._utils.patterns import select

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

METHODS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "hooked_weight_norm": nn.utils.weight_norm,
    "hooked_spectral_norm": nn.utils.spectral_norm,
    "pruned": lambda layer: prune.custom_from_mask(layer, "weight", 1 - torch.eye(4)),
}


def tied():
    model = nn.Sequential(nn.Embedding(6, 3), nn.Linear(3, 3), nn.Linear(3, 6))
    model[2].weight = model[0].weight
    return model


def computed(method: str):
    return nn.Sequential(METHODS[method](nn.Linear(4, 4)), nn.Linear(4, 2))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def doubled():
    return parametrize.register_parametrization(nn.Linear(4, 2), "weight", Doubled())


def run(model, inputs, **settings):
    data = {"train": {"dataset": TensorDataset(inputs, torch.arange(6) % 2), "batch_size": 6}}
    base = {"task": {"type": "classification", "model": model}, "data": data, "length": 1}
    return base | {"optimizer": {"type": "sgd", "lr": 0.1}} | settings


def rule(pattern, **settings):
    return {"match": [pattern], **settings}


def optimizer(pattern):
    return {"parameters": [pattern], "optimizer": "adam"}


@pytest.mark.parametrize(
    ("settings", "conflicts"),
    [
        ({"param_groups": {"a": rule("model.0", lr_scale=2), "b": rule("model.2", lr_scale=3)}}, True),
        ({"param_groups": {"a": rule("kind:embedding", decay_scale=0), "b": rule("type:Linear", decay_scale=1)}}, True),
        ({"param_groups": {"a": rule("model.0", lr_scale=2), "b": rule("model.2", lr_scale=2)}}, False),
        ({"param_groups": {"a": rule("model.0", lr_scale=2), "b": rule("model.2", decay_scale=0)}}, False),
        ({"param_groups": {"a": rule("model", lr_scale=2), "b": rule("model.2", lr_scale=3)}}, False),
        ({"train_only": ["model.2"], "freeze": ["model.0"]}, True),
        ({"train_only": ["model"], "freeze": ["model.0"]}, False),
        ({"optimizers": {"a": optimizer("model.0"), "b": optimizer("model.2")}}, True),
        ({"optimizers": {"a": optimizer("model.0"), "b": optimizer("kind:matrix")}}, False),
        ({"init": {"a": rule("model.0", initializer="normal"), "b": rule("model.2", initializer="xavier")}}, True),
        ({"init": {"a": rule("model.0", initializer="normal"), "b": rule("model.2", initializer="normal")}}, False),
        ({"layer_decay": {"rate": 0.5, "layers": ["model.*"]}}, True),
        ({"layer_decay": {"rate": 0.5, "layers": ["model.0", "model.1"]}}, False),
        (
            {"layer_decay": {"rate": 0.5, "layers": ["model.0"]}, "param_groups": {"a": rule("model.2", lr_scale=3)}},
            True,
        ),
    ],
)
def test_conflicts_through_two_names(settings, conflicts, capsys):
    segue.train(run(tied, torch.arange(6), **settings), out="run")
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert bool(warnings) == conflicts
    assert not conflicts or all(word in warnings[0] for word in ("model.0.weight", "model.2.weight", "tied"))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("pattern", ["0.weight", "0 and kind:weight", "type:Linear and not kind:bias and not 1"])
def test_a_computed_weight_is_reached_by_its_plain_name(method, pattern):
    model = computed(method)
    assert set(select(model, [pattern])) == {name for name, _ in model[0].named_parameters("0")} - {"0.bias"}


def test_kinds_of_layer_reach_a_computed_weight():
    assert len(select(nn.Sequential(parametrizations.weight_norm(nn.Embedding(3, 2))), ["kind:embedding"])) == 2


PATTERN = torch.eye(4).flip(0) * torch.tensor([1.0, -1, 1, 1])


def fill_with_pattern(tensor):
    if tensor.ndim == 2:
        tensor.copy_(PATTERN)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("pattern", ["model.0.weight", "model.0"])
def test_init_sets_the_weight_that_is_computed(method, pattern):
    """The values are orthogonal and miss the mask, so every method can give them exactly."""
    init = {"a": rule(pattern, initializer=fill_with_pattern)}
    settings = run({"type": computed, "method": method}, torch.rand(6, 4), init=init)
    segue.train(settings, ["optimizer.lr=0"], out="run")
    model = computed(method)
    model.load_state_dict(weights("run"))
    model(torch.zeros(1, 4))
    torch.testing.assert_close(model[0].weight, PATTERN)


def test_init_of_one_stored_parameter():
    init = {"a": rule("model.0.weight_g", initializer={"type": "constant", "value": 0})}
    settings = run({"type": computed, "method": "hooked_weight_norm"}, torch.rand(6, 4), init=init)
    segue.train(settings, ["optimizer.lr=0"], out="run")
    assert not weights("run")["0.weight_g"].any() and weights("run")["0.weight_v"].all()
    init["a"]["match"] = ["model.0.weight"]
    assert "match model.0.weight_g or" in refusal(settings, out="other")


def test_init_without_an_inverse_says_so(capsys):
    segue.train(run(doubled, torch.rand(6, 4), init={"a": rule("model.weight", initializer="normal")}), out="run")
    assert "no right_inverse" in capsys.readouterr().err


def test_looking_at_a_spectral_norm_does_not_move_it():
    model = computed("spectral_norm")
    before = {key: value.clone() for key, value in model.state_dict().items()}
    computed_weights(model)["0.weight"].value()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
