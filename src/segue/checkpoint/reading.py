"""Loading a checkpoint, whatever number of processes wrote it."""

import json
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from segue._utils.notices import warn
from segue.checkpoint.encoding import PART, decode
from segue.errors import InputError
from segue.store.manifest import STATE, Checkpoint, Damaged, steps_in

SHARD = "@rank"
# NumPy raises SyntaxError for some bad dtypes.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, SyntaxError, RecursionError)
Place = Callable[[str, Tensor, bool], Tensor]
"""Puts a whole tensor where it belongs, given its key and whether it was on the device."""


def newest_whole(stage: Path) -> Checkpoint | None:
    """None if the stage has no checkpoint. An error if it has some and all are damaged."""
    steps = steps_in(stage)
    for step in reversed(steps):
        checkpoint = Checkpoint(stage, step)
        try:
            _read(checkpoint, checkpoint.verify(), None, None)
            return checkpoint
        except Damaged as error:
            warn(f"skipping the damaged checkpoint {checkpoint.folder}: {error}")
    if steps:
        raise InputError(
            f"every checkpoint in {stage / 'checkpoints'} is damaged, so there is nothing whole to resume from. "
            f"Restore one, or train the stage again with --redo {stage.name}"
        )
    return None


def read(
    checkpoint: Checkpoint, names: Collection[str] | None = None, place: Place | None = None, verified: bool = False
) -> dict[str, Any]:
    """The state by name. Tensors are placed one at a time, so that no process needs room for all of them."""
    try:
        files = list(map(checkpoint.path_of, checkpoint.files())) if verified else checkpoint.verify()
        return _read(checkpoint, files, names, place or (lambda key, tensor, on_device: tensor))
    except Damaged as error:
        raise Damaged(f"the checkpoint {checkpoint.folder} is damaged: {error}") from error


def _read(
    checkpoint: Checkpoint, files: list[Path], names: Collection[str] | None, place: Place | None
) -> dict[str, Any]:
    """Without `place`, this only checks that everything is there."""
    pieces: dict[str, dict[int, tuple[Any, str]]] = {}

    def tensor_at(key: str, on_device: bool) -> Tensor:
        parts = [file.get_tensor(stored) for _, (file, stored) in sorted(pieces[key].items())]
        if place is None:
            return parts[0]
        # A copy, because the file is mapped and may be pruned.
        return place(key, torch.cat(parts) if len(parts) > 1 else parts[0].clone(), on_device)

    try:
        content = json.loads(checkpoint.path_of(STATE).read_bytes())
        sharded = set(content["sharded"])
        with ExitStack() as stack:
            for path in files:
                if path.suffix == ".safetensors" and not path.name.startswith(PART):
                    file = stack.enter_context(safe_open(path, framework="pt"))
                    for stored in file.keys():  # noqa: SIM118
                        key, _, rank = stored.rpartition(SHARD)
                        key, rank = (key, rank) if key in sharded else (stored, 0)
                        pieces.setdefault(key, {})[int(rank)] = file, stored
            if any(len(pieces[key]) != content["ranks"] for key in sharded):
                raise Damaged("a shard is missing")
            return {
                name: decode(value, tensor_at, {path.name: path for path in files})
                for name, value in content["state"].items()
                if names is None or name in names
            }
    except (SafetensorError, *_MALFORMED) as error:
        raise Damaged(f"its content is malformed ({type(error).__name__}: {error})") from error
