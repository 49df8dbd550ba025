"""Where a stage's first weights come from, and how its last ones are written."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from segue import dist
from segue._utils import patterns
from segue._utils.files import read_json
from segue._utils.notices import say
from segue._utils.randomness import reseed
from segue._utils.seeds import derive
from segue.checkpoint.reading import read
from segue.checkpoint.writing import write_tensors
from segue.config.building import Builder
from segue.config.loading import Stage
from segue.optim.freezing import frozen_keys
from segue.run.pretrained import load_pretrained, pretrained_of, shape_of, summary
from segue.store.folder import RECORD
from segue.store.manifest import Checkpoint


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
        fits = all(key in saved and shape_of(saved[key]) == shape_of(own[key]) for key in keys)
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
        say(f"{rebuilt}Carried from {origin}: {summary(taken, own)}. New: {summary(own.keys() - taken, own)}.")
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
            touched |= load_pretrained(task, entry)
    return touched


def write_weights(model: nn.Module, path: Path) -> None:
    """Every process calls this. Tied tensors are written under each of their keys."""
    tensors = {}
    for key, value in model.state_dict().items():
        whole = value.full_tensor() if hasattr(value, "full_tensor") else value
        if dist.rank() == 0 and isinstance(whole, Tensor):
            tensors[key] = whole.to("cpu", copy=True, memory_format=torch.contiguous_format)
    if dist.rank() == 0:
        write_tensors(path, tensors)


def _has_grown(old: Any, new: Any, rows: int | None) -> bool:
    return isinstance(old, Tensor) and old.shape == (rows, *new.shape[1:]) and len(new) > len(old)
