"""Each client's state between its rounds: in memory up to a budget, and on disk beyond it."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from segue._utils import trees
from segue._utils.files import link
from segue.checkpoint.encoding import OnDisk
from segue.checkpoint.parts import read_part, write_part


def bytes_in(tree: Any) -> int:
    """Tensors and arrays as they are stored, text by its length, and a number as eight bytes."""
    leaves = (leaf for leaf in trees.leaves(tree) if leaf is not None)
    return sum(len(leaf) if isinstance(leaf, str | bytes) else getattr(leaf, "nbytes", 8) for leaf in leaves)


class ClientStore:
    """A client without state costs nothing. `folder` says where the files go, once the first is needed."""

    def __init__(self, budget: float, folder: Callable[[], Path], device: torch.device) -> None:
        self._budget, self._where, self._device = budget, folder, device
        self._held: dict[str, Any] = {}
        self._used = self._files = 0

    def get(self, client: str) -> dict[str, Any]:
        """A copy, so that a round that fails leaves no trace."""
        held = self._held.get(client, {})
        return read_part(held, self._device) if isinstance(held, OnDisk) else trees.map_tensors(Tensor.clone, held)

    def put(self, client: str, state: dict[str, Any] | OnDisk) -> None:
        old = self._held.pop(client, {})
        if isinstance(old, OnDisk):
            old.path.unlink()
        else:
            self._used -= bytes_in(old)
        if isinstance(state, OnDisk):
            self._held[client] = OnDisk(link(state.path, self._new_file()))
        elif state and self._used + bytes_in(state) > self._budget:
            self._held[client] = write_part(self._new_file(), state)
        elif state:
            self._held[client], self._used = state, self._used + bytes_in(state)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._held)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for client in [*self._held, *state.keys() - self._held.keys()]:
            self.put(client, state.get(client, {}))

    def close(self) -> None:
        if self._files:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _new_file(self) -> Path:
        if not self._files:
            self._folder = self._where()
            shutil.rmtree(self._folder, ignore_errors=True)  # A killed process leaves its own behind.
            self._folder.mkdir(parents=True)
        self._files += 1
        return self._folder / f"{self._files}.safetensors"
