"""Weights from outside the run: a file, another run or a function."""

import hashlib
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from segue._utils import patterns
from segue._utils.files import read_json
from segue._utils.notices import say
from segue._utils.randomness import reseed
from segue.checkpoint.reading import read
from segue.config.building import Builder
from segue.config.settings import Pretrained, Settings
from segue.config.spec import AsIs, Spec
from segue.errors import InputError, suggest
from segue.store.folder import RECORD, find_checkpoint, split_address
from segue.store.manifest import Checkpoint, describe_file

Source = str | Path | Spec | AsIs


def pretrained_of(settings: Settings) -> list[Pretrained]:
    entries = settings.pretrained
    return entries if isinstance(entries, list) else [entries] if entries else []


def describe_source(source: Source) -> str:
    """What a source of weights is, wherever it lies."""
    if isinstance(source, Spec | AsIs):
        copies = {key: value.to("cpu", copy=True).contiguous() for key, value in read_weights(source).items()}
        return hashlib.sha256(save(copies)).hexdigest()[:20]
    found = locate(source)
    if isinstance(found, Path):
        return describe_file(found)["sha256"][:20]
    return f"{read_json(found.stage / RECORD)['identity']} at step {found.step}"


def read_weights(source: Source) -> dict[str, Tensor]:
    """From a function, a file or, for a run, its model as evaluation saw it."""
    if isinstance(source, Spec | AsIs):
        content = Builder(0, reseed).build(source)
    elif isinstance(found := locate(source), Checkpoint):
        averaged = read_json(found.stage / RECORD)["weights"] == "average"
        state = read(found, ["task", "average"])
        merged = state["task"] | (state.get("average", {}) if averaged else {})
        inner = {key.removeprefix("model."): value for key, value in merged.items() if key.startswith("model.")}
        return inner or merged
    else:
        content = _read_file(found)
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    if not isinstance(content, dict) or not any(isinstance(value, Tensor) for value in content.values()):
        raise InputError(f"{_name(source)} holds no mapping from names to tensors")
    return {str(key): value for key, value in content.items() if isinstance(value, Tensor)}


def _read_file(path: Path) -> Any:
    try:
        return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds more than weights, or is no PyTorch file; Segue never unpickles objects"
        ) from error
    except (SafetensorError, RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
        raise InputError(f"cannot read weights from {path}: {error}") from error


def _name(source: Source) -> str:
    return str(source.name if isinstance(source, Spec) else getattr(source, "written", source))


def locate(source: str | Path) -> Path | Checkpoint:
    if Path(source).is_file():
        return Path(source)
    if Path(source).suffix in (".pt", ".pth", ".safetensors", ".bin", ".ckpt"):
        raise InputError(f"there is no file {source}")
    return find_checkpoint(*split_address(str(source)))


def load_pretrained(task: nn.Module, entry: Pretrained) -> set[str]:
    modules = dict(task.named_modules(remove_duplicate=False))
    if entry.into not in modules:
        raise InputError(
            f"the task has no module {entry.into!r} to load into.{suggest(entry.into, filter(None, modules))}"
        )
    module, given = modules[entry.into], {}
    for key, value in read_weights(entry.source).items():
        prefix = max((prefix for prefix in entry.rename if key.startswith(prefix)), key=len, default=None)
        given[key if prefix is None else (entry.rename[prefix] + key.removeprefix(prefix)).lstrip(".")] = value
    own = module.state_dict(keep_vars=True)
    loaded = {key: value for key, value in given.items() if key in own and shape_of(own[key]) == value.shape}
    filled = {id(own[key]) for key in loaded}  # One name of a tied tensor is enough.
    faults = {key: "is left over" for key in given if key not in own}
    for key, value in own.items():
        if id(value) not in filled and isinstance(value, Tensor) and not key.endswith("num_batches_tracked"):
            faults[key] = (
                f"has the shape {tuple(given[key].shape)}, not {tuple(value.shape)}" if key in given else "is missing"
            )
    allowed = [each.removeprefix(f"{entry.into}.") for each in entry.may_differ] + entry.may_differ
    for pattern in entry.may_differ:
        if not any(patterns.covers(pattern, name) for key in (*own, *given) for name in (key, f"{entry.into}.{key}")):
            raise InputError(f"may_differ: {pattern!r} matches no key.{suggest(pattern, [*own, *given])}")
    refused = [
        f"{key} {fault}" for key, fault in faults.items() if not any(patterns.covers(each, key) for each in allowed)
    ]
    if refused or not loaded:
        more = [f"and {len(refused) - 12} more"] if len(refused) > 12 else []
        listing = "\n  ".join([f"{_name(entry.source)} does not fit {entry.into or 'the task'}:", *refused[:12], *more])
        raise InputError(f"{listing}\nMap prefixes with `rename`, or name what may differ in `may_differ`.")
    module.load_state_dict(loaded, strict=False)
    left = f" Not loaded: {summary(faults, own | given)}." if faults else ""
    say(f"Loaded {len(loaded)} of {len(own)} tensors from {_name(entry.source)} into {entry.into or 'the task'}.{left}")
    return {f"{entry.into}.{key}".lstrip(".") for key, value in own.items() if id(value) in filled}


def shape_of(value: Any) -> Any:
    return getattr(value, "shape", None)


def summary(keys: Iterable[str], everything: Iterable[str]) -> str:
    """Keys by the outermost modules that they wholly make up."""
    chosen, everything = set(keys), list(everything)

    def prefixes(key: str) -> list[str]:
        return [key.rsplit(".", cut)[0] for cut in range(key.count("."), -1, -1)]

    mixed = {prefix for key in everything if key not in chosen for prefix in prefixes(key)}
    names = dict.fromkeys(
        next((p for p in prefixes(key) if p not in mixed), key) for key in everything if key in chosen
    )
    return ", ".join(names) or "nothing"
