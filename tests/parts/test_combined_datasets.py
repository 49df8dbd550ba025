import pytest

from segue.data.datasets import weights_of
from segue.parts.datasets.combined import Mixture, Repeat


def test_a_mixture_keeps_its_weights_inside_other_datasets():
    mixture = Mixture([[0] * 2, [1] * 6], [3, 1])
    assert weights_of(Repeat(mixture, 2)).tolist() == pytest.approx(([3] * 2 + [1 / 3] * 6) * 2)
    assert weights_of(Repeat([0, 1], 2)) is None
