"""Datasets that were written for a plain DataLoader: with open files, their own generators, and their own splitting."""

import io
import random
import socket
import tarfile
import time
import zipfile

import numpy as np
import pytest
import torch
from helpers import SUPPORT, python, write
from own_code import Numbers, reading, samples_seen, stopped_and_resumed, warnings_of
from torch.utils.data import IterableDataset, get_worker_info

import segue

MODULE_GENERATOR = np.random.default_rng()
UNRELATED_GENERATOR = np.random.default_rng(3)


class Archive:
    def __init__(self, path):
        self.archive = zipfile.ZipFile(path)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        with self.archive.open(str(index)) as member:
            time.sleep(0.002)
            return torch.tensor([index, int(member.read())])


def test_workers_do_not_share_a_position_in_an_open_archive():
    with zipfile.ZipFile("numbers.zip", "w") as archive:
        for number in range(48):
            archive.writestr(str(number), str(number).ljust(20_000))
    assert not warnings_of(reading(Archive("numbers.zip"), 8, data__train__workers=2))
    assert sorted(samples_seen("run")) == [[number, number] for number in range(48)]


class Connected(list):
    pass


def test_a_connection_that_workers_would_share_is_named():
    dataset = Connected(torch.arange(6))
    dataset.client, other_end = socket.socketpair()
    with dataset.client, other_end:
        assert "open connection (client)" in warnings_of(reading(dataset, 1, data__train__workers=1))
        assert not warnings_of(reading(dataset, 1), "alone")


class Noisy:
    def __init__(self, kind: str):
        own = {"numpy": np.random.default_rng().random, "python": random.Random().random}
        generator = torch.Generator()
        generator.seed()
        own["closure"] = lambda: torch.rand((), generator=generator).item()
        own["module"] = lambda: MODULE_GENERATOR.random()
        if kind == "albumentations":
            import albumentations

            jitter = albumentations.Compose([albumentations.GaussNoise(p=1)])
            own[kind] = lambda: float(jitter(image=np.full((4, 4, 3), 0.5, np.float32))["image"].mean())
        self.draw = own[kind]

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor(self.draw())


@pytest.mark.parametrize("kind", ["numpy", "python", "closure", "module", "albumentations"])
def test_a_datasets_own_generator_follows_the_run(kind):
    dataset = {"type": "test_own_datasets.Noisy", "kind": kind}
    unrelated = UNRELATED_GENERATOR.bit_generator.state
    assert not warnings_of(reading(dataset, 4), "straight")
    stopped_and_resumed(lambda: reading(dataset, 4, data__train__workers=2), 3)
    assert samples_seen("resumed") == samples_seen("straight") and len(set(samples_seen("straight"))) == 24
    assert UNRELATED_GENERATOR.bit_generator.state == unrelated


class Declared:
    def __init__(self):
        self.generator = np.random.default_rng(5)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor(self.generator.random())

    def state_dict(self):
        return self.generator.bit_generator.state

    def load_state_dict(self, state):
        self.generator.bit_generator.state = state


def test_a_generator_in_the_state_dict_keeps_its_own_sequence():
    assert not warnings_of(reading("test_own_datasets.Declared", 2))
    assert samples_seen("run") == pytest.approx(np.random.default_rng(5).random(12).tolist())


class Clocked:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor(np.random.default_rng().random())


class TooLong(list):
    def __len__(self):
        return 9


def test_what_cannot_be_arranged_is_named_before_training():
    assert "other samples when it is read again" in warnings_of(reading(Clocked(), 1))
    too_long = reading(TooLong(torch.arange(8)), 1, data__train__shuffle=False)
    assert "length is 9, but it has no sample 8" in warnings_of(too_long, "long")


class InPlace(IterableDataset):
    def __init__(self, as_array: bool):
        self.numbers = np.arange(24) if as_array else list(range(24))

    def __iter__(self):
        np.random.shuffle(self.numbers)
        return iter(self.numbers)


class ShufflingEpochs:
    def __init__(self, as_array: bool):
        self.numbers = np.arange(24) if as_array else list(range(24))

    def set_epoch(self, epoch):
        np.random.shuffle(self.numbers)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.numbers[index]


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize("cls", ["InPlace", "ShufflingEpochs"])
def test_a_shuffle_in_place_resumes_in_a_later_pass(cls, as_array):
    dataset = {"type": f"test_own_datasets.{cls}", "as_array": as_array}
    segue.train(reading(dataset, 12), out="straight")
    stopped_and_resumed(lambda: reading(dataset, 12), 10)
    seen = samples_seen("resumed")
    assert seen == samples_seen("straight") and sorted(seen[48:]) == list(range(24)) and seen[:24] != seen[24:48]


