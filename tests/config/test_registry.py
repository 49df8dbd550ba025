import sys
from dataclasses import dataclass

import pytest
import torch
from helpers import config, problems, write
from parts import Net

import segue
from segue.config import catalog, registry
from segue.config.loading import load
from segue.parts.classification import Classification


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {kind: {} for kind in catalog.KINDS})


def test_nested_keys_and_aliases():
    assert segue.register("model", "nets/small", aliases=["tiny"])(Net) is Net
    assert segue.lookup("model", "nets/small") is segue.lookup("model", "tiny") is Net


@pytest.mark.parametrize("key", ["functions/f", "functions/f/sub", "functions", "a//b"])
def test_clashing_keys(key):
    segue.register("function", "functions/f")(abs)
    with pytest.raises(KeyError):
        segue.register("function", key)(len)


def test_a_miss_gives_the_nearest_names():
    with pytest.raises(LookupError, match="Did you mean 'convnet'"):
        segue.lookup("model", "convnte")
    with pytest.raises(LookupError, match="Did you mean 'model'"):
        segue.register("modle", "x")


def test_a_users_name_wins_over_a_built_in():
    segue.register("model", "mlp")(Net)
    assert segue.lookup("model", "mlp") is Net


@dataclass
class WideConfig:
    width: int = 3


@pytest.mark.parametrize("task", [WideConfig(5), {"type": "test_registry.WideConfig", "width": 5}])
def test_dispatch_on_a_config_class(task):
    segue.register("task", WideConfig)(lambda settings: Classification(Net(settings.width)))
    segue.train(config(task=task), out="run")
    assert "width: 5" in (segue.train(config(task=task), out="run").out / "config.yaml").read_text()


def test_entry_points(tmp_path, monkeypatch):
    write("site/plugin-1.0.dist-info/METADATA", "Name: plugin\nVersion: 1.0\n")
    write("site/plugin-1.0.dist-info/entry_points.txt", "[segue.model]\nplugged/net = plugin_nets:Net\n")
    write("site/plugin_nets.py", "from parts import Net")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert "plugged/net" in registry.names("model") and "plugin_nets" not in sys.modules
    assert segue.lookup("model", "plugged/net") is Net


def test_experiments_are_functions():
    segue.register("experiment", "mine")(lambda: config(length=2))
    assert segue.train("mine")["step"] == 2
    assert load(write("child.yaml", "_base_: mine\nlength: 3")).resolved()["optimizer"]["type"] == "sgd"


@pytest.mark.parametrize(
    ("kind", "name", "expected"),
    [
        ("optimizer", "adamw", "AdamW"),
        ("loss", "mse", "MSELoss"),
        ("loss", "bce_with_logits", "BCEWithLogitsLoss"),
        ("loss", "torch.nn.L1Loss", "L1Loss"),
        ("transform", "RandomHorizontalFlip", "RandomHorizontalFlip"),
        ("model", "resnet18", "resnet18"),
        ("dataset", "cifar10", "CIFAR10"),
        ("metric", "f1_score", "F1Score"),
        ("metric", "multiclass_recall", "MulticlassRecall"),
    ],
)
def test_libraries_by_name(kind, name, expected):
    assert segue.lookup(kind, name).__name__ == expected


@pytest.mark.parametrize("kind", catalog.KINDS)
def test_every_kind_has_documented_built_ins(kind):
    factories = [segue.lookup(kind, name) for name in catalog.BUILT_IN[kind]]
    assert (factories or registry.library(kind)) and all(factory.__doc__ for factory in factories)


def test_each_config_gets_the_module_beside_it():
    for folder, layer in (("one", "Tanh"), ("two", "ReLU"), ("one", "Tanh")):
        code = f"import segue, torch\n@segue.register('model', 'beside')\nclass Beside(torch.nn.{layer}): pass"
        write(f"{folder}/neighbour.py", code)
        path = write(f"{folder}/c.json", config(imports=["neighbour"], task__model="beside"))
        assert issubclass(load(path).stages[0].settings.task.arguments["model"].factory, getattr(torch.nn, layer))


def test_a_name_of_another_kind():
    assert "'cosine' is a schedule, but a model is expected" in problems(config(task__model="cosine"))
