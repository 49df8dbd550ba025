from collections import Counter

import parts
import pytest
import torch
from helpers import assert_close_weights, config, ids, lines, refusal, stop_at
from torch.utils.data import TensorDataset

import segue
from segue.data.collation import pad, ragged, stack


def seen(settings, *overrides):
    parts.SEEN.clear()
    segue.train(settings, overrides, new=True)
    return [each for _, batch in parts.SEEN for each in batch]


def test_each_epoch_has_every_sample_once_in_a_new_order():
    order = seen(ids("parts.Ids", 4, "2 epochs"))
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10)) and order[:10] != order[10:]
    assert len(seen(ids("parts.Ids", 4, "2 epochs", data__train__drop_last=True))) == 16


def test_the_order_is_fixed_for_good():
    assert seen(ids("parts.Ids", 10, 1)) == [1, 0, 8, 2, 7, 5, 6, 9, 3, 4]


@pytest.mark.parametrize(
    ("subset", "expected"), [("[7, 2]", [7, 2]), ("{start: -3}", [7, 8, 9]), ("5", 5), ("0.3", 3), ("50", 10)]
)
def test_subsets(subset, expected):
    found = seen(ids("parts.Ids", 1, "1 epoch", data__train__shuffle=False), f"data.train.subset={subset}")
    assert found == expected or len(set(found)) == len(found) == expected


class Labelled(parts.Ids):
    def __init__(self):
        super().__init__(40)
        self.targets = [0] * 28 + [1] * 4 + [2] * 6 + [3] * 2


def test_weighted_samplers():
    assert set(
        seen(ids("parts.Ids", 10, 3, data__train__sampler={"type": "weighted", "weights": [0] * 8 + [1, 2]}))
    ) == {8, 9}
    counts = Counter(Labelled().targets[i] for i in seen(ids(Labelled, 40, 25, data__train__sampler="class_balanced")))
    assert all(200 < count < 300 for count in counts.values())


def test_p_identities_of_k_samples():
    seen(ids(Labelled, 12, 9, data__train__sampler={"type": "identities", "per_identity": 4}))
    assert all(sorted(Counter(Labelled().targets[i] for i in batch).values()) == [4, 4, 4] for _, batch in parts.SEEN)


def test_torchs_own_sampler_is_seeded_by_epoch():
    settings = ids("parts.Ids", 3, 10, data__train__sampler="torch.utils.data.RandomSampler")
    straight = seen(settings)
    parts.SEEN.clear()
    stop_at(settings, "run", 6)
    segue.train(settings, out="run")
    assert [each for _, batch in parts.SEEN for each in batch] == straight


def test_combined_datasets():
    small, large = {"type": "parts.Ids", "size": 1}, {"type": "parts.Ids", "size": 999}
    repeated = {"type": "concat", "datasets": [small, {"type": "repeat", "dataset": "parts.Ids", "times": 2}]}
    assert Counter(seen(ids(repeated, 21, "1 epoch"))) == {0: 3} | dict.fromkeys(range(1, 10), 2)
    assert 700 < seen(ids({"type": "mixture", "datasets": [small, large], "weights": [3, 1]}, 1000, 1)).count(0) < 800


def jitter(sample):
    return sample + torch.rand(())


@pytest.mark.parametrize(("dataset", "shards"), [("parts.IdStream", 1), ("parts.ShardedIds", 3)])
@pytest.mark.parametrize("workers", [0, 2, 3])
def test_an_iterables_order_ignores_workers_and_stops(dataset, shards, workers):
    settings = ids(dataset, 4, 7, data__train__shards=shards, data__train__transforms=[jitter])
    straight = seen(settings)
    assert [int(each) for each in straight] == [*range(10), *range(10), *range(4)]
    parts.SEEN.clear()
    settings["data"]["train"]["workers"] = workers
    for step in (1, 3, 5):
        stop_at(settings, "run", step)
    segue.train(settings, out="run")
    assert [each for _, batch in parts.SEEN for each in batch] == straight


def test_one_that_splits_itself_is_not_split_again():
    settings = ids({"type": "parts.SelfSplitIds", "size": 11}, 3, 4, data__train__workers=2)
    stop_at(settings, "run", 1)
    assert "resumes only as it was saved" in refusal(settings, "data.train.workers=0")
    segue.train(settings, out="run")
    assert sorted(each for _, batch in parts.SEEN for each in batch) == list(range(11))


@pytest.mark.parametrize("dataset", ["parts.ShuffleBuffer", "parts.StatefulShuffleBuffer"])
def test_a_shuffle_buffer_gives_the_other_nine(dataset, capsys):
    straight = seen(ids(dataset, 1, 12))
    stop_at(ids(dataset, 1, 12), "run", 3)
    parts.SEEN.clear()
    parts.LOADED.clear()
    segue.train(ids(dataset, 1, 12), out="run")
    assert [batch[0] for _, batch in parts.SEEN] == straight[3:] and sorted(straight) == list(range(12))
    assert ("fast-forwarding 3" in capsys.readouterr().err) == (0 in parts.LOADED) == ("Stateful" not in dataset)


def test_epochs_need_a_length():
    assert "length: the training data has no known length" in refusal(ids("parts.IdStream", 1, "1 epoch"))


def hugging_face(streaming: bool = False):
    import datasets

    points = parts.Points()
    table = datasets.Dataset.from_dict({"x": points.x.tolist(), "label": points.targets.tolist()})
    return table.to_iterable_dataset(num_shards=2).shuffle(0, buffer_size=5) if streaming else table


def test_hugging_face_datasets():
    segue.train(config(task__model="mlp"), out="plain")
    segue.train(config(task__model="mlp", data__train__dataset="test_streams.hugging_face"), out="table")
    assert_close_weights("plain", "table", 0)
    stream = config(data__train__dataset={"type": "test_streams.hugging_face", "streaming": True})
    segue.train(stream, out="straight")
    stop_at(stream, "run", 2)
    segue.train(stream, ["data.train.workers=2"], out="run")
    assert_close_weights("straight", "run", 0)


class Holey(parts.Ids):
    files = [f"{index}.jpg" for index in range(10)]

    def __getitem__(self, index):
        if index == 4:
            raise OSError("image file is truncated")
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unreadable_sample_is_named_or_counted(workers):
    settings = ids(Holey, 5, 4, data__train__workers=workers)
    assert "data.train.dataset: sample 4 (4.jpg): OSError: image file is truncated" in refusal(settings)
    segue.train(settings, ["data.train.skip_unreadable=true"], out="skipping")
    assert lines("skipping", "train/skipped") == [2] and lines("skipping", "train/loss") == [pytest.approx(41 / 9)]


def test_an_overridden_getitem_is_not_bypassed():
    class Shifted(TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index] + 100

    assert min(seen(ids(Shifted(torch.arange(4)), 2, 2))) == 100


def test_collation():
    samples = [(torch.ones(2), {"ids": [1], "name": "a"}), (torch.ones(2), {"ids": [2, 3], "name": "b"})]
    _, fields = pad(samples, values={"ids": -100})
    assert fields["ids"].tolist() == [[1, -100], [2, 3]] and fields["name"] == ["a", "b"]
    assert ragged(samples)[0].shape == (2, 2) and ragged(samples)[1] == [sample[1] for sample in samples]
    with pytest.raises(segue.InputError, match=r"shapes \(1,\) and \(2,\)"):
        stack(samples)
