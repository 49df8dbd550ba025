import pytest
import torch
from helpers import assert_close_weights, config, ids
from torch import nn
from torch.utils.data import TensorDataset

import segue


@pytest.fixture
def graphs(monkeypatch):
    found, real = [], torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=backend, **options))

    def backend(graph, inputs):
        found.append(graph)
        return graph

    return found


def chain():
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh())


@pytest.mark.parametrize("model", ["parts.Net", "test_compile.chain"])
def test_a_compiled_model_keeps_its_keys(graphs, model):
    segue.train(config(task__model=model), out="plain")
    segue.train(config(task__model=model, runtime__compile=True), out="compiled")
    assert graphs
    assert_close_weights("plain", "compiled")


def test_later_stages_are_compiled_too(graphs):
    stages = {f"by{size}": {"data": {"train": {"batch_size": size}}} for size in range(1, 11)}
    segue.train(config(runtime__compile=True, stages=stages, length=1, data__val=None), out="run")
    assert len(graphs) >= 10


def test_reid_trains_through_its_compiled_backbone(graphs):
    task = {"type": "reid", "backbone": {"type": "convnet", "widths": [2]}}
    data = TensorDataset(torch.rand(4, 1, 4, 4), torch.arange(4) % 2)
    segue.train(ids(data, 4, 1, task=task, runtime__compile=True), out="run")
    assert any("conv2d" in graph.code for graph in graphs)
