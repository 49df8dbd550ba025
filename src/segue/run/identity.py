"""What a stage is: the settings that affect its result, in a form that ignores spelling, defaults and location."""

import dataclasses
import hashlib
import inspect
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from segue._utils.durations import Duration
from segue.config import catalog, registry
from segue.config.nodes import KeyPath, dotted
from segue.config.settings import Settings
from segue.config.signatures import signature_of
from segue.config.spec import AsIs, Section, Spec, qualified_name, render, walk
from segue.errors import is_users

VERSION = 1
_ABSENT = "(default)"
_PLACES = ("root", "path", "paths", "dir", "folder", "file", "files")


def essence(settings: Settings) -> dict[str, Any]:
    """Defaults are left out, so that a setting added in a later release changes no identity."""
    found = _plain(settings, ())
    found.pop("start_from", None)  # What these point at counts, and not where it lies.
    for entry in found["pretrained"] if isinstance(found.get("pretrained"), list) else [found.get("pretrained", {})]:
        entry.pop("source", None)
    hooks = {name: spec for name, spec in found.pop("hooks", {}).items() if not _watches_only(settings.hooks[name])}
    if hooks:
        found |= {"hooks": hooks}
    if any(_acts_on_metrics(value) for _, value in walk(settings)):
        found |= _observation(settings)
    # These act in the order in which they are written.
    for key in ("hooks", "param_groups", "optimizers", "phases", "init"):
        if len(found.get(key, ())) > 1:
            found[f"order_of_{key}"] = ", ".join(found[key])
    if len(clients := found.get("federation", {}).get("clients", ())) > 1:
        found["order_of_clients"] = ", ".join(clients)
    return json.loads(json.dumps(found, default=repr))


def _observation(settings: Settings) -> dict[str, Any]:
    """How the stage is scored."""
    return {"evaluate": _plain(settings.evaluate, ()), "splits": _plain(settings.data.splits, ("data",))}


def circumstances(settings: Settings) -> str:
    """A digest of what is no part of the identity, but still changes a stage's scores, its log or its last bits."""
    runtime, micro_batch_size = settings.runtime, settings.data.train.micro_batch_size
    switches = [runtime.device, runtime.compile, runtime.channels_last, runtime.deterministic, render(runtime.strategy)]
    # A fingerprint cannot tell two copies of a dataset with other content apart, so here their places count.
    data = [render(value) for path, value in walk(settings.data) if path[-1:] == ("dataset",)]
    scoring = _observation(settings), str(settings.log.every)
    return digest(scoring, data, render(settings.federation), micro_batch_size, switches)


def has_method(component: Any, name: str) -> bool:
    return hasattr(_subject(component), name)


def digest(*content: Any) -> str:
    with_text_keys = json.loads(json.dumps([VERSION, *content], default=repr))  # Numbers do not sort beside text.
    text = json.dumps(with_text_keys, sort_keys=True)
    return f"{VERSION}-{hashlib.sha256(text.encode()).hexdigest()[:20]}"


def differences(old: Any, new: Any, written: Any = None, path: KeyPath = ()) -> Iterator[str]:
    """`written` is `new` as the config has it, with the values that equal their defaults."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            nested = isinstance(old.get(key, new.get(key)), dict) and not path and key != "schedule"
            absent: Any = {} if nested else _ABSENT
            own = written.get(key) if isinstance(written, dict) else None
            yield from differences(old.get(key, absent), new.get(key, absent), own, (*path, key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, None, (*path, index))
    elif old != new and repr(old) != repr(new):
        new = f"{written} {_ABSENT}" if new == _ABSENT and written is not None else new
        yield f"{dotted(path)}: {str(old)[:200]} -> {str(new)[:200]}"


def source_digests(settings: Settings) -> dict[str, str]:
    """For each component of the user's, a digest of its source and that of its base classes."""
    found = {}
    for _, value in walk(settings):
        for part in getattr(value.factory, "__mro__", [value.factory]) if isinstance(value, Spec) else ():
            with suppress(OSError, TypeError, SyntaxError):
                if is_users(inspect.getfile(part)):
                    found[qualified_name(part)] = hashlib.sha256(inspect.getsource(part).encode()).hexdigest()[:16]
    return found


def _plain(value: Any, path: KeyPath) -> Any:
    if isinstance(value, Section):
        found = {}
        for each in dataclasses.fields(value):  # type: ignore[arg-type]
            default = each.default if each.default_factory is dataclasses.MISSING else each.default_factory()
            own = None if each.metadata["incidental"] else _plain(getattr(value, each.name), (*path, each.name))
            if own in (None, {"type": each.metadata["implied"]}):
                continue
            if default is dataclasses.MISSING or own != _plain(default, ()):
                found[each.name] = own
        return found
    if isinstance(value, Spec):
        return _plain_spec(value, path)
    if isinstance(value, AsIs) and isinstance(value.written, dict) and "dataset" in path:
        return _plain(value.written, path)
    if isinstance(value, dict):
        return {str(key): _plain(child, (*path, key)) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(child, path) for child in value]
    if isinstance(value, Duration):
        return str(value).replace("rounds", "steps")
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str | PurePath) and "dataset" in path:
        return _without_location(value, str(path[-1]))
    return render(value)


def _plain_spec(spec: Spec, path: KeyPath) -> dict[str, Any]:
    parameters, incidental = signature_of(spec.receiver).parameters, getattr(spec.factory, "incidental", ())
    found: dict[str, Any] = {"type": _one_name(spec)} | ({"_partial_": True} if spec.partial else {})
    for name, argument in (spec.arguments | spec.extras).items():
        own, default = _plain(argument, (*path, name)), parameters[name].default if name in parameters else ...
        comparable = isinstance(default, str | int | float | tuple | list | Duration | PurePath | None)
        if name not in incidental and own is not ... and not (comparable and own == _plain(default, (*path, name))):
            found[name] = own
    if spec.kind == "task" and len(found.get("losses") or ()) > 1 and isinstance(found["losses"], dict):
        found["order_of_losses"] = ", ".join(found["losses"])  # It is the order of a sum.
    return found


def _one_name(spec: Spec) -> str | None:
    """The same for every alias, and independent of where a library or Segue keeps the class."""
    name = spec.name or ""
    path = catalog.BUILT_IN.get(spec.kind or "", {}).get(name)
    if path and qualified_name(spec.factory).startswith("segue."):
        return next(first for first, other in catalog.BUILT_IN[spec.kind or ""].items() if other == path)
    if qualified_name(spec.factory).startswith(("torch.", "torchvision.", "torchmetrics.")):
        return spec.factory.__name__
    return (spec.kind and registry.first_name(spec.kind, spec.factory)) or spec.name


def _without_location(value: str | PurePath, argument: str) -> Any:
    """A dataset's folder counts for nothing, and its file by name and size."""
    is_place = isinstance(value, PurePath) or os.sep in value or argument.rpartition("_")[2] in _PLACES
    if is_place and os.path.isfile(value):
        return f"{Path(value).name} ({os.path.getsize(value)} bytes)"
    if argument in ("root", "cache_dir") or (is_place and os.path.isdir(value)):
        return ... if argument in ("root", "cache_dir") else "(a folder)"
    return str(value)


def _subject(value: Any) -> Any:
    return value.factory if isinstance(value, Spec) else value.value if isinstance(value, AsIs) else None


def _watches_only(value: Any) -> bool:
    return getattr(_subject(value), "watches_only", False) is True


def _acts_on_metrics(value: Any) -> bool:
    return has_method(value, "on_evaluation") and not _watches_only(value)
