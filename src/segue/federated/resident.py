"""The one model in memory, through which every client's weights pass."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from segue._utils import patterns
from segue.optim.freezing import frozen_keys

Weights = dict[str, Tensor]
ADDED = "federated"
"""The task's attribute for a method's own parameters."""


class Resident:
    """`shared` and `local` are the keys that training moves. Frozen weights are everywhere alike, and never travel."""

    def __init__(self, task: nn.Module, local: Iterable[str]) -> None:
        frozen, local, seen = frozen_keys(task), set(local), set()
        # A module may replace a buffer, so each is looked up afresh.
        self._places: dict[str, tuple[nn.Module, str]] = {}
        for key, tensor in task.state_dict(keep_vars=True).items():
            owner, _, name = key.rpartition(".")
            # A buffer with infinities is an attention mask, and constant.
            if key not in frozen and id(tensor) not in seen and name != "_extra_state" and not tensor.isinf().any():
                self._places[key] = task.get_submodule(owner), name
                seen.add(id(tensor))
        self.local = [key for key in self._places if key in local or key.startswith(f"{ADDED}.")]
        self.shared = [key for key in self._places if key not in set(self.local)]
        self.parameters = {key: each for key, each in task.named_parameters() if key in self._places}

    def get(self, keys: Iterable[str] | None = None) -> Weights:
        """Copies; of all by default."""
        return {key: getattr(*self._places[key]).detach().clone() for key in (self._places if keys is None else keys)}

    @torch.no_grad()
    def put(self, weights: Weights) -> None:
        for key, tensor in weights.items():
            if key in self._places:  # A client's stored weights may be from before an accepted change.
                getattr(*self._places[key]).copy_(tensor)

    def local_is_finite(self) -> bool:
        return is_finite(getattr(*self._places[key]) for key in self.local)


def is_finite(tensors: Iterable[Tensor]) -> bool:
    """A sum is far cheaper than a test of every entry, and is finite only if all of them are."""
    return math.isfinite(sum(each.detach().sum(dtype=torch.float32) for each in tensors if each.is_floating_point()))


def keys_matching(task: nn.Module, wanted: list[str]) -> set[str]:
    """The parameters that the patterns match, and the buffers of their modules."""
    chosen = set(patterns.select(task, wanted))
    owners = {key.rpartition(".")[0] for key in chosen}
    buffers = [key for key, _ in task.named_buffers()]
    return chosen | {
        key for key in buffers if key.rpartition(".")[0] in owners or any(patterns.covers(each, key) for each in wanted)
    }


class Composition:
    """Lets a method compute the weights of the trainable linear and convolutional layers. No key changes."""

    def __init__(self, task: nn.Module) -> None:
        uses = Counter(id(each) for _, each in task.named_parameters(remove_duplicate=False))
        # Attention reads its output layer's weight without calling the layer.
        bypassed = [each.out_proj for each in task.modules() if isinstance(each, nn.MultiheadAttention)]
        self.layers = {
            f"{name}.weight": module
            for name, module in task.named_modules()
            if isinstance(module, nn.Linear | nn.modules.conv._ConvNd) and module not in bypassed
            if uses[id(module._parameters.get("weight"))] == 1 and module.weight.requires_grad
        }
        self.compose: Callable[[str, Tensor], Tensor] | None = None
        """From a key and the layer's own weight to the one that it uses. While None, the layers are as they were."""
        self._hooks, self._own = ExitStack(), dict[str, Any]()
        for key, layer in self.layers.items():
            self._hooks.enter_context(layer.register_forward_pre_hook(partial(self._swap_in, key)))
            self._hooks.enter_context(layer.register_forward_hook(partial(self._swap_out, key), always_call=True))

    def _swap_in(self, key: str, layer: Any, inputs: Any) -> None:
        if self.compose:
            self._own[key] = layer.weight
            layer._parameters["weight"] = self.compose(key, layer.weight)

    def _swap_out(self, key: str, layer: Any, inputs: Any, outputs: Any) -> None:
        if key in self._own:
            layer._parameters["weight"] = self._own.pop(key)

    def close(self) -> None:
        self._hooks.close()


def per_row(weight: Tensor) -> tuple[int, ...]:
    """The shape of one factor for each output."""
    return len(weight), *[1] * (weight.ndim - 1)
