import gc
import multiprocessing
import os
from pathlib import Path

from helpers import assert_same_bits, config, merged
from setups import Littering

import segue


def collecting(image):
    gc.collect()
    return image


def test_a_forked_worker_frees_none_of_its_parents_garbage():
    settings = config(data__train__workers=1, data__train__transforms=[collecting], hooks={"litter": Littering})
    segue.train(merged(settings, {"length": 1, "data__val": None}), out="run")
    gc.collect()
    assert [path.name for path in Path().glob("freed-by-*")] == [f"freed-by-{os.getpid()}"] and gc.isenabled()


def test_a_spawned_worker_is_sent_no_batch_transform(monkeypatch):
    monkeypatch.setattr(
        multiprocessing.context._default_context, "_actual_context", multiprocessing.get_context("spawn")
    )
    settings = config(data__train__batch_transforms=[lambda image: 2 * image, "mixup"], data__train__micro_batch_size=2)
    segue.train(settings, out="alone")
    segue.train(settings, ["data.train.workers=1"], out="spawned")
    assert_same_bits("alone", "spawned")
