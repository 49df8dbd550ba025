"""The built-in experiments: one for each YAML file here, described by the file's first comment."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any


def __getattr__(name: str) -> Callable[[], dict[str, Any]]:
    """The experiment `name`: a function whose config has `name.yaml` as its base."""
    path = Path(__file__).with_name(f"{name}.yaml")
    if not path.is_file():
        raise AttributeError(name)

    def experiment() -> dict[str, Any]:
        return {"_base_": path}

    experiment.__name__ = name
    experiment.__qualname__ = name
    experiment.__doc__ = _first_comment(path)
    return experiment


def _first_comment(path: Path) -> str:
    lines = path.read_text("utf-8").splitlines()
    comment = itertools.takewhile(lambda line: line.startswith("#"), lines)
    return " ".join(line.removeprefix("# ") for line in comment)
