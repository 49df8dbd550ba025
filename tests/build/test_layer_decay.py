"""Layer decay against timm's, and the warning about what comes before the layers."""

import pytest
import torch
from timm.models.vision_transformer import VisionTransformer
from timm.optim import param_groups_layer_decay
from torch.utils.data import TensorDataset

import segue

STEM = ["model.cls_token", "model.pos_embed", "model.patch_embed"]


class Rates:
    def on_step_end(self, ctx):
        self.groups = ctx.optimizers["main"].param_groups


def train(layers, **settings):
    """The model, and its optimizer's groups."""
    model = VisionTransformer(img_size=4, patch_size=2, num_classes=2, embed_dim=4, depth=2, num_heads=1)
    model.unused_scale = torch.nn.Parameter(torch.ones(1))
    rates = Rates()
    config = {
        "task": {"type": "classification", "model": model},
        "data": {"train": {"dataset": TensorDataset(torch.rand(2, 3, 4, 4), torch.arange(2)), "batch_size": 2}},
        "optimizer": {"type": "sgd", "lr": 1.0},
        "layer_decay": {"rate": 0.5, "layers": layers},
        "hooks": {"rates": rates},
        "length": 2,
    }
    segue.train(config | settings, out="run")
    return model, rates.groups


def by_parameter(groups, key):
    return {id(parameter): group[key] for group in groups for parameter in group["params"]}


def test_timms_rates(capsys):
    model, groups = train([STEM, "model.blocks.0", ["model.blocks.1", "model.norm"]])
    assert by_parameter(groups, "lr") == by_parameter(param_groups_layer_decay(model, layer_decay=0.5), "lr_scale")
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("runtime", [{}, {"recompute": ["model.blocks.*"]}])
def test_what_comes_before_the_layers_is_named(runtime, capsys):
    model, _ = train(["model.patch_embed", "model.blocks.*"], runtime=runtime)
    assert "is in none: model.cls_token, model.pos_embed. Add" in capsys.readouterr().err
    assert not any(module._forward_hooks for module in model.modules())


def test_a_rule_for_the_rate_settles_it(capsys):
    train("model.blocks.*", param_groups={"stem": {"match": STEM, "lr_scale": 1}})
    assert "warning" not in capsys.readouterr().err
