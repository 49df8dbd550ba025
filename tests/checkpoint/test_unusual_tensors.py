"""Tensors that are not finite, real, dense, of one size or in fp32, through averages, checkpoints and exports."""

import shutil

import pytest
import torch
from helpers import assert_same_bits, in_process, weights
from own_code import by_hand, fitting, fixed, odd, plane, stopped_and_resumed
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.data import TensorDataset

import segue
from segue.checkpoint.weights import read_weights

EMA = {"method": {"type": "ema", "decay": 0.5}}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_odd_tensors_are_averaged_resumed_and_loaded(capsys):
    def settings():
        return fitting({"type": "own_code.odd"}, plane(), 4, "mse", average=EMA)

    segue.train(settings(), out="straight")
    stopped_and_resumed(settings, 2)
    assert_same_bits("straight", "resumed")

    model, average = odd(), torch.zeros(3, dtype=torch.complex128)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(plane().tensors[0]), plane().tensors[1]).backward()
        optimizer.step()
        average = (average + model.wave.detach()) / 2
    exported = in_process(capsys, "export", "straight", "--out", "exported.safetensors")[0]["file"]
    for state in (
        read_weights("straight/model.safetensors"),
        read_weights(exported),
        segue.load("straight").model.state_dict(),
    ):
        torch.testing.assert_close(state["wave"], average)
        for key in ("blocked", "graph", "rows", "history", "first_mean"):
            torch.testing.assert_close(state[key], model.get_buffer(key))


@pytest.mark.parametrize("normalise", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_an_averaged_spectral_norm_still_normalises(normalise):
    def make():
        return nn.Sequential(normalise(nn.Linear(3, 16)), nn.Linear(16, 1))

    settings = fitting(None, plane(), 30, average={"method": {"type": "ema", "decay": 0.95}}, optimizer__lr=0.03)
    model = settings["task"]["model"] = fixed(make)
    segue.train(settings, out="run")
    matrix = model.eval()[0](torch.eye(3)) - model[0].bias
    assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("clipping", "clip"),
    [
        ({"type": "clip_norm", "max_norm": 0.3}, lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.3)),
        ({"type": "clip_value", "max_value": 0.3}, lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.3)),
    ],
)
def test_sparse_gradients_are_clipped_as_dense_ones(clipping, clip):
    lookups = TensorDataset(torch.arange(12) % 3, torch.full((12, 1), 4.0))
    sparse, dense = (fixed(lambda kind=kind: nn.Embedding(5, 1, sparse=kind)) for kind in (True, False))
    segue.train(fitting(sparse, lookups, gradient_transforms=[clipping]), out="run")
    torch.testing.assert_close(weights("run"), dict(by_hand(dense, lookups, before_step=clip).state_dict()))


def test_sparse_samples_are_stacked():
    model = fixed(lambda: nn.Linear(3, 1))
    segue.train(fitting(model, [(inputs.to_sparse(), target) for inputs, target in plane()]), out="run")
    torch.testing.assert_close(weights("run"), dict(by_hand(model, plane()).state_dict()))


def test_weights_of_16_bits_train_in_the_runs_precision():
    half = fixed(lambda: nn.Linear(3, 1).bfloat16())
    rounded = TensorDataset(plane().tensors[0].bfloat16(), plane().tensors[1])
    assert not segue.train(fitting(half, rounded), out="run").warnings
    wanted = by_hand(half.float(), TensorDataset(rounded.tensors[0].float(), rounded.tensors[1]))
    torch.testing.assert_close(weights("run"), dict(wanted.state_dict()))
    assert (
        "round to nothing"
        in segue.train(fitting(half.bfloat16(), plane(), runtime={"precision": "bf16"}), out="bf16").warnings[0]
    )


class Beside(segue.Task):
    def __init__(self):
        super().__init__()
        self.model, self.scale = nn.Linear(3, 1), nn.Linear(1, 1)

    def loss(self, batch, ctx):
        return (self.scale(self.model(batch[0])) - batch[1]).square().mean()


def test_what_trains_beside_the_model_can_be_had_without_a_checkpoint(capsys):
    segue.train(fitting(None, plane()) | {"task": "test_unusual_tensors.Beside"}, out="run")
    assert "outside the task's `model` (scale)" in capsys.readouterr().err
    trained = segue.load("run").task.state_dict()
    shutil.rmtree("run/stages/main/checkpoints")
    assert read_weights("run/task.safetensors").keys() == {"scale.weight", "scale.bias"}
    torch.testing.assert_close(segue.load("run").task.state_dict(), trained)
