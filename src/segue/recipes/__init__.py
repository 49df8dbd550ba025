"""The built-in experiments: one for each YAML file here, described by the file's first comment."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any


def __getattr__(name: str) -> Callable[[], dict[str, Any]]:
    path = Path(__file__).with_name(f"{name}.yaml")
    if not path.is_file():
        raise AttributeError(name)

    def experiment() -> dict[str, Any]:
        return {"_base_": path}

    comment = itertools.takewhile(lambda line: line.startswith("#"), path.read_text("utf-8").splitlines())
    experiment.__name__ = experiment.__qualname__ = name
    experiment.__doc__ = " ".join(line.removeprefix("# ") for line in comment)
    return experiment
