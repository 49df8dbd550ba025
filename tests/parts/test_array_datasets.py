from pathlib import Path

import numpy as np
import parts
import pytest
from helpers import assert_same_bits, config
from safetensors.numpy import save_file

import segue
from segue.parts.datasets.arrays import Arrays


@pytest.mark.parametrize("path", [["x.npy", "y.npy"], "both.npz", "both.safetensors"])
def test_arrays(path):
    points = parts.Points()
    x, y = points.x.double().numpy(), points.targets.int().numpy()
    np.save("x.npy", x.astype(">f8"))
    np.save("y.npy", y)
    np.savez("both.npz", labels=y, images=x)
    save_file({"x": x, "y": y}, "both.safetensors")
    segue.train(config(task__model="mlp"), out="plain")
    segue.train(config(task__model="mlp", data__train__dataset={"type": "arrays", "path": path}), out="arrays")
    assert_same_bits("plain", "arrays")


def test_arrays_are_never_unpickled_or_guessed():
    np.save("objects.npy", np.array([{}], dtype=object))
    np.savez("odd.npz", a=np.zeros(2), b=np.zeros(3))
    for path, keys, message in (
        ("objects.npy", None, "cannot read"),
        ("odd.npz", None, "`keys`"),
        ("odd.npz", ["a", "b"], "lengths"),
    ):
        with pytest.raises(segue.InputError, match=message):
            Arrays(Path(path), keys)