class HeldOut(IterableDataset):
    def __init__(self):
        self.generator = random.Random()

    def __iter__(self):
        self.generator.seed(4)
        return (number for number in range(40) if self.generator.random() < 0.5)


def test_a_stream_that_seeds_its_own_generator_keeps_its_samples():
    segue.train(reading(HeldOut(), 2), out="run")
    assert samples_seen("run") == list(HeldOut())[:12]


class Ordered(IterableDataset):
    def __init__(self):
        self.numbers = list(range(6))

    def __iter__(self):
        return iter(self.numbers)

    def on_step_end(self, ctx):
        self.numbers.reverse()


def test_an_order_that_a_hook_sets_is_kept():
    dataset = Ordered()
    settings = reading(dataset, 2)
    settings["hooks"]["curriculum"] = dataset
    segue.train(settings, out="run")
    assert samples_seen("run") == [*range(6), *reversed(range(6))]


class Talkative(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        self.label = f"worker {worker.id if worker else None}"
        return iter(range(48))


class OnlyInWorkers(IterableDataset):
    def __iter__(self):
        return iter(range(get_worker_info().id, 48, get_worker_info().num_workers))


def archives(shuffle):
    webdataset = pytest.importorskip("webdataset")
    for part in range(2):
        with tarfile.open(f"part{part}.tar", "w") as archive:
            for number in range(24 * part, 24 * part + 24):
                info = tarfile.TarInfo(f"s{number}.txt")
                info.size = 2
                archive.addfile(info, io.BytesIO(b"%02d" % number))
    stream = webdataset.WebDataset(["part0.tar", "part1.tar"], shardshuffle=False)
    return (stream.shuffle(30) if shuffle else stream).map(lambda sample: int(sample["txt"]))


@pytest.mark.parametrize(
    "make", [Talkative, OnlyInWorkers, lambda: Numbers(order="fresh"), lambda: archives(False), lambda: archives(True)]
)
def test_two_workers_give_each_sample_of_a_stream_once(make):
    segue.train(reading(make(), 8, data__train__workers=2), out="run")
    assert sorted(samples_seen("run")) == list(range(48))


def test_two_processes_give_each_sample_of_a_stream_once():
    kinds = [(share, order) for share in (False, True) for order in ("fixed", "by rank", "fresh")]
    jobs = [
        (f"{share} {order}", reading({"type": "own_code.Numbers", "share": share, "order": order}, 8))
        for share, order in kinds
    ]
    jobs.append(("indexed", reading("own_code.share_of_a_list", 1)))
    meeting = ["--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    jobs_file = write("jobs.json", {"jobs": jobs})
    said = python("-m", "torch.distributed.run", *meeting, "--nproc-per-node=2", SUPPORT / "ranks.py", jobs_file).stderr
    for out, _ in jobs[:-1]:
        assert sorted(samples_seen(out)) == list(range(48)), out
    assert "one index gives different samples on different processes" in said


class Stated(Numbers):
    def __init__(self, length: int):
        super().__init__()
        self.length = length

    def __len__(self):
        return self.length


@pytest.mark.parametrize(("length", "finding"), [(24, "gives more"), (21, "gives more"), (60, "gives 48"), (48, None)])
def test_a_streams_wrong_length_is_named(length, finding):
    said = warnings_of(reading({"type": "test_own_datasets.Stated", "length": length}, "1 epoch"))
    assert finding in said if finding else not said


class Resumable(IterableDataset):
    def __init__(self, path: str):
        self.file = open(path, "rb")  # noqa: SIM115
        self.count = 0

    def __iter__(self):
        self.file.seek(self.count)
        while byte := self.file.read(1):
            self.count += 1
            yield byte[0]

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_stream_with_state_may_hold_an_open_file():
    dataset = {"type": "test_own_datasets.Resumable", "path": write("bytes.bin", bytes(range(18)))}
    stopped_and_resumed(lambda: reading(dataset, 6), 4)
    assert samples_seen("resumed") == 2 * list(range(18))


class OwnOrder:
    def __init__(self, dataset):
        self.indices, self.generator = list(range(len(dataset))), random.Random()

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        self.generator.shuffle(self.indices)
        return iter(self.indices)


def test_a_sampler_with_its_own_generator_resumes_in_a_later_epoch():
    def settings():
        return reading({"type": "parts.Ids", "size": 12}, 6, data__train__sampler="test_own_datasets.OwnOrder")

    segue.train(settings(), out="straight")
    stopped_and_resumed(settings, 5)
    assert samples_seen("resumed") == samples_seen("straight")
