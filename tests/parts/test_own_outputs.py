"""What outputs and targets mean, on models whose answers are known."""

from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import refusal, weights
from own_code import by_hand, fitting, fixed, plane, warnings_of
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import segue


def passing_on(width, *after):
    layer = nn.Linear(width, width, bias=False)
    nn.init.eye_(layer.weight)
    return nn.Sequential(layer, *after)


def scored(model, inputs, targets, loss, val=None, task="classification", **changes):
    dataset = TensorDataset(inputs, targets)
    settings = fitting(model, dataset, 1, loss, task, optimizer__lr=0.0, **changes)
    settings["data"]["val"] = {"dataset": dataset, **(val or {})}
    return segue.train(settings, out="run")


def absolute_error(outputs, targets):
    return (outputs - targets).abs().mean()


def squeezing_error(outputs, targets):
    return (outputs.squeeze(1) - targets).abs().mean()


@pytest.mark.parametrize("loss", [nn.L1Loss(), functional.l1_loss, squeezing_error])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_column_of_outputs_is_matched_with_a_row_of_targets(loss, dtype):
    model = fixed(lambda: nn.Linear(3, 1))
    inputs, targets = plane().tensors
    assert not warnings_of(fitting(model, TensorDataset(inputs, targets[:, 0].to(dtype)), loss=loss))
    torch.testing.assert_close(weights("run"), dict(by_hand(model, plane(), loss=absolute_error).state_dict()))


def test_a_loss_of_ones_own_that_broadcasts_is_named_and_its_state_is_untouched():
    calls = []

    def counting(outputs, targets):
        calls.append(len(outputs))
        return absolute_error(outputs, targets)

    inputs, targets = plane().tensors
    said = warnings_of(fitting(nn.Linear(3, 1), TensorDataset(inputs, targets[:, 0]), loss=counting))
    assert "shapes (12, 1) and (12,) broadcast" in said and calls == [12] * 4


@pytest.mark.parametrize("width", [2, 3, 8])
def test_rows_of_any_width_are_matched(width):
    rows = torch.rand(6, width)
    result = scored(passing_on(width, nn.Unflatten(1, (1, width))), rows, rows, nn.MSELoss(), task="supervised")
    assert result.metrics["val/loss"] == 0


class Careless(segue.Task):
    def __init__(self, how: str):
        super().__init__()
        self.model, self.how = nn.Linear(3, 1), how

    def loss(self, batch, ctx):
        outputs, targets = self.model(batch[0]), batch[1]
        if self.how == "pairs":
            return (outputs - outputs.T).square().mean()
        return (
            absolute_error(outputs, targets[:, 0]) if self.how == "own" else functional.mse_loss(outputs, targets[:, 0])
        )


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(("how", "is_named"), [("own", True), ("torch", True), ("pairs", False)])
def test_a_broadcast_in_a_task_of_ones_own_is_named(how, is_named):
    settings = fitting(None, plane()) | {"task": {"type": "test_own_outputs.Careless", "how": how}}
    assert ("broadcast to (12, 12)" in warnings_of(settings)) == is_named


LOGITS = torch.tensor([[0.2], [0.4], [-3.0], [-0.1], [2.0], [0.6]])
YES = torch.tensor([1.0, 1, 0, 0, 1, 0])


def dice(probabilities, targets):
    return 1 - 2 * (probabilities * targets).sum() / (probabilities.sum() + targets.sum() + 1e-6)


@pytest.mark.parametrize(
    ("last", "loss", "meaning"),
    [
        (nn.Identity(), nn.BCEWithLogitsLoss(), "logits"),
        (nn.Sigmoid(), nn.BCELoss(), "probabilities"),
        (nn.Sigmoid(), nn.MSELoss(), "probabilities"),
        (nn.Sigmoid(), dice, "probabilities"),
        (nn.Sigmoid(), lambda p, y: functional.binary_cross_entropy(p.clamp(1e-7, 1 - 1e-7), y), "probabilities"),
    ],
)
def test_one_score_is_read_as_its_loss_reads_it(last, loss, meaning):
    val = {"batch_size": 2, "metrics": {"auroc": {"type": "auroc", "task": "binary"}}}
    result = scored(passing_on(1, last), LOGITS, YES.long(), loss, val)
    assert result["findings"] == {"outputs": meaning, "targets": "binary"}
    assert result.metrics["val/accuracy"] == pytest.approx(5 / 6)
    assert result.metrics["val/auroc"] == pytest.approx(roc_auc_score(YES, LOGITS))


