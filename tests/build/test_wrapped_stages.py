"""A stage whose model wraps or unwraps the earlier stage's."""

from collections import OrderedDict

import pytest
import torch
from helpers import refusal, weights
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.data import TensorDataset

import segue

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Full backward hook")

INPUTS = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def square_layers(count: int = 3):
    """Layers of one shape, so that only their places tell them apart."""
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))


def with_head(model):
    return nn.Sequential(model, nn.Linear(4, 4))


def compiled(model):
    return torch.compile(model, backend="eager")


def each_layer_wrapped(model):
    return nn.Sequential(*map(nn.Sequential, model))


def with_lora(model, rank: int = 2):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=["0", "1"], modules_to_save=["2"]))


def with_sample_gradients(model):
    import opacus

    return opacus.GradSampleModule(model)


def with_weight_norm(model):
    parametrizations.weight_norm(model[0])
    nn.utils.weight_norm(model[1])
    return model


def with_orthogonal(model, unused: int = 0):
    parametrizations.orthogonal(model[0])
    return model


def with_spectral_norm(model):
    parametrizations.spectral_norm(model[0])
    return model


def with_pruning(model):
    prune.l1_unstructured(model[0], "weight", 0.5)
    return model


def renamed(model):
    return nn.Sequential(*[part for layer in model for part in (nn.Identity(),) * 3 + (layer,)])


def named_layers():
    return nn.Sequential(OrderedDict(stem=nn.Linear(4, 4), body=square_layers(2), fc=nn.Linear(4, 4)))


def all_but_the_head(model):
    return nn.Sequential(*list(model.children())[:-1])


def wrapped(wrapper, model=None, **arguments):
    return {"type": wrapper, "model": model or {"type": square_layers}, **arguments}


class Seen:
    """Keeps each stage's model, and its outputs at the start and at the end."""

    watches_only = True

    def __init__(self):
        self.first, self.last, self.models, self.optimizers = {}, {}, {}, {}

    def on_stage_start(self, ctx):
        self.first[ctx.stage] = ctx.task.model(INPUTS).detach()

    def on_stage_end(self, ctx):
        self.last[ctx.stage] = ctx.task.model(INPUTS).detach()
        self.models[ctx.stage] = ctx.task.model
        self.optimizers[ctx.stage] = ctx.optimizers["main"]


def two_stages(first, second, seen=None, **second_settings):
    return {
        "task": {"type": "classification"},
        "data": {"train": {"dataset": TensorDataset(INPUTS, torch.arange(8) % 4), "batch_size": 8}},
        "optimizer": {"type": "adam", "lr": 0.1},
        "length": 2,
        "hooks": {"seen": seen or Seen()},
        "stages": {
            "a": {"task": {"model": first}},
            "b": {"task": {"model": second}, "optimizer": {"lr": 0}, **second_settings},
        },
    }


def train(first, second, **settings):
    seen = Seen()
    segue.train(two_stages(first, second, seen, **settings), out="run")
    return seen


PLAIN = {"type": square_layers}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (PLAIN, wrapped(compiled)),
        (wrapped(compiled), PLAIN),
        (PLAIN, wrapped(each_layer_wrapped)),
        (wrapped(each_layer_wrapped), wrapped(compiled)),
        (PLAIN, wrapped(with_lora)),
        (PLAIN, wrapped(with_lora, rank=4)),
        (PLAIN, wrapped(with_sample_gradients)),
        (wrapped(with_sample_gradients), wrapped(with_lora)),
        (PLAIN, wrapped(with_weight_norm)),
        (wrapped(with_orthogonal), wrapped(with_orthogonal, unused=1)),
    ],
)
def test_the_model_computes_what_it_did(first, second, capsys):
    seen = train(first, second)
    torch.testing.assert_close(seen.first["b"], seen.last["a"])
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_head_is_added(count, capsys):
    plain = PLAIN | {"count": count}
    seen = train(plain, wrapped(with_head, plain))
    torch.testing.assert_close(seen.models["b"][0](INPUTS), seen.last["a"])
    assert not any(torch.equal(seen.models["b"][1].weight, layer.weight) for layer in seen.models["a"])
    assert "warning" not in capsys.readouterr().err


def test_a_head_is_dropped(capsys):
    seen = train(wrapped(with_head), PLAIN)
    torch.testing.assert_close(seen.first["b"], seen.models["a"][0](INPUTS))
    assert "warning" not in capsys.readouterr().err


def test_a_sequential_of_the_models_children(capsys):
    seen = train({"type": named_layers}, wrapped(all_but_the_head, {"type": named_layers}))
    torch.testing.assert_close(seen.first["b"], seen.models["a"][:-1](INPUTS))
    assert "warning" not in capsys.readouterr().err


def test_the_spec_tells_two_layers_of_one_shape_apart():
    layer = {"type": "torch.nn.Linear", "in_features": 4, "out_features": 4}
    seen = train(layer, wrapped(with_head, layer))
    torch.testing.assert_close(seen.models["b"][0](INPUTS), seen.last["a"])


def test_the_optimizer_and_the_average_follow():
    config = two_stages(PLAIN, wrapped(compiled), seen := Seen(), keep_optimizer=True)
    config["average"] = {"method": {"type": "ema", "decay": 1 - 1e-9}}
    segue.train(config, out="run")
    assert [state["step"] for state in seen.optimizers["b"].state.values()] == [4] * 6
    torch.testing.assert_close(list(weights("run").values()), list(weights("run/stages/a").values()))


def test_spectral_norm_is_added():
    seen = train(PLAIN, wrapped(with_spectral_norm))
    trained = seen.models["a"][0].weight
    torch.testing.assert_close(
        seen.models["b"][0].weight, trained / torch.linalg.matrix_norm(trained, 2), atol=1e-2, rtol=0
    )


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (wrapped(with_lora), PLAIN, "lora_A"),
        (wrapped(with_weight_norm), PLAIN, "left behind"),
        (PLAIN, wrapped(with_pruning), "pruning mask"),
        (PLAIN, {"type": "mlp", "widths": [5]}, "starts untrained"),
    ],
)
def test_what_is_left_behind_is_named(first, second, words, capsys):
    train(first, second)
    assert any(words in line for line in capsys.readouterr().err.splitlines() if line.startswith("warning"))


def test_a_wrapper_that_carries_nothing_is_refused():
    assert "none of the weights from a" in refusal(two_stages(PLAIN, wrapped(renamed)))


def test_starting_afresh_is_no_loss(capsys):
    train(PLAIN, wrapped(renamed), start_from="scratch")
    assert "warning" not in capsys.readouterr().err
