import parts
import pytest
import torch
from helpers import assert_close_weights, config, ids, lines
from torch import nn
from torch.utils.data import TensorDataset

import segue


def test_uneven_micro_batches_give_the_mean_over_samples():
    data = TensorDataset(torch.tensor([0, 0, 0, 4]))
    settings = ids([row for (row,) in data], 4, 1, data__train__micro_batch_size=3, data__train__shuffle=False)
    segue.train(settings, out="run")
    assert parts.SEEN == [(1, [0, 0, 0]), (1, [4])] and lines("run", "train/loss") == [1.0]


def test_a_window_is_one_step_with_one_rate():
    changes = {
        "data__train__micro_batch_size": 1,
        "schedule": "linear",
        "log__every": 1,
        "optimizer": {"type": "sgd", "lr": 1},
    }
    segue.train(ids({"type": "parts.Ids", "size": 16}, 4, "1 epoch", **changes), out="run")
    assert len(parts.SEEN) == 16 and lines("run", "lr") == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    "loss",
    [
        "cross_entropy",
        {"type": "cross_entropy", "weight": [1, 5, 0.5]},
        {"type": "cross_entropy", "ignore_index": 1},
        {"type": "cross_entropy", "reduction": "sum"},
        {"type": "torch.nn.functional.cross_entropy", "ignore_index": 0},
    ],
)
@pytest.mark.parametrize("size", [1, 4])
def test_accumulation_gives_the_large_batchs_gradient(loss, size):
    settings = config(task__losses={"ce": loss}, data__train__batch_size=7, data__train__dataset__noise=0.1)
    segue.train(settings, out="whole")
    segue.train(settings, [f"data.train.micro_batch_size={size}"], out="cut")
    assert_close_weights("whole", "cut")
    for key in ("train/loss", "val/loss"):
        assert lines("cut", key) == pytest.approx(lines("whole", key), rel=1e-4)


class Tokens(segue.Task):
    def __init__(self):
        super().__init__()
        self.model = nn.Embedding(10, 1)

    def count(self, batch):
        return {"tokens": sum(map(len, batch))}

    def loss(self, batch, ctx):
        return {
            "tokens": self.model(torch.cat(batch)).square().mean(),
            "rows": self.model.weight[[len(row) for row in batch]].mean(),
        }


def test_counts_by_term_on_ragged_batches():
    data = [torch.arange(length) for length in (1, 9, 0, 0, 4, 2, 7)]
    settings = ids(
        data,
        7,
        3,
        task=Tokens,
        data__train__collate="ragged",
        data__train__shuffle=False,
        optimizer={"type": "sgd", "lr": 0.5},
    )
    segue.train(settings, out="whole")
    segue.train(settings, ["data.train.micro_batch_size=2"], out="cut")
    assert_close_weights("whole", "cut")
