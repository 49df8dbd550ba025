"""Reads an OpenMMLab config as plain data, through MMEngine's own loader."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from segue._utils.extras import require
from segue.errors import InputError, describe


def read(path: Path, options: Sequence[str] = ()) -> dict[str, Any]:
    """Executes a config file, and returns its settings. `options` are `key=value`, as `--cfg-options` takes them."""
    mmengine = require("mmengine")
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    for option in options:
        if "=" not in option:
            raise InputError(f"an option is written KEY=VALUE, not {option!r}")
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "pkg_resources")
            config = mmengine.Config.fromfile(path, import_custom_modules=False)
        parsed = argparse.Namespace()
        parse_options = mmengine.DictAction([], "options")  # The argparse action behind `--cfg-options`.
        parse_options(None, parsed, list(options))
        config.merge_from_dict(parsed.options)
    except (Exception, SystemExit) as error:
        raise InputError(f"MMEngine cannot load {path}: {describe(error)}") from error
    return _to_plain(config._to_lazy_dict())


def _to_plain(value: Any, key: object = None) -> Any:
    """The value of `key` as plain data.

    An object that the file imports becomes `{"_object_": its import path}`, or just the path if it is a `type`.
    """
    if isinstance(value, dict):
        return {name: _to_plain(item, name) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_to_plain(item) for item in value)
    if isinstance(value, list | range):
        return [_to_plain(item) for item in value]
    if path := _import_path(value):
        return path if key == "type" else {"_object_": path}
    if hasattr(value, "tolist"):  # An array or a number of NumPy's or torch's.
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    return value


def _import_path(value: Any) -> str | None:
    """The path by which an object can be imported again, if it has one."""
    type_name = type(value).__name__
    if type_name in ("LazyObject", "LazyAttr"):  # MMEngine's stand-ins for what a config file imports.
        return f"{value.module}.{value}"
    if type_name == "dtype" and str(value).startswith("torch."):
        return str(value)
    if _is_importable(value):
        return f"{value.__module__}.{value.__name__}"
    return None


def _is_importable(value: object) -> bool:
    """Whether the value is a class or function that its module holds under its name."""
    if not callable(value):
        return False
    module = sys.modules.get(getattr(value, "__module__", ""))
    name = getattr(value, "__name__", "")
    return getattr(module, name, None) is value
