"""Where a stage's first weights come from, and how its last ones are written."""

import hashlib
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from segue import dist, patterns
from segue.checkpoint.manifest import Checkpoint, describe_file
from segue.checkpoint.reading import read
from segue.checkpoint.writing import write_tensors
from segue.config.building import Builder
from segue.config.loading import Stage
from segue.config.settings import Pretrained, Settings
from segue.config.spec import Given, Spec
from segue.errors import InputError, suggest
from segue.files import read_json
from segue.notices import say
from segue.optim.freezing import frozen_keys
from segue.randomness import reseed
from segue.run.folder import RECORD, find_checkpoint, split_address
from segue.seeds import derive

Source = str | Path | Spec | Given


def carry(task: nn.Module, source: Checkpoint, task_now: Any, classes: list[str] | None, lifelong: bool) -> set[str]:
    """Load what fits from an earlier stage's task, layer by layer. Returns the keys that were loaded whole.

    Where classes were added after the old ones, the head keeps the old ones' rows.
    """
    saved, own = read(source, ["task"])["task"], task.state_dict()
    for name, module in task.named_modules():
        if hasattr(module, "carry"):  # It knows how to fit earlier weights to itself, as a finer grid does.
            prefix = f"{name}." * bool(name)
            inner = {key.removeprefix(prefix): value for key, value in saved.items() if key.startswith(prefix)}
            saved |= {prefix + key: value for key, value in module.carry(inner).items()}  # type: ignore[operator]
    record = read_json(source.stage / RECORD)
    task_then, old = record["settings"]["task"], record["facts"]["classes"]
    grows = old == classes[: len(old)] if old and classes else lifelong
    rows = len(old or ()) or record["facts"].get("num_classes")
    changed: list[str] = []
    if isinstance(task_then, dict) and isinstance(task_now, dict):
        changed = [
            key for key in task_then | task_now if task_then.get(key) != task_now.get(key) and key != "loss_weights"
        ]
    frozen = frozen_keys(task)
    layers: dict[str, list[str]] = {}
    for key in own:
        layers.setdefault(key.rpartition(".")[0], []).append(key)
    parameters = dict(task.named_parameters(remove_duplicate=False))
    taken: set[str] = set()
    for layer, keys in layers.items():
        fits = all(key in saved and _shape(saved[key]) == _shape(own[key]) for key in keys)
        if layer.partition(".")[0] in changed or (changed and not layer):
            # Class weights and a frozen teacher come from the spec, so a new spec's must not be overwritten.
            # A model that is now built frozen, as under LoRA, still stands on what the stage before trained.
            moving = [key for key in keys if key not in frozen or key.startswith("model.")]
            learnt = [key for key in moving if key in parameters or "running_" in key]
            keys = learnt if not layer else keys if learnt else []
        taken.update(keys if fits else ())
        if grows and not fits and all(key in saved and _has_grown(saved[key], own[key], rows) for key in keys) and keys:
            for key in keys:
                own[key][:rows] = saved[key]
            say(f"{layer} grows from {rows} to {len(own[keys[0]])} classes, and keeps the weights of the old ones.")
    task.load_state_dict({key: saved[key] for key in taken}, strict=False)
    origin = f"{source.stage.name} (step {source.step})"
    if changed or len(taken) < len(own):
        rebuilt = f"Rebuilt {', '.join(f'task.{part}' for part in changed)}. " if changed else ""
        say(f"{rebuilt}Carried from {origin}: {_summary(taken, own)}. New: {_summary(own.keys() - taken, own)}.")
    return taken


def initialize(task: nn.Module, stage: Stage, builder: Builder) -> set[str]:
    """Apply `init`, then `pretrained`. Returns the keys that they set."""
    touched = set()
    for label, rule in stage.settings.init.items():
        fill = builder.build(rule.initializer)
        with stage.at("init", label, "match"), torch.no_grad():
            for name, parameter in patterns.select(task, rule.match).items():
                reseed(derive(stage.settings.seed, stage.name, "init", name))
                # Filled in the plain layout, so that channels-last does not change which draw goes where.
                fill(values := parameter.detach().contiguous())
                parameter.copy_(values)
                touched.add(name)
    for entry in pretrained_of(stage.settings):
        with stage.at("pretrained"):
            touched |= _load_pretrained(task, entry)
    return touched


def pretrained_of(settings: Settings) -> list[Pretrained]:
    entries = settings.pretrained
    return entries if isinstance(entries, list) else [entries] if entries else []


def describe_source(source: Source) -> str:
    """What a source of weights is, wherever it lies."""
    if isinstance(source, Spec | Given):
        copies = {key: value.to("cpu", copy=True).contiguous() for key, value in read_weights(source).items()}
        return hashlib.sha256(save(copies)).hexdigest()[:20]
    found = locate(source)
    if isinstance(found, Path):
        return describe_file(found)["sha256"][:20]
    return f"{read_json(found.stage / RECORD)['identity']} at step {found.step}"


def read_weights(source: Source) -> dict[str, Tensor]:
    """From a function, a file or, for a run, its model as evaluation saw it."""
    if isinstance(source, Spec | Given):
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


def write_weights(model: nn.Module, path: Path) -> None:
    """Every process calls this. Tied tensors are written under each of their keys."""
    tensors = {}
    for key, value in model.state_dict().items():
        whole = value.full_tensor() if hasattr(value, "full_tensor") else value
        if dist.rank() == 0 and isinstance(whole, Tensor):
            tensors[key] = whole.to("cpu", copy=True, memory_format=torch.contiguous_format)
    if dist.rank() == 0:
        write_tensors(path, tensors)


def locate(source: str | Path) -> Path | Checkpoint:
    if Path(source).is_file():
        return Path(source)
    if Path(source).suffix in (".pt", ".pth", ".safetensors", ".bin", ".ckpt"):
        raise InputError(f"there is no file {source}")
    return find_checkpoint(*split_address(str(source)))


def _load_pretrained(task: nn.Module, entry: Pretrained) -> set[str]:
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
    loaded = {key: value for key, value in given.items() if key in own and _shape(own[key]) == value.shape}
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
    left = f" Not loaded: {_summary(faults, own | given)}." if faults else ""
    say(f"Loaded {len(loaded)} of {len(own)} tensors from {_name(entry.source)} into {entry.into or 'the task'}.{left}")
    return {f"{entry.into}.{key}".lstrip(".") for key, value in own.items() if id(value) in filled}


def _has_grown(old: Any, new: Any, rows: int | None) -> bool:
    return isinstance(old, Tensor) and old.shape == (rows, *new.shape[1:]) and len(new) > len(old)


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)


def _summary(keys: Iterable[str], everything: Iterable[str]) -> str:
    """Keys by the outermost modules that they wholly make up."""
    chosen, everything = set(keys), list(everything)

    def prefixes(key: str) -> list[str]:
        return [key.rsplit(".", cut)[0] for cut in range(key.count("."), -1, -1)]

    mixed = {prefix for key in everything if key not in chosen for prefix in prefixes(key)}
    names = dict.fromkeys(
        next((p for p in prefixes(key) if p not in mixed), key) for key in everything if key in chosen
    )
    return ", ".join(names) or "nothing"
