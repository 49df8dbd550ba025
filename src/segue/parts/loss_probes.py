"""Finding out what a loss expects, by calling a copy of it on a few made-up rows."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType
from typing import TypeVar

import torch
from torch import Tensor, nn

from segue import toolkit

Loss = Callable[[Tensor, Tensor], Tensor]
T = TypeVar("T")

_ROWS = 4
_CONFIDENT_LOGIT = 6.0
_SMALL = 1e-5


@dataclass(frozen=True)
class TargetFit:
    """What must be done to the targets before a loss can compare them with the outputs, one for one."""

    reshape: bool = False
    cast: bool = False

    def apply(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.reshape:
            targets = targets.reshape(outputs.shape)
        return targets.to(_full_precision(outputs.dtype)) if self.cast else targets


def are_paired(outputs: object, targets: object) -> bool:
    """Whether there is one target for each output. The shapes may differ by dimensions of size one."""
    if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor) or not outputs.is_floating_point():
        return False
    if outputs.is_sparse or targets.is_sparse or not outputs.ndim or not targets.ndim:
        return False
    return len(outputs) == len(targets) and outputs.squeeze().shape == targets.squeeze().shape


class LossProbe:
    """For outputs and targets that `are_paired`. The made-up rows have their shapes and types."""

    def __init__(self, loss: Loss, outputs: Tensor, targets: Tensor) -> None:
        self._loss = _copy_on_cpu(loss)
        self._dtype = _full_precision(outputs.dtype)
        self._shape = (_ROWS, *outputs.shape[1:])
        rows = torch.arange(_ROWS).unsqueeze(1)
        places = torch.arange(math.prod(outputs.shape[1:]))
        self._is_true = ((rows >= _ROWS // 2) ^ (places % 3 == 2)).reshape(self._shape)
        self._unsure = (0.15 + 0.2 * rows * (places % 3 < 2) + 0.03 * (places % 3)).reshape(self._shape)
        self._targets = self._is_true.to(targets.dtype).reshape(_ROWS, *targets.shape[1:])
        self.fit = TargetFit()
        self.broadcasts = False
        """Whether it runs on the targets as they are, but compares every output with every target."""
        if outputs.shape != targets.shape or self._dtype != targets.dtype:
            self.fit = self._find_fit()

    def takes_probabilities(self) -> bool | None:
        """Whether right answers near 0 and 1 suit it better than confident logits do. None if that cannot be told."""
        logits = torch.where(self._is_true, _CONFIDENT_LOGIT, -_CONFIDENT_LOGIT)
        for_logits = self._value(logits, self._targets, self.fit)
        for_probabilities = self._value(torch.where(self._is_true, 1 - _SMALL, _SMALL), self._targets, self.fit)
        if for_probabilities is None or for_probabilities < 0:
            return None
        return for_logits is None or not 0 <= for_logits < for_probabilities - 100 * _SMALL

    def ignores_common_shift(self) -> bool:
        """A loss that takes a softmax over the classes does. One that treats each label by itself does not."""
        plain = self._value(self._unsure, self._targets, self.fit)
        return _are_close(plain, self._value(self._unsure + 0.1, self._targets, self.fit))

    def _find_fit(self) -> TargetFit:
        """The least that makes the loss work without comparing every output with every target."""
        for fit in (TargetFit(), TargetFit(reshape=True), TargetFit(cast=True), TargetFit(reshape=True, cast=True)):
            value = self._value(self._unsure, self._targets, fit)
            with_other_targets = self._value(self._unsure, self._targets.flip(0), fit)
            if value is not None and not _are_close(value, with_other_targets):
                return fit
            self.broadcasts |= value is not None and not fit.reshape and self._targets.shape != self._shape
        return TargetFit()

    def _value(self, outputs: Tensor, targets: Tensor, fit: TargetFit) -> float | None:
        """None if the loss or its backward pass fails."""
        with toolkit.preserved(), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            torch.default_generator.manual_seed(0)
            outputs = outputs.to(self._dtype, copy=True).requires_grad_()
            try:
                with warnings.catch_warnings(action="ignore"):
                    value = self._loss(outputs, fit.apply(outputs, targets))
                    torch.autograd.grad(value, outputs)
            except Exception:
                return None
        return float(value.detach()) if value.isfinite() else None


def copy_of(loss: Loss) -> Loss:
    """A loss may keep state: in a module, in bound arguments or in a closure."""
    if isinstance(loss, partial):
        return partial(copy_of(loss.func), *loss.args, **_copy_if_possible(loss.keywords))
    if not isinstance(loss, FunctionType):
        return _copy_if_possible(loss)
    cells = tuple(CellType(_copy_if_possible(cell.cell_contents)) for cell in loss.__closure__ or ())
    function = FunctionType(loss.__code__, loss.__globals__, None, _copy_if_possible(loss.__defaults__), cells)
    function.__kwdefaults__ = loss.__kwdefaults__
    return function


def _copy_if_possible(value: T) -> T:
    try:
        return copy.deepcopy(value)
    except Exception:
        return value


def _copy_on_cpu(loss: Loss) -> Loss:
    """On a GPU, a failed check inside a kernel would end the process."""
    copied = copy_of(loss)
    if isinstance(copied, partial):
        return partial(copied, **toolkit.to_device(copied.keywords, torch.device("cpu")))
    return copied.cpu() if isinstance(copied, nn.Module) and copied is not loss else copied


def _are_close(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and math.isclose(first, second, rel_tol=1e-5)


def _full_precision(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
