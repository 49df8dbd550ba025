"""The conditions under which OpenMMLab's code runs, without a Runner to set them up."""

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
    """Inside the block, a `type` is looked up in this package's registries."""
    with DefaultScope.overwrite_default_scope(scope), redirect_stdout(sys.stderr):
        yield


def restored(data: Any) -> Any:
    """Config data as MMEngine had it, with the tuples and objects that YAML cannot hold."""
    if isinstance(data, list):
        return [restored(item) for item in data]
    if not isinstance(data, dict):
        return data
    if "_tuple_" in data:
        return tuple(restored(data["_tuple_"]))
    if "_object_" in data:
        return resolve_name(data["_object_"])
    return ConfigDict({key: restored(value) for key, value in data.items()})