def test_prediction_reads_the_outputs_as_training_found_them():
    model = {"type": "torch.nn.Sequential", "args": [{"type": "torch.nn.Linear", "in_features": 1, "out_features": 1}]}
    model["args"].append({"type": "torch.nn.Sigmoid"})
    segue.train(
        fitting(model, TensorDataset(LOGITS, YES), 1, {"type": "torch.nn.BCELoss"}, "classification"), out="run"
    )
    predictor = segue.load("run")
    assert predictor(LOGITS[0])[0]["scores"][1] == pytest.approx(predictor.model(LOGITS[0]).item())


class Guessing(segue.Task):
    def __init__(self):
        super().__init__()
        self.model = nn.Linear(1, 1)

    def loss(self, batch, ctx):
        return self.model.bias.sum()

    def evaluate(self, batch, ctx):
        return batch[0][:, 0], batch[1].long()


def test_torchmetrics_does_not_guess_anew_in_each_batch():
    dataset = TensorDataset(LOGITS, YES)
    val = {"dataset": dataset, "batch_size": 1, "metrics": {"auroc": {"type": "auroc", "task": "binary"}}}
    result = segue.train(fitting(None, dataset, data__val=val) | {"task": Guessing()}, out="run")
    assert result.metrics["val/auroc"] == pytest.approx(roc_auc_score(YES, LOGITS))


SCORES = torch.tensor([[3.0, -1, -2], [-1, 2, 1], [1, -1, -1], [-2, -1, -3]])


@pytest.mark.parametrize(
    ("targets", "loss", "accuracy"),
    [
        ([[1, 0, 0], [0, 1, 1], [1, 0, 1], [0, 0, 0]], nn.BCEWithLogitsLoss(), 11 / 12),
        ([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 0]], nn.BCEWithLogitsLoss(), 3 / 4),
        ([[0.8, 0.1, 0.1], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4], [0, 1, 0]], None, 3 / 4),
        ([[0], [1], [2], [1]], None, 3 / 4),
    ],
    ids=["multi-hot", "one-hot", "soft", "column"],
)
def test_rows_of_targets(targets, loss, accuracy):
    result = scored(passing_on(3), SCORES, torch.tensor(targets), loss, {"batch_size": 1})
    assert result.metrics["val/accuracy"] == pytest.approx(accuracy)


def test_a_label_out_of_range_is_refused_before_any_step_ends():
    labels = torch.tensor([0, 1, 2] * 4)
    labels[-1] = 5
    dataset = TensorDataset(plane().tensors[0], labels)
    said = refusal(fitting(nn.Linear(3, 3), dataset, task="classification", data__train__batch_size=4))
    assert "data.train: sample 11: a target is the class 5" in said and not Path("run").exists()


class CountingFromOne(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs, label - 1


def test_labels_that_the_dataset_renumbers_are_not_refused():
    dataset = CountingFromOne(plane().tensors[0], torch.tensor([1, 2, 3] * 4))
    assert not warnings_of(fitting(nn.Linear(3, 3), dataset, task="classification"))


def test_a_head_of_the_wrong_size_is_named():
    dataset = TensorDataset(plane().tensors[0], torch.arange(12) % 2)
    assert "1,000 scores" in warnings_of(fitting(nn.Linear(3, 1000), dataset, task="classification"))
    assert "one score" in refusal(fitting(nn.Linear(3, 1), dataset, task="classification"), out="one")


Heads = namedtuple("Heads", "logits early")


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.early = nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, inputs):
        return Heads(self.main(inputs), self.early(inputs)) if self.training else self.main(inputs)


def test_an_auxiliary_head_trains_or_is_named():
    model, dataset = fixed(TwoHeads), TensorDataset(plane().tensors[0], torch.arange(12) % 2)
    assert "'early' is in no loss" in warnings_of(fitting(model, dataset, task="classification"), "unweighted")
    assert not warnings_of(fitting(model, dataset, task="classification", task__auxiliary_weight=0.3))

    def both(outputs, targets):
        return functional.cross_entropy(outputs[0], targets) + 0.3 * functional.cross_entropy(outputs[1], targets)

    torch.testing.assert_close(weights("run"), dict(by_hand(model, dataset, loss=both).state_dict()))
    assert not warnings_of(fitting(model, dataset, loss=both, task="classification"), "own")
    torch.testing.assert_close(weights("own"), weights("run"))


