"""Libraries that only some components need."""

from importlib import import_module
from typing import Any

from segue.errors import InputError


def require(module: str, packages: str | None = None) -> Any:
    """Import an optional library. If it is not installed, raise an InputError with the command that installs it.

    Args:
        module: The module's import path.
        packages: What to give to `pip install`. By default it is the first part of the import path.

    Example:
        >>> require("json").dumps([1])
        '[1]'
        >>> require("my_reader.video", "my-reader")
        Traceback (most recent call last):
        segue.errors.InputError: this needs my_reader, which is not installed. Run: pip install my-reader
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        library = module.partition(".")[0]
        if error.name not in (module, library):
            raise  # The library is there, and something that it imports is not.
        command = f"pip install {packages or library}"
        raise InputError(f"this needs {library}, which is not installed. Run: {command}") from error
