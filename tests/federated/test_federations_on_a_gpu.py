import pytest
import torch
import toys
from helpers import assert_same_bits, merged, stop_at

import segue


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", toys.METHODS)
def test_federations_on_a_gpu(method):
    settings = merged(toys.METHODS[method], {"runtime__device": "cuda", "runtime__deterministic": True})
    segue.train(settings, out="straight")
    stop_at(settings, "stopped", 2)
    segue.train(settings, out="stopped")
    assert_same_bits("straight", "stopped")
