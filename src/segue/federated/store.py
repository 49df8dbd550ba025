"""Each client's state between its rounds: in memory up to a budget, and on disk beyond it."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from segue._utils import trees
from segue._utils.files import link
from segue.checkpoint.encoding import OnDisk
from segue.checkpoint.large_state import read_large_state, write_large_state
from segue.protocols import State

_BYTES_OF_A_NUMBER = 8


def bytes_in(tree: object) -> int:
    """Tensors and arrays count as they are stored, and text by its length."""
    total = 0
    for leaf in trees.leaves(tree):
        if isinstance(leaf, str | bytes):
            total += len(leaf)
        elif leaf is not None:
            total += getattr(leaf, "nbytes", _BYTES_OF_A_NUMBER)
    return total


class ClientStore:
    """A client without state costs nothing."""

    def __init__(self, budget_bytes: float, choose_folder: Callable[[], Path], device: torch.device) -> None:
        """`choose_folder` is called when the first file is needed."""
        self._budget_bytes = budget_bytes
        self._choose_folder = choose_folder
        self._device = device
        self._states: dict[str, State | OnDisk] = {}
        self._used_bytes = 0
        self._folder: Path | None = None
        self._files_made = 0

    def get(self, client: str) -> State:
        """A copy, so that a round that fails leaves no trace."""
        state = self._states.get(client, {})
        if isinstance(state, OnDisk):
            return read_large_state(state, self._device)
        return trees.map_tensors(Tensor.clone, state)

    def put(self, client: str, state: State | OnDisk) -> None:
        self._remove(client)
        if isinstance(state, OnDisk):
            self._states[client] = OnDisk(link(state.path, self._new_file()))
        elif state:
            size = bytes_in(state)
            if self._used_bytes + size > self._budget_bytes:
                self._states[client] = write_large_state(self._new_file(), state)
            else:
                self._states[client] = state
                self._used_bytes += size

    def state_dict(self) -> State:
        return dict(self._states)

    def load_state_dict(self, state: State) -> None:
        for client in list(self._states | state):
            self.put(client, state.get(client, {}))

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _remove(self, client: str) -> None:
        state = self._states.pop(client, {})
        if isinstance(state, OnDisk):
            state.path.unlink()
        else:
            self._used_bytes -= bytes_in(state)

    def _new_file(self) -> Path:
        if not self._folder:
            self._folder = self._choose_folder()
            shutil.rmtree(self._folder, ignore_errors=True)  # A killed process leaves its own behind.
            self._folder.mkdir(parents=True)
        self._files_made += 1
        return self._folder / f"{self._files_made}.safetensors"
