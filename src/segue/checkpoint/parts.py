"""State that is too large to hold in memory. It lies in a file that never changes, which a checkpoint links to."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from segue.checkpoint.encoding import Encoder, OnDisk, decode
from segue.errors import SegueError


def write_part(path: Path, state: Any) -> OnDisk:
    encoder = Encoder()
    content = json.dumps(encoder.encode(state, "state"))
    tensors = {
        key: each.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, each in encoder.tensors.items()
    }
    try:
        save_file(tensors, path, metadata={"state": content})
    except (SafetensorError, OSError) as error:
        raise SegueError(f"cannot write {path}: {error}. The checkpoints are whole") from error
    path.chmod(path.parent.stat().st_mode & 0o666)
    return OnDisk(path)


def read_part(part: OnDisk, device: torch.device) -> Any:
    with safe_open(part.path, framework="pt") as file:
        content = json.loads(file.metadata()["state"])
        return decode(
            content, lambda key, on_device: file.get_tensor(key).to(device if on_device else "cpu", copy=True), {}
        )
