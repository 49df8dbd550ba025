"""Collectives for your own components. On one process they do nothing, so the same code runs everywhere."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as torch_dist
from torch import Tensor

from segue._utils import trees

__all__ = ["all_gather", "all_reduce", "barrier", "broadcast", "rank", "rank_zero_first", "size"]

T = TypeVar("T")

# A dead peer closes its sockets and is noticed at once, so this only bounds how long a live one may work alone.
_PATIENCE = timedelta(days=7)
_SMALL = 512
_alone = ContextVar("alone", default=False)
_host_groups: dict[Any, Any] = {}


def rank() -> int:
    return torch_dist.get_rank() if torch_dist.is_initialized() and not _alone.get() else 0


def size() -> int:
    return torch_dist.get_world_size() if torch_dist.is_initialized() and not _alone.get() else 1


@contextmanager
def alone() -> Iterator[None]:
    """Inside the block this process is the only one, as it is while it stands for a federation's client."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def barrier() -> None:
    if size() > 1:
        torch_dist.barrier(_host_group())


def all_reduce(value: Tensor | float, op: Literal["sum", "mean", "min", "max"] = "sum") -> Tensor:
    """The reduction over all processes, as a new tensor."""
    result = torch.as_tensor(value).detach().clone(memory_format=torch.contiguous_format)
    operation = getattr(torch_dist.ReduceOp, "SUM" if op == "mean" else op.upper())
    if size() > 1:
        torch_dist.all_reduce(result, operation, _host_group() if result.is_cpu else None)
    return result / size() if op == "mean" else result


def all_gather(value: T) -> list[T]:
    """Every process's value, by rank: tensors of any shape, or anything that pickles. Tensors arrive on the CPU."""
    if size() == 1:
        return [value]
    # A view would take its whole storage along.
    message = pickle.dumps(trees.map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), value))
    # Most messages are a few numbers, and fit in the exchange that tells their lengths.
    heads = _exchange(len(message).to_bytes(8, "little") + message[:_SMALL], 8 + _SMALL)
    lengths = [int.from_bytes(head[:8], "little") for head in heads]
    messages = [head[8:] for head in heads] if max(lengths) <= _SMALL else _exchange(message, max(lengths))
    return [pickle.loads(each[:length]) for each, length in zip(messages, lengths, strict=True)]


def broadcast(value: T, source: int = 0) -> T:
    """The value that the process `source` has."""
    return all_gather(value if rank() == source else None)[source]  # type: ignore[return-value]


@contextmanager
def rank_zero_first() -> Iterator[None]:
    """The other processes run the block once rank 0 has, so that it alone downloads."""
    if rank() != 0:
        barrier()
    yield
    if rank() == 0:
        barrier()


def _exchange(message: bytes, width: int) -> list[bytes]:
    own = torch.frombuffer(bytearray(message.ljust(width, b"\0")), dtype=torch.uint8)
    received = [torch.empty_like(own) for _ in range(size())]
    torch_dist.all_gather(received, own, _host_group())
    return [each.numpy().tobytes() for each in received]


def _host_group() -> Any:
    """A gloo group beside the default one, so that agreeing on a number never waits for a GPU."""
    world = torch_dist.group.WORLD
    if world not in _host_groups:
        _host_groups.clear()
        _host_groups[world] = torch_dist.new_group(backend="gloo", timeout=_PATIENCE)
    return _host_groups[world]
