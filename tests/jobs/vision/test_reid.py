import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.metrics import average_precision_score

import segue
from segue.jobs.vision.reid import ranking as module
from segue.jobs.vision.reid.datasets import Market1501
from segue.jobs.vision.reid.task import hard_triplet


def ranked(identities, cameras=None):
    """One query of identity 1 from camera 0, and a gallery in the order of its likeness."""
    angles = torch.arange(len(identities) + 1) / 10
    embeddings = torch.stack([angles.cos(), angles.sin()], 1) * (1 + 9 * angles[:, None])
    cameras = torch.tensor(cameras or [0] + [1] * len(identities))
    return module.ranking(embeddings, torch.tensor([1, *identities]), cameras, angles == 0)


def test_average_precision_uses_all_hits():
    assert ranked([1, 0, 0, 1])["mAP"] == 0.75 and ranked([0, 1, 1, 1])["mAP"] == pytest.approx(0.639, abs=5e-4)
    assert [ranked([0, 0, 0, 1])[f"rank{rank}"] for rank in (1, 3, 5, 10)] == [0, 0, 1, 1]


def test_cameras_and_queries_without_a_match():
    assert ranked([1, 0, 1], [0, 0, 0, 1])["mAP"] == 0.5 and ranked([1, 0], [-1, -1, -1])["mAP"] == 1
    lonely = ranked([1, 0], [0, 0, 1])
    assert lonely["unmatched"] == 1 and math.isnan(lonely["mAP"])


def test_chunks_agree_with_scikit_learn(monkeypatch):
    monkeypatch.setattr(module, "_PAIRS", 500)
    torch.manual_seed(0)
    embeddings, identities, cameras = torch.randn(200, 4), torch.randint(60, (200,)), torch.randint(3, (200,))
    precisions = []
    for query in range(50):
        seen = [row for row in range(50, 200) if (identities[row], cameras[row]) != (identities[query], cameras[query])]
        if (hits := identities[seen] == identities[query]).any():
            precisions.append(
                average_precision_score(hits, torch.cosine_similarity(embeddings[query], embeddings[seen]))
            )
    scores = module.ranking(embeddings, identities, cameras, torch.arange(200) < 50)
    assert scores["mAP"] == pytest.approx(np.mean(precisions)) and scores["unmatched"] == 50 - len(precisions) > 0


def test_the_triplet_loss_takes_the_hardest_pairs():
    points = torch.tensor([[0.0], [1.0], [3.0], [4.0], [4.0], [50.0]], requires_grad=True)
    loss = hard_triplet(points, torch.tensor([0, 0, 0, 1, 1, 2]), 0.5)
    loss.backward()
    assert loss.item() == pytest.approx((0 + 0 + 2.5 + 0 + 0) / 5) and points.grad.isfinite().all()


def picture(path, identity):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(abs(identity)).integers(256, size=(16, 8, 3), dtype=np.uint8)).save(path)


def test_the_market_layout():
    for folder, names in {"query": ["0007_c1"], "bounding_box_test": ["-1_c2", "0000_c2", "0007_c12"]}.items():
        for name in names:
            picture(f"market/{folder}/{name}s1_000001_00.jpg", 1)
    Path("market/query/Thumbs.db").touch()
    samples = list(Market1501(Path("market"), "test", (8, 4)))
    assert [each[1:] for each in samples] == [(1, 1, True), (0, 2, False), (1, 12, False)]
    assert samples[0][0].shape == (3, 8, 4)


def test_the_person_recipe_on_a_miniature(monkeypatch):
    from torchvision.models import resnet18

    save_file(resnet18().state_dict(), "resnet18.safetensors")
    for number, (client, task) in enumerate([(0, 2), (0, 10), (1, 2), (1, 10)]):
        for part, first in (("train", 0), ("query", 100), ("gallery", 100)):
            for identity in (first + 2 * number, first + 2 * number + 1):
                picture(f"data/task-{client}-{task}/{part}/{identity}/a.jpg", identity)
    monkeypatch.setenv("DATA", "data")
    small = ["length=2", "federation.rounds_per_task=1", "federation.local_length=1", "evaluate.every=1"]
    small += [f"data.{split}.dataset.size=[16, 8]" for split in ("train", "val")]
    scores = segue.train("person_reid", small).metrics
    assert scores["val/rank1"] == scores["val/local/clients/1/10/mAP"] == 1 and scores["val/forgetting/mAP"] == 0


def test_the_omniglot_recipe_on_a_miniature(monkeypatch):
    for identity in range(20):
        for drawer in (1, 6):
            picture(
                f"data/images_background/A{identity // 5}/character{identity % 5}/{identity:04}_{drawer:02}.png",
                identity,
            )
    monkeypatch.setenv("DATA", "data")
    small = ["length=2", "federation.rounds_per_task=1", "federation.partition.clients=2", "data.train.batch_size=8"]
    result = segue.train("omniglot", small, out="run")
    assert result.metrics["val/global/clients/1/A3/rank1"] == 1 and result.metrics["val/unmatched"] == 0
    assert len(segue.load("run")("data/images_background/A0/character0/0000_01.png")[0]["outputs"]) == 128
