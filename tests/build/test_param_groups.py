import parts
import pytest
from setups import settings_at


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
