import math
from typing import Annotated, Any

import pytest
import torch
from helpers import config, problems, refusal
from torch import nn

import segue
from segue._utils.randomness import reseed
from segue.config import catalog
from segue.config.building import Builder
from segue.config.loading import load

IMAGE, CLIP = [3, 64, 64], [3, 4, 16, 16]
BACKBONES = [
    ("convnet", IMAGE),
    ("convnet", CLIP),
    ({"type": "resnet", "depth": 10, "width": 8, "last_stride": 1}, IMAGE),
    ({"type": "resnet", "depth": 50, "width": 4, "stem": "small"}, [1, 32, 32]),
    ({"type": "timm", "name": "test_resnet"}, IMAGE),
    ({"type": "timm", "name": "test_vit"}, IMAGE),
    ({"type": "timm", "name": "swin_tiny_patch4_window7_224", "options": {"embed_dim": 24, "depths": [1] * 4}}, IMAGE),
    ({"type": "torchvision", "name": "mobilenet_v3_small"}, IMAGE),
    ({"type": "torchvision", "name": "shufflenet_v2_x0_5"}, [1, 64, 64]),
]


def composed(backbone, shape=IMAGE, head="classification", **more):
    head = {"type": head, **({} if head == "embedding" else {"num_classes": 3})}
    model = {"type": "composed", "input_shape": shape, "backbone": backbone, "head": head, **more}
    return Builder(0, reseed).build(load(config(task__model=model)).stages[0].settings.task).model


def test_every_built_in_backbone_is_tried():
    assert {each if isinstance(each, str) else each["type"] for each, _ in BACKBONES} == set(
        catalog.BUILT_IN["backbone"]
    )


@pytest.mark.parametrize("decoder", [None, *catalog.BUILT_IN["decoder"]])
@pytest.mark.parametrize(("backbone", "shape"), [*BACKBONES, ("parts.Patches", [2, 9, 9])])
def test_each_part_gives_what_it_declares(backbone, shape, decoder):
    model, inputs = composed(backbone, shape, "segmentation", decoder=decoder), torch.rand(2, *shape)
    maps = inputs
    for part in filter(None, (model.backbone, model.decoder)):
        maps = part(maps)
        assert maps.keys() == part.output_specs.keys()
        for level, spec in part.output_specs.items():
            assert (maps[level].shape[1], maps[level].shape[-1]) == (spec.channels, math.ceil(shape[-1] / spec.stride))
    scores = model(inputs)
    assert scores.shape == (2, 3, *shape[1:]) and scores.requires_grad


def test_the_other_heads():
    assert composed("convnet", CLIP, decoder="fpn")(torch.rand(2, *CLIP)).shape == (2, 3)
    assert composed("convnet", head="embedding")(torch.rand(2, *IMAGE)).norm(dim=1).tolist() == pytest.approx([1, 1])


def test_the_norm_and_activation_reach_every_part():
    model = composed("resnet", head="segmentation", decoder="fpn", norm="group", activation="silu")
    kinds = {type(module) for module in model.modules()}
    assert {nn.GroupNorm, nn.SiLU} <= kinds and not {nn.BatchNorm2d, nn.ReLU} & kinds


def test_the_resnet_is_torchvisions():
    from torchvision.models import resnet18

    own, theirs, images = composed("resnet").backbone.eval(), resnet18().eval(), torch.rand(2, *IMAGE)
    theirs.fc = nn.Identity()
    own.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(own(images)[5].mean((2, 3)), theirs(images))


def test_mistakes_in_parts():
    model = {"type": "composed", "head": "classification"}
    assert "passed to resnet by Segue" in problems(
        config(task__model=model | {"backbone": {"type": "resnet", "layers": 1}})
    )
    assert "'fpn' is a decoder" in problems(config(task__model=model | {"backbone": "fpn"}))
    unknown = {"_base_": "digits", "task": {"model": model | {"backbone": {"type": "timm", "name": "resnet8"}}}}
    assert "task.model.backbone: building timm failed: timm has no model 'resnet8'. Did you" in refusal(unknown)


@pytest.mark.parametrize(
    ("recipe", "overrides", "metric", "least"),
    [
        ("segmentation", ["length=60", "data.train.dataset.size=24", "data.val.dataset.size=24"], "val/miou", 0.35),
        ("video", ["length=80"], "val/accuracy", 0.8),
    ],
)
def test_recipes_on_generated_data_learn(recipe, overrides, metric, least):
    assert segue.train(recipe, overrides).metrics[metric] > least


class OnAnyBackbone(nn.Module):
    def __init__(self, backbone: Annotated[Any, segue.Component("backbone")], input_shape, num_classes):
        super().__init__()
        self.backbone = segue.make_part(backbone, input_shape=input_shape, layers=segue.Layers())
        self.level = max(self.backbone.output_specs)
        self.head = nn.Linear(self.backbone.output_specs[self.level].channels, num_classes)

    def forward(self, images):
        return self.head(self.backbone(images)[self.level].mean((2, 3)))


def test_a_model_of_ones_own_takes_a_registered_backbone():
    model = "task.model={type: test_models.OnAnyBackbone, backbone: {type: convnet, widths: [4]}}"
    assert segue.train("digits", [model, "length=1"]).status == "finished"
