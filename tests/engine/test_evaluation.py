import json
from pathlib import Path

import parts
import pytest
from helpers import config, lines, weights

import segue


def test_splits_have_their_own_metrics_and_times():
    dataset = {"type": "parts.Points", "size": 9}
    metrics = {
        "accuracy": None,
        "f1": {"type": "f1_score", "task": "multiclass"},
        "top2": {"type": "accuracy", "top_k": 2},
    }
    splits = {
        "data__test": {"dataset": dataset, "when": "end", "metrics": metrics},
        "data__rare": {"dataset": dataset, "when": "manual"},
    }
    result = segue.train(config(**splits, evaluate__every="1 epoch"), out="run")
    assert [line["step"] for line in lines("run") if "val/accuracy" in line] == [4, 8]
    assert len(lines("run", "test/f1")) == 1 and not lines("run", "test/accuracy") and not lines("run", "rare/loss")
    model, data = parts.Net(), parts.Points(9)
    model.load_state_dict(weights("run"))
    assert result.metrics["test/f1"] == pytest.approx((model(data.x).argmax(1) == data.targets).float().mean().item())
    assert result.metrics["test/top2"] == pytest.approx((model(data.x).argmin(1) != data.targets).float().mean().item())


def first_rows(batch, outputs, ctx, rows: int = 1):
    return batch[0][:rows]


def test_a_users_visualizer_draws_each_evaluation():
    drawn = {"rows": {"type": "test_evaluation.first_rows", "rows": 2}}
    segue.train(config(data__val__visualizers=drawn, evaluate__every=4), out="run")
    assert sorted(each.name for each in Path("run/stages/main/images/val%2Frows").iterdir()) == [
        "step-4.png",
        "step-8.png",
    ]
    assert sum(map(sum, json.loads(Path("run/stages/main/tables.json").read_text())["val"]["confusion"])) == 11


def test_evaluation_starts_late_and_changes_its_interval():
    evaluate = {"every": 2, "start": 4, "then": [{"start": 7, "every": 1}]}
    segue.train(config(length=9, evaluate=evaluate), out="run")
    assert [line["step"] for line in lines("run") if "val/loss" in line] == [4, 6, 7, 8, 9]
