"""For methods in which a layer's weight is computed from several parts."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from segue._utils import torch_private


class Composition:
    """Lets a method compute the weights of the trainable linear and convolutional layers. No key changes."""

    def __init__(self, task: nn.Module) -> None:
        self.compose: Callable[[str, Tensor], Tensor] | None = None
        """From a key and the layer's own weight to the one that it uses. While None, the layers are as they were."""
        self.own_weights: dict[str, Tensor] = {}
        self._swapped_out: dict[str, Tensor] = {}
        self._hooks = ExitStack()
        for key, layer in _composable_layers(task).items():
            self.own_weights[key] = layer.weight.detach()
            self._hooks.enter_context(layer.register_forward_pre_hook(partial(self._before_forward, key)))
            self._hooks.enter_context(layer.register_forward_hook(partial(self._after_forward, key), always_call=True))

    def close(self) -> None:
        self._hooks.close()

    def _before_forward(self, key: str, layer: nn.Linear, inputs: object) -> None:
        if self.compose:
            self._swapped_out[key] = layer.weight
            torch_private.swap_parameter(layer, "weight", self.compose(key, layer.weight))

    def _after_forward(self, key: str, layer: nn.Linear, inputs: object, outputs: object) -> None:
        if key in self._swapped_out:
            torch_private.swap_parameter(layer, "weight", self._swapped_out.pop(key))


def _composable_layers(task: nn.Module) -> dict[str, nn.Linear | torch_private.Convolution]:
    """By the key of their weight, which must train and be tied to no other."""
    uses = Counter(id(parameter) for _, parameter in task.named_parameters(remove_duplicate=False))
    # Attention reads its output layer's weight without calling the layer.
    never_called = [module.out_proj for module in task.modules() if isinstance(module, nn.MultiheadAttention)]
    layers: dict[str, nn.Linear | torch_private.Convolution] = {}
    for name, module in task.named_modules():
        if isinstance(module, nn.Linear | torch_private.Convolution) and module not in never_called:
            weight = torch_private.registered_parameter(module, "weight")
            if weight is not None and weight.requires_grad and uses[id(weight)] == 1:
                layers[f"{name}.weight"] = module
    return layers


def per_row(weight: Tensor) -> tuple[int, ...]:
    """The shape of one factor for each output."""
    return len(weight), *[1] * (weight.ndim - 1)
