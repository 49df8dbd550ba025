"""Reading the weights of an MMEngine checkpoint without running what is pickled beside them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Any
from unittest.mock import patch

from mmengine.runner import CheckpointLoader
from torch.serialization import safe_globals

from segue import InputError
from segue.interop.mmengine.adapters.building import scoped

_BESIDE_THE_WEIGHTS = (
    "mmengine.logging.history_buffer.HistoryBuffer",
    "builtins.getattr",
    "numpy.ndarray",
    "numpy.dtype",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
)


class _Inert:
    """Stands in for a pickled object, and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


@contextmanager
def weights_only() -> Iterator[None]:
    """Inside the block, `torch.load` reads tensors alone, whatever its caller asks for."""
    stand_ins: list[Any] = [(_Inert, name) for name in _BESIDE_THE_WEIGHTS]
    forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    try:
        with safe_globals(stand_ins), patch.dict(os.environ, forced):
            yield
    except UnpicklingError as error:
        raise InputError("the checkpoint holds more than weights and logs; Segue never unpickles objects") from error


def read_checkpoint(location: str) -> Any:
    """A file, a URL or a name such as `torchvision://resnet50`, for `pretrained.source`."""
    with scoped(None), weights_only():
        return CheckpointLoader.load_checkpoint(location, map_location="cpu")