@pytest.mark.parametrize("nested", [False, True])
def test_a_hugging_face_classifier_gets_its_mask(nested):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    settings = transformers.BertConfig(**sizes, initializer_range=1.0, intermediate_size=8)
    model = fixed(lambda: transformers.BertForSequenceClassification(settings)).eval()
    texts = [torch.tensor([1, 2]), torch.tensor([3, 4, 5, 6, 7, 8])]
    encoded = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in texts]
    samples = [(fields, 1) if nested else fields | {"label": 1, "weight": 2.0} for fields in encoded]
    run = fitting(model, samples, 1, task="classification", optimizer__lr=0.0, data__train__collate="pad")
    result = segue.train(run | {"data": run["data"] | {"val": {"dataset": samples, "collate": "pad"}}}, out="run")
    alone = torch.cat([model(ids[None]).logits for ids in texts])
    assert result.metrics["val/loss"] == pytest.approx(
        functional.cross_entropy(alone, torch.tensor([1, 1])).item(), 1e-4
    )
    assert nested or "field 'weight' is not used" in " ".join(result.warnings)


def test_padded_targets_that_count_as_a_class_are_named():
    samples = [(torch.ones(3, length), torch.ones(length, dtype=torch.long)) for length in (2, 5)]
    tagging = fitting(nn.Conv1d(3, 2, 1), samples, 1, task="classification", data__train__collate="pad")
    assert "padded with 0" in warnings_of(tagging)
    tagging["data"]["train"]["collate"] = {"type": "pad", "values": {1: -100}}
    assert not warnings_of(tagging, "ignored")


@pytest.mark.parametrize(
    ("mode", "values", "accuracy"), [("P", [1, 2, 255], 0.5), ("L", [1, 2, 255], 0.5), ("L", [0, 255, 255], 2 / 3)]
)
def test_masks_as_pictures_keep_their_classes(mode, values, accuracy):
    mask = Image.frombytes(mode, (3, 1), bytes(values))
    always_one = nn.Conv2d(3, 3, 1)
    always_one.load_state_dict({"weight": torch.zeros(3, 3, 1, 1), "bias": torch.tensor([0.0, 1, 0])})
    samples = [(Image.new("RGB", (3, 1)), mask)]
    settings = fitting(always_one, samples, 1, task="segmentation", optimizer__lr=0.0, data__val={"dataset": samples})
    assert segue.train(settings, out="run").metrics["val/accuracy"] == pytest.approx(accuracy)


def test_segmentation_with_one_channel():
    truth = torch.tensor([[[1, 1, 0, 0]]])
    scores = torch.tensor([[[[2.0, -1, -1, -1]]]])
    model = nn.Conv2d(1, 1, 1, bias=False)
    nn.init.ones_(model.weight)
    result = scored(model, scores, truth, nn.BCEWithLogitsLoss(), task="segmentation")
    assert result.metrics["val/miou"] == pytest.approx((1 / 2 + 2 / 3) / 2) and result.metrics["val/accuracy"] == 0.75


def spread(outputs, targets):
    return -outputs.var()


@pytest.mark.parametrize(
    ("loss", "is_named"), [(spread, True), (nn.MSELoss(), False), (nn.MSELoss(reduction="sum"), False)]
)
def test_a_loss_that_depends_on_the_cut_of_the_batch_is_named(loss, is_named):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1))
    settings = fitting(model, plane(), 1, loss, data__train__micro_batch_size=6)
    assert ("compares samples" in warnings_of(settings)) == is_named


def test_python_floats_keep_their_precision_for_a_model_of_doubles():
    model = fixed(lambda: nn.Linear(3, 1).double())
    inputs = plane().tensors[0].double()
    targets = torch.tensor(np.random.default_rng(0).random((12, 1)))
    segue.train(fitting(model, list(zip(inputs, targets[:, 0].tolist(), strict=True))), out="run")
    wanted = dict(by_hand(model, TensorDataset(inputs, targets)).state_dict())
    torch.testing.assert_close(weights("run"), wanted, rtol=1e-12, atol=1e-12)


def test_check_shows_what_was_found_and_train_finds_what_check_does(cli):
    assert (
        "main found classes: 10, ignore_index: -100, targets: classes, outputs: logits." in cli("check", "digits").out
    )
    dataset = TensorDataset(plane(13).tensors[0], torch.arange(13) % 3)
    lone = fitting(nn.BatchNorm1d(3), dataset, "1 epoch", task="classification", data__train__batch_size=4)
    assert "drop_last" in refusal(lone)
    assert "trying one step of main failed" in refusal(fitting(nn.Linear(5, 1), plane()))
