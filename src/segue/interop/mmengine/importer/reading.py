"""An OpenMMLab config as plain data, through MMEngine's own loader."""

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
    """Executes the file. `options` are `key=value`, as `--cfg-options` takes them."""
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
        mmengine.DictAction([], "options")(None, parsed, list(options))
        config.merge_from_dict(parsed.options)
    except (Exception, SystemExit) as error:
        raise InputError(f"MMEngine cannot load {path}: {describe(error)}") from error
    return _plain(config._to_lazy_dict())


def _plain(value: Any, key: Any = None) -> Any:
    """An object that the file imports becomes its import path, marked unless it is a `type`."""
    if isinstance(value, dict):
        return {name: _plain(item, name) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_plain(item) for item in value)
    if isinstance(value, list | range):
        return [_plain(item) for item in value]
    if type(value).__name__ in ("LazyObject", "LazyAttr"):
        path = f"{value.module}.{value}"
    elif type(value).__name__ == "dtype" and str(value).startswith("torch."):
        path = str(value)
    elif _is_importable(value):
        path = f"{value.__module__}.{value.__name__}"
    else:
        return value.tolist() if hasattr(value, "tolist") else str(value) if isinstance(value, Path) else value
    return path if key == "type" else {"_object_": path}


def _is_importable(value: Any) -> bool:
    module = sys.modules.get(getattr(value, "__module__", ""))
    return callable(value) and getattr(module, getattr(value, "__name__", ""), None) is value
