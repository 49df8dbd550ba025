"""Libraries that only some components need."""

from importlib import import_module
from typing import Any

from segue.errors import InputError


def require(module: str, packages: str | None = None) -> Any:
    """The module, or an error with the command that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        top = module.partition(".")[0]
        if error.name not in (module, top):
            raise
        raise InputError(f"this needs {top}, which is not installed. Run: pip install {packages or top}") from error
