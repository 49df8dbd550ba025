"""Files of plain tensors, such as `model.safetensors`."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from segue._utils import sharded
from segue._utils.files import replacing
from segue.runtime.topology import ALONE, Group


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    with replacing(path) as partial:
        try:
            save_file(tensors, partial, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private.


def write_weights(model: nn.Module, path: Path, group: Group = ALONE) -> None:
    """Every process of the group calls this, and the first writes. Tied tensors go under each of their keys."""
    tensors = {}
    for key, value in model.state_dict().items():
        whole = sharded.gathered(value)
        if group.is_first and isinstance(whole, Tensor):
            tensors[key] = whole.to("cpu", copy=True, memory_format=torch.contiguous_format)
    if group.is_first:
        write_tensors(path, tensors)
