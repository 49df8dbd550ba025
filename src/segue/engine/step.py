"""The standard step: for each phase, the gradient of the global batch and one update."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from segue import dist
from segue._utils.notices import warn
from segue.data.batches import MicroBatch
from segue.engine import losses
from segue.engine.context import Context
from segue.errors import InputError
from segue.optim.fused import step_directly
from segue.optim.optimizers import Phase
from segue.runtime.runtime import outputs_of


class StandardStep:
    """Accumulates over the micro-batches, transforms the gradients, and steps the optimizers."""

    seeds_itself = True

    def __init__(self) -> None:
        self.terms: set[str] = set()
        """The loss terms seen so far."""

    def __call__(self, ctx: Context) -> None:
        for phase in ctx.optimization.phases:
            if ctx.step % phase.every == 0 and phase.optimizers:
                ctx.phase = phase.name
                self._run(ctx, phase)
        ctx.phase = None

    def _run(self, ctx: Context, phase: Phase) -> None:
        counts = [losses.counts_of(ctx, part) for part in ctx.batch.parts]
        everyones = losses.over_all_processes(counts)
        gradients = partial(self._gradients, ctx, phase, counts, everyones)
        loss = gradients(True)
        scaler = ctx.runtime.precision.scaler
        for index, optimizer in enumerate(phase.optimizers):
            if not type(optimizer).__module__.startswith("torch.optim"):
                ctx.reseed("update", phase.name or "", index)  # It may draw, and then all processes must draw alike.
            if scaler and _needs_closure(type(optimizer).step):
                raise InputError(
                    f"{type(optimizer).__name__} needs a closure, which fp16 cannot scale; use bf16 or fp32"
                )
            if scaler:
                # It refuses an optimizer without gradients, as after a batch in which nothing counts.
                if any(each.grad is not None for group in optimizer.param_groups for each in group["params"]):
                    scaler.step(optimizer)
            elif _needs_closure(type(optimizer).step):
                optimizer.step(_closure(loss, gradients))
            elif not step_directly(optimizer):
                optimizer.step()
        if scaler:
            scaler.update(None if any(each.grad is not None for each in phase.parameters) else scaler.get_scale())
        ctx.timer.lap("optimizer")

    def _gradients(
        self, ctx: Context, phase: Phase, counts: list[losses.Counts], everyones: list[losses.Counts], record: bool
    ) -> list[Tensor]:
        """Leave the final gradients on the parameters, and return this process's parts of the loss."""
        runtime, parts, scaler = ctx.runtime, ctx.batch.parts, ctx.runtime.precision.scaler
        if runtime.lockstep and len(everyones) != len(parts) * dist.size():
            raise InputError("a whole micro-batch is unreadable, and this strategy needs one on every process")
        ctx.optimization.clear_gradients()
        runtime.strategy.start_gradients(phase.parameters)
        found = []
        for part, own in zip(parts, counts, strict=True):
            runtime.start_pass(part is parts[-1], part.filler)
            ctx.reseed("pass", phase.name or "", part.index)
            if runtime.lockstep and 0 in own.values():
                with outputs_of(ctx.task) as outputs:
                    loss = self._loss(ctx, part, own, everyones, record, outputs)
            else:
                loss = self._loss(ctx, part, own, everyones, record, None)
            ctx.timer.lap("loss")
            if loss is not None and loss.requires_grad:
                runtime.strategy.backward(
                    scaler.scale(loss) if scaler else loss, phase.parameters if phase.name else None
                )
                found.append(loss)
            ctx.timer.lap("backward")
        runtime.strategy.finish_gradients()
        ctx.timer.lap("backward")
        if runtime.device.type == "cpu" and dist.size() == 1:
            ctx.meter.settle()  # It costs nothing here, and catches a non-finite loss before it reaches the weights.
        if scaler:
            # It starts lazily, and this process may have had no pass.
            scaler.scale(torch.zeros((), device=runtime.device))
            for optimizer in phase.optimizers:
                scaler.unscale_(optimizer)
        if record and ctx.logs_this_step:
            _log_gradient_norm(ctx, phase)
        for transform in ctx.optimization.gradient_transforms:
            ctx.reseed("gradients", phase.name or "")
            transform(phase.parameters)
        return found

    def _loss(
        self,
        ctx: Context,
        part: MicroBatch,
        own: losses.Counts,
        everyones: list[losses.Counts],
        record: bool,
        outputs: list[Tensor] | None,
    ) -> Tensor | None:
        """The weighted sum of the terms, each scaled by this micro-batch's share of its count."""
        with ctx.runtime.precision.autocast(), ctx.meter.muted(part.filler or not record):
            terms = losses.terms_of(ctx.task.loss(part.data, ctx))
            for extra in ctx.extra_losses:
                terms = terms | losses.terms_of(extra(part.data, ctx))
        total, trains = None, False
        for term, value in terms.items():
            name = ctx.phase if ctx.phase and term == "loss" else term
            count = losses.count_for(own, term)
            if name not in self.terms and len(terms) > 1 and count != 0 and not value.requires_grad and value:
                warn(f"the loss term {name!r} has no gradient, but is added to the loss; ctx.log would only log it")
            self.terms.add(name)
            trains |= value.requires_grad
            if count == 0:
                if outputs is not None and any(losses.count_for(each, term) != 0 for each in everyones):
                    total = _idle(value, outputs) + (0 if total is None else total)
                continue
            weight = losses.weight_of(ctx, name)
            if record:
                # The parts of a sum add up to one observation.
                real = sum(losses.count_for(each, term) is None for each in everyones) if count is None else 1
                ctx.meter.add_loss(ctx.step + 1, name, value * real if real > 1 else value, count or 1 / real, weight)
            if count is not None and len(everyones) > 1:
                weight *= count / sum(losses.count_for(each, term) or 0 for each in everyones)
            scaled = value if weight == 1 else value * weight
            total = scaled if total is None else total + scaled
        if terms and not trains and ctx.step == 0 and len(everyones) == 1 and total is not None:
            raise InputError(
                "the loss depends on no trainable parameter: is it detached, or is all that it uses frozen?"
            )
        return total


class _Visit(torch.autograd.Function):
    """Zero, with no gradient. The backward pass still reaches the term, where a sharded task gathers its weights."""

    @staticmethod
    def forward(context: Any, term: Tensor) -> Tensor:
        return term.new_zeros(())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        return None


def _idle(term: Tensor, outputs: list[Tensor]) -> Tensor:
    """A zero whose backward pass communicates as the term's would. A mean over nothing is NaN, and is bypassed."""
    if term.isfinite():
        return term * 0
    return _Visit.apply(term) + sum(output.sum() * 0 for output in outputs if output.requires_grad)


def _log_gradient_norm(ctx: Context, phase: Phase) -> None:
    gradients = [each.grad for each in phase.parameters if each.grad is not None and not each.grad.is_sparse]
    norm = torch.nn.utils.get_total_norm(gradients)
    whole = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
    if dist.rank() == 0:
        ctx.log(f"train/grad_norm/{phase.name}" if phase.name else "grad_norm", whole)


@cache
def _needs_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def _closure(first: list[Tensor], gradients: Callable[[bool], list[Tensor]]) -> Callable[[], float]:
    """For L-BFGS. Its first call finds the gradients already there."""
    ready = [first]

    def closure() -> float:
        parts = ready.pop() if ready else gradients(False)
        return float(dist.all_reduce(sum(float(part.detach()) for part in parts)))

    return closure
