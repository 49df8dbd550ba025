"""Finding out whether an iterable dataset splits itself among workers or ranks, from the names that its code uses."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from torch.utils.data import IterableDataset

from segue import protocols
from segue.data.wrappers import AnyDataset

_NOT_THE_USERS = ("torch.", "builtins", "typing", "collections")
_ASKS_FOR_RANK = re.compile(r"\b(get_rank|RANK|dist rank)\b")


@dataclass(frozen=True)
class SelfSplitting:
    by_worker: bool = False
    by_rank: bool = False


def detect_self_splitting(dataset: AnyDataset, depth: int = 4) -> SelfSplitting:
    """Whether the code of the dataset, or of one that it wraps, asks for its worker, and for its rank."""
    if protocols.ask(protocols.Dataset, dataset).shard:
        return SelfSplitting()
    names = " ".join(_names_in_class(type(dataset)))
    findings = [SelfSplitting(by_worker="get_worker_info" in names, by_rank=bool(_ASKS_FOR_RANK.search(names)))]
    if depth:
        findings += [detect_self_splitting(inner, depth - 1) for inner in _wrapped_datasets(dataset)]
    return SelfSplitting(
        by_worker=any(finding.by_worker for finding in findings),
        by_rank=any(finding.by_rank for finding in findings),
    )


def _wrapped_datasets(dataset: AnyDataset) -> Iterator[AnyDataset]:
    for value in getattr(dataset, "__dict__", {}).values():
        candidates = value[:100] if isinstance(value, list | tuple) else [value]
        yield from (candidate for candidate in candidates if isinstance(candidate, IterableDataset))


def _names_in_class(cls: type) -> Iterator[str]:
    for owner in cls.__mro__:
        if not owner.__module__.startswith(_NOT_THE_USERS):
            for member in vars(owner).values():
                code = getattr(inspect.unwrap(member), "__code__", None)
                if code:
                    yield from _names_in_code(code, getattr(member, "__globals__", {}))


def _names_in_code(code: CodeType, namespace: dict[str, object]) -> Iterator[str]:
    """The names that a function uses, with those of the functions from `namespace` that it calls."""
    yield from code.co_names
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _names_in_code(constant, namespace)
        elif constant == "RANK":
            yield "RANK"
    for name in code.co_names:
        helper = namespace.get(name)
        if inspect.isfunction(helper):
            if helper.__module__ == "segue.dist" and name == "rank":
                yield "get_rank"
            yield from _names_in_code(helper.__code__, {})
