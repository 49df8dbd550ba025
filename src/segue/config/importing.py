"""Making a config's own folder importable, and importing the modules that it lists."""

import importlib
import os
import sys
from pathlib import Path

from segue.config import registry
from segue.config.nodes import Node, Problems
from segue.errors import describe, suggest

_config_folders: set[Path] = set()


def add_folders(folders: list[Path]) -> None:
    """Put the folders first on the import path, the last one foremost."""
    for folder in folders:
        if str(folder) not in sys.path:
            _config_folders.add(folder)
        _unload_namesakes(folder, folders)
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()


def import_modules(modules: list[Node], folders: list[Path], problems: Problems) -> None:
    for module in modules:
        try:
            importlib.import_module(module.value)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and f"{module.value}.".startswith(f"{error.name}."):
                beside = [file.stem for folder in folders for file in folder.glob("*.py")]
                message = f"there is no module named {module.value!r}.{suggest(module.value, beside)}"
            else:
                message = f"importing {module.value} failed: {describe(error)}"
            problems.add(module.origin, ("imports",), message)


def _unload_namesakes(folder: Path, in_use: list[Path]) -> None:
    """Two configs may each have a `my_parts` beside them, and each must get its own."""
    others = _config_folders.difference(in_use)
    if not others:
        return
    own = {path.stem for path in folder.glob("*.py")} | {path.parent.name for path in folder.glob("*/__init__.py")}
    for name in [name for name in sys.modules if name.partition(".")[0] in own] if own else ():
        file, top = getattr(sys.modules[name], "__file__", None), name.partition(".")[0]
        if isinstance(file, str) and file.startswith(tuple(f"{other}{os.sep}{top}" for other in others)):
            registry.forget(name)
            del sys.modules[name]
