"""Sets up what OpenMMLab's code expects from a Runner: its logger, its default scope and its config objects."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pkgutil import resolve_name
from typing import Any

from mmengine import ConfigDict, DefaultScope, MMLogger

# MMEngine logs everything to stdout, which is for results. This handler prints warnings to stderr.
MMLogger.get_current_instance().handlers = [logging.lastResort]  # type: ignore[list-item]


@contextmanager
def scoped(scope: str | None) -> Iterator[None]:
    """Inside the block, MMEngine looks a `type` up in the registries of the package `scope`, and prints to stderr."""
    with DefaultScope.overwrite_default_scope(scope), redirect_stdout(sys.stderr):
        yield


def restored(data: Any) -> Any:
    """Config data as MMEngine had it, with the tuples and objects that the importer had to encode for YAML."""
    if isinstance(data, list):
        return [restored(item) for item in data]
    if not isinstance(data, dict):
        return data
    if "_tuple_" in data:
        return tuple(restored(data["_tuple_"]))
    if "_object_" in data:
        return resolve_name(data["_object_"])
    return ConfigDict({key: restored(value) for key, value in data.items()})
