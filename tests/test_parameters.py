import math
from pathlib import Path

import parts
import pytest
import torch
from helpers import assert_same_bits, config, lines, refusal, scripted, stop_at, weights
from safetensors.torch import load_file, save_file
from torch import nn

import segue
from segue._utils.patterns import select


class Groups:
    watches_only = True

    def on_step_end(self, ctx):
        names = {id(each): name.removeprefix("model.") for name, each in ctx.task.named_parameters()}
        groups = [group for optimizer in ctx.optimizers.values() for group in optimizer.param_groups]
        parts.EVENTS.append({names[id(each)]: dict(group) for group in groups for each in group["params"]})


def settings_at(step, key, **changes):
    parts.EVENTS.clear()
    segue.train(config(**{"length": 2, "hooks": {"groups": Groups}, **changes}), new=True)
    return {name: group[key] for name, group in parts.EVENTS[step - 1].items()}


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


def test_group_rules_combine():
    rules = {"slow": {"match": "model.backbone", "lr_scale": 0.1}, "plain": {"match": "kind:bias", "decay_scale": 0}}
    changes = {"param_groups": rules, "optimizer": {"type": "adamw", "lr": 1, "weight_decay": 0.5}}
    rates, decays = settings_at(1, "lr", **changes), settings_at(1, "weight_decay", **changes)
    assert {name: (rates[name], decays[name]) for name in rates} == {
        "head.weight": (1, 0.5), "head.bias": (1, 0), "backbone.0.0.weight": (0.1, 0.5), "backbone.0.0.bias": (0.1, 0),
    }  # fmt: skip


def test_layer_decay():
    decay = {"rate": 0.5, "layers": ["model.backbone.0.*"]}
    rates = settings_at(1, "lr", task__model__norm=True, layer_decay=decay)
    assert [rates[f"{name}.weight"] for name in ("backbone.0.0", "backbone.0.1", "head")] == [0.025, 0.05, 0.1]


class OwnGroups(parts.Net):
    def param_groups(self):
        return [{"params": self.head.parameters(), "lr_scale": 3, "momentum": 0.5}]


def test_the_models_own_groups():
    assert settings_at(1, "momentum", task__model=OwnGroups)["head.bias"] == 0.5
    assert settings_at(1, "lr", task__model=OwnGroups)["head.bias"] == pytest.approx(0.3)


def test_schedules_drive_momentum_decay_and_one_group():
    changes = {
        "optimizer": {"type": "adamw", "lr": 1, "weight_decay": 0.5},
        "schedules": {"momentum": "linear", "weight_decay": {"type": "linear", "end": 3}},
        "param_groups": {"head": {"match": "model.head", "schedule": "linear"}},
    }
    assert settings_at(2, "betas", **changes)["head.bias"] == (0.45, 0.999)
    assert settings_at(2, "weight_decay", **changes)["head.bias"] == 1
    assert sorted(settings_at(2, "lr", **changes).values()) == [0.5, 0.5, 1, 1]


def test_two_optimizers_take_one_batch_per_step():
    matrices = {"matrices": {"optimizer": {"type": "muon", "lr": 0.02}, "parameters": "kind:matrix"}}
    settings = config(
        optimizer="adamw", optimizers=matrices, length="10 steps", data__val=None, data__train__batch_size=1
    )
    segue.train(settings, out="straight")
    assert len(parts.LOADED) == 10
    stop_at(settings, "run", 4)
    segue.train(settings, out="run")
    assert_same_bits("straight", "run")
    assert "none of them has model.backbone.0.0.bias" in refusal(settings, "optimizer=null", out="other")


GAN = {
    "task": "parts.Gan",
    "optimizer": None,
    "data__val": None,
    "optimizers": {
        name: {"optimizer": {"type": "sgd", "lr": 0.1}, "parameters": part}
        for name, part in (("critic", "critic"), ("generator", "model"))
    },
    "phases": {"critic": {}, "generator": {"every": 2}},
}


def test_phases_match_a_hand_written_gan():
    task, twin, data = parts.Gan(), parts.Gan(), parts.Points(6)
    twin.load_state_dict(task.state_dict())
    segue.train(config(**GAN | {"task": task}, length=3, data__train__dataset__size=6), out="run")
    assert parts.EVENTS == [(0, "critic"), (0, "generator"), (1, "critic"), (2, "critic"), (2, "generator")]
    for step, phase in list(parts.EVENTS):
        twin.zero_grad()
        twin.loss([data.x], type("Context", (), {"step": step, "phase": phase})).backward()
        torch.optim.SGD((twin.critic if phase == "critic" else twin.model).parameters(), 0.1).step()
    torch.testing.assert_close(task.state_dict(), twin.state_dict())
    assert {"train/loss/critic", "train/loss/generator"} <= lines("run")[0].keys()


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


def test_pretrained_weights(capsys):
    source = parts.Net(num_classes=5).state_dict()
    torch.save({"state_dict": {f"module.{key}": value for key, value in source.items()}}, "net.pt")
    settings = config(optimizer__lr=0, pretrained={"source": "net.pt", "rename": {"module.": ""}})
    assert "head.weight has the shape (5, 8), not (3, 8)" in refusal(settings)
    segue.train(settings, ["pretrained.may_differ=[head]"], out="run")
    assert "Loaded 2 of 4 tensors from net.pt into model. Not loaded: head." in capsys.readouterr().err
    save_file(weights("run"), "net.safetensors")
    for number, again in enumerate(("run", "run:main:8", "net.safetensors")):
        segue.train(config(optimizer__lr=0, seed=1, pretrained=again), out=f"from-{number}")
        assert_same_bits("run", f"from-{number}", ["model.safetensors"])
    assert torch.equal(weights("run")["backbone.0.0.weight"], source["backbone.0.0.weight"])


def test_a_pickled_object_is_never_loaded():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung"),)

    torch.save({"weight": Trap()}, "trap.pt")
    assert "never unpickles" in refusal(config(pretrained="trap.pt")) and not Path("sprung").exists()


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_direct_fused_step_is_torchs_to_the_bit(kind):
    from segue.optim.fused import try_fused_step

    def train(direct):
        torch.manual_seed(0)
        model, taken = parts.Net(), []
        groups = [{"params": model.head.parameters(), "maximize": True}, {"params": model.backbone.parameters()}]
        optimizer = kind(groups, lr=0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.3, fused=True)
        for step in range(5):
            optimizer.zero_grad()
            model(torch.randn(3, 4)).square().sum().backward()
            if step == 2:
                model.head.bias.grad = None
            if step == 4:
                optimizer.register_step_post_hook(lambda *_: None)
            taken.append(direct and try_fused_step(optimizer))
            taken[-1] or optimizer.step()
        return model.state_dict(), taken

    (own, taken), (torchs, _) = train(True), train(False)
    assert taken == [False, True, False, True, False]
    torch.testing.assert_close(own, torchs, rtol=0, atol=0)
