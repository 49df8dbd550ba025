import math
from functools import partial

import pytest
import torch
from helpers import config, lines, problems, refusal, write
from torch import nn

import segue
from segue._utils.randomness import reseed
from segue.config import catalog
from segue.config.building import Builder
from segue.config.loading import load
from segue.jobs.language.task import LanguageModel, perplexity
from segue.jobs.vision.segmentation.iou import MeanIoU
from segue.lifelong.methods.importance import grown_to
from segue.parts.supervised import Supervised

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


class Patches(nn.Module):
    def __init__(self, input_shape, layers, channels: int = 5):
        super().__init__()
        self.block, self.output_specs = layers.block(input_shape[0], channels), {0: segue.Feature(channels, 1)}

    def forward(self, images):
        return {0: self.block(images)}


def composed(backbone, shape=IMAGE, head="classification", **more):
    head = {"type": head, **({} if head == "embedding" else {"num_classes": 3})}
    model = {"type": "composed", "input_shape": shape, "backbone": backbone, "head": head, **more}
    return Builder(0, reseed).build(load(config(task__model=model)).stages[0].settings.task).model


def test_every_built_in_backbone_is_tried():
    assert {each if isinstance(each, str) else each["type"] for each, _ in BACKBONES} == set(
        catalog.BUILT_IN["backbone"]
    )


@pytest.mark.parametrize("decoder", [None, *catalog.BUILT_IN["decoder"]])
@pytest.mark.parametrize(("backbone", "shape"), [*BACKBONES, ("test_models.Patches", [2, 9, 9])])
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


def test_miou_is_over_the_whole_split_and_ignores():
    metric = MeanIoU(255)
    for guesses, truth in (([0, 0, 1], [0, 1, 1]), ([1, 2, 0], [1, 255, 0])):
        metric.update(torch.eye(4)[guesses].T[None], torch.tensor([truth]))
    assert metric.compute() == pytest.approx((2 / 3 + 2 / 3) / 2)


@pytest.mark.parametrize(
    ("recipe", "overrides", "metric", "least"),
    [
        ("segmentation", ["length=60", "data.train.dataset.size=24", "data.val.dataset.size=24"], "val/miou", 0.35),
        ("video", ["length=80"], "val/accuracy", 0.8),
    ],
)
def test_recipes_on_generated_data_learn(recipe, overrides, metric, least):
    assert segue.train(recipe, overrides).metrics[metric] > least


def tiny_gpt(folder="gpt"):
    import tokenizers
    import transformers

    words = {word: number for number, word in enumerate(["?", "a", "b", "c", "d"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"vocab_size": 5, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.save_pretrained(folder)
    return model.eval()


def test_the_language_model_counts_real_tokens_as_transformers_does():
    task = LanguageModel(tiny_gpt())
    batch = {"input_ids": torch.tensor([[1, 2, 3, 4], [4, 3, 0, 0]])}
    batch["attention_mask"] = (batch["input_ids"] != 0).long()
    theirs = task.model(**batch, labels=batch["input_ids"].where(batch["attention_mask"] == 1, -100)).loss.item()
    assert task.count(batch) == 4 and task.loss(batch, None).item() == pytest.approx(theirs)
    assert perplexity(*task.evaluate(batch, None).outputs) == pytest.approx(math.exp(theirs))


def test_the_language_model_recipe_learns_and_continues_a_text(monkeypatch):
    tiny_gpt()
    write("input.txt", "\ufeff" + "a b c d\r\n" * 500)
    monkeypatch.setenv("DATA", ".")
    changes = ["task.model.name=gpt", "data.train.dataset.length=7", "optimizer.lr=0.02", "evaluate.every=30"]
    segue.train("shakespeare", changes, out="run")
    assert lines("run", "val/perplexity")[-1] < 1.5
    predictor = segue.load("run", "predictor={type: continuation, tokens: 3}")
    assert predictor(write("prompt.txt", "a b")) == [{"file": "prompt.txt", "text": "c d a"}]


@pytest.mark.parametrize(("own", "task_level", "ignored"), [(-100, None, 255), (7, None, 7), (-100, 0, 0)])
def test_ignored_pixels_count_in_no_loss_and_reach_metrics_as_stated(own, task_level, ignored):
    task = segue.lookup("task", "segmentation")(
        nn.Identity(), {"ce": nn.CrossEntropyLoss(ignore_index=own)}, task_level
    )
    batch = torch.zeros(1, 2, 1, 3), torch.tensor([[[1, ignored, -100]]])
    scored = task.evaluate(batch, None)
    assert task.count(batch) == {"ce": 1} and scored.losses["ce"].item() == pytest.approx(math.log(2))
    assert scored.outputs[1].tolist() == [[[1, ignored, ignored]]]


def test_bound_class_weights_and_remembered_weights_follow_the_device():
    task = Supervised(nn.Linear(2, 3), {"ce": partial(nn.functional.cross_entropy, weight=torch.ones(3))}).to("meta")
    task.loss((torch.ones(4, 2, device="meta"), torch.ones(4, dtype=torch.long, device="meta")), None)
    assert (
        task.terms["ce"].keywords["weight"].is_meta
        and grown_to({"bias": task.model.bias}, {"bias": torch.ones(3)})["bias"].is_meta
    )


def test_a_deterministic_loss_over_pixels_takes_rows_off_the_cpu(monkeypatch):
    scores, masks = torch.randn(2, 3, 4, 5, requires_grad=True), torch.randint(3, (2, 4, 5))
    loss = nn.CrossEntropyLoss(ignore_index=1)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    found = Supervised(nn.Identity(), {"ce": loss}).compare(scores, masks)["ce"]
    assert "NllLossBackward" in found.grad_fn.name()
    torch.testing.assert_close(found, loss(scores, masks))
