from dataclasses import dataclass

import numpy as np
import parts
import pytest
import torch
from helpers import assert_same_bits, config, ids

import segue
from segue.data.samplers import Grouped, RepeatedAugmentation


@dataclass
class Pair:
    x: torch.Tensor
    y: int


@pytest.mark.parametrize("form", [Pair, lambda x, y: {"label": y, "image": x}, lambda x, y: [x.numpy(), np.int64(y)]])
def test_forms_of_samples(form):
    segue.train(config(), out="tuples")
    segue.train(config(data__train__dataset=[form(*sample) for sample in parts.Points()]), out="other")
    assert_same_bits("tuples", "other")


class TwoStreams(parts.Recorder):
    def loss(self, batch, ctx):
        parts.EVENTS.append((ctx.step, batch["extra"].tolist()))
        return super().loss(batch["train"], ctx)


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_several_streams(micro_batch_size):
    extra = {"extra": {"dataset": {"type": "parts.Ids", "size": 100}, "batch_size": 6, "shuffle": False}}
    segue.train(
        ids(
            "parts.Ids",
            4,
            4,
            task=TwoStreams,
            data__train__streams=extra,
            data__train__micro_batch_size=micro_batch_size,
        )
    )
    for step in range(4):
        assert [each for at, found in parts.EVENTS if at == step for each in found] == list(
            range(6 * step, 6 * step + 6)
        )


class Sided(list):
    side = np.arange(23) % 3 == 0


def test_grouped_and_repeated_orders():
    order = np.array(list(Grouped(Sided(range(23)), 4, "side")))
    assert sorted(order) == list(range(23))
    assert all(len(set(Sided.side[run])) == 1 for run in order[:20].reshape(5, 4))
    order = list(RepeatedAugmentation(range(10), 3))
    assert len(order) == 10 and len(set(order)) == 4 and order[0] == order[1] == order[2]
