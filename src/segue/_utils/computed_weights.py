"""Weights that a module computes from stored parameters, as under weight norm, spectral norm or pruning."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from segue._utils import torch_private

_SETTLING_PASSES = 15
"""As many power iterations as torch's spectral norm takes when it is applied."""


@dataclass(frozen=True)
class ComputedWeight:
    module: nn.Module
    name: str
    """The plain name, such as `weight`."""
    sources: dict[str, nn.Parameter]
    """The parameters that stand in its place, by their names within the module."""
    state_keys: list[str]
    """All in the module's state that it is computed from, buffers included."""
    hook: Callable[..., object] | None = None
    """What computes it before each pass, unless a parametrization does."""

    @property
    def is_pruned(self) -> bool:
        return isinstance(self.hook, BasePruningMethod)

    def value(self) -> Tensor:
        """Computed in evaluation mode, so that nothing moves."""
        with _in_mode(self.module, training=False):
            return self._compute().detach().clone(memory_format=torch.contiguous_format)

    @torch.no_grad()
    def assign(self, values: Tensor) -> bool:
        """Set the sources as applying the method to a plain weight would. False if it has no inverse for that."""
        sources = list(self.sources.values())
        if isinstance(self.hook, WeightNorm):
            magnitude, direction = sources
            magnitude.copy_(torch.norm_except_dim(values, 2, self.hook.dim))
            direction.copy_(values)
        elif self.hook:
            sources[0].copy_(values)
        else:
            return self._assign_through_inverse(values)
        return True

    def settle(self) -> None:
        """Let an estimate that follows the weight, as spectral norm's does, catch up with new values."""
        with _in_mode(self.module, training=True):
            for _ in range(_SETTLING_PASSES):
                self._compute()

    def _assign_through_inverse(self, values: Tensor) -> bool:
        chain = self.module.get_submodule(f"parametrizations.{self.name}")
        try:
            if all(hasattr(link, "right_inverse") for link in chain.children()):
                setattr(self.module, self.name, values.clone())
                return True
        except NotImplementedError:
            pass
        # When torch applies a parametrization that has no inverse, it stores the plain weight as it is.
        for source in self.sources.values():
            if source.shape == values.shape:
                source.copy_(values)
        return torch.equal(self.value(), values)

    @torch.no_grad()
    def _compute(self) -> Tensor:
        if self.hook:
            self.hook(self.module, ())
        return getattr(self.module, self.name)


def computed_weights(root: nn.Module) -> dict[str, ComputedWeight]:
    """By plain name, relative to the root."""
    weights = {}
    for prefix, module in root.named_modules(remove_duplicate=False):
        for weight in (*_parametrized(module), *_set_by_hooks(module)):
            weights[f"{prefix}.{weight.name}".lstrip(".")] = weight
    return weights


def _parametrized(module: nn.Module) -> Iterator[ComputedWeight]:
    if not parametrize.is_parametrized(module):
        return
    for name, chain in module.get_submodule("parametrizations").named_children():
        prefix = f"parametrizations.{name}"
        if sources := dict(chain.named_parameters(prefix, recurse=False)):
            yield ComputedWeight(module, name, sources, list(chain.state_dict(prefix=f"{prefix}.")))


def _set_by_hooks(module: nn.Module) -> Iterator[ComputedWeight]:
    for hook in torch_private.forward_pre_hooks(module):
        if isinstance(hook, WeightNorm):
            name = hook.name
            suffixes = ["g", "v"]
        elif isinstance(hook, SpectralNorm):
            name = hook.name
            suffixes = ["orig", "u", "v"]
        elif isinstance(hook, BasePruningMethod):
            name = torch_private.pruned_name(hook)
            suffixes = ["orig", "mask"]
        else:
            continue
        keys = [f"{name}_{suffix}" for suffix in suffixes]
        parameters = dict(module.named_parameters(recurse=False))
        buffers = dict(module.named_buffers(recurse=False))
        sources = {key: parameters[key] for key in keys if key in parameters}
        # Where one hook computes the source of another, only the stored names reach the parameters.
        if sources and all(key in parameters or key in buffers for key in keys):
            yield ComputedWeight(module, name, sources, keys, hook)


@contextmanager
def _in_mode(root: nn.Module, training: bool) -> Iterator[None]:
    modes = {module: module.training for module in root.modules()}
    for module in modes:
        module.training = training
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
