"""A stage's first weights: those of the stage before, then `init`, then `pretrained`."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from segue import protocols
from segue._utils import patterns
from segue._utils.files import read_json
from segue._utils.notices import say
from segue._utils.randomness import reseed
from segue._utils.seeds import derive
from segue.build.pretrained import load_pretrained, shape_of, summarise_keys
from segue.checkpoint.reading import read
from segue.config.building import Builder
from segue.config.loading import Stage
from segue.optim.freezing import frozen_keys
from segue.protocols import State
from segue.store.checkpoints import Checkpoint
from segue.store.folder import RECORD


@dataclass(frozen=True)
class EarlierStage:
    """The stage that this one starts from."""

    checkpoint: Checkpoint
    present_task: object
    """This stage's `task` settings as its identity has them, to compare with those that the earlier one recorded."""


def carry_weights(task: nn.Module, earlier: EarlierStage, classes: list[str] | None, classes_grow: bool) -> set[str]:
    """Load what fits from the earlier task, layer by layer. Returns the keys that were loaded whole.

    Where classes were added after the old ones, the head keeps the old ones' rows. If the data does not name its
    classes, `classes_grow` says whether to assume that.
    """
    checkpoint = earlier.checkpoint
    saved = _adapted_by_modules(task, read(checkpoint, ["task"])["task"])
    state = task.state_dict()
    record = read_json(checkpoint.stage_folder / RECORD)
    old_classes = record["facts"]["classes"]
    if old_classes and classes:
        classes_grow = old_classes == classes[: len(old_classes)]
    old_class_count = len(old_classes or ()) or record["facts"].get("num_classes")
    rebuilt = _changed_arguments(record["settings"]["task"], earlier.present_task)
    learnt = _learnt_keys(task)

    carried: set[str] = set()
    for layer, keys in _keys_by_layer(state).items():
        fits = all(key in saved and shape_of(saved[key]) == shape_of(state[key]) for key in keys)
        # Class weights and a frozen teacher come from the spec, so what a new spec gives must not be overwritten.
        if not layer and rebuilt:
            keys = [key for key in keys if key in learnt]
        elif layer.partition(".")[0] in rebuilt and learnt.isdisjoint(keys):
            continue
        if fits:
            carried.update(keys)
        elif classes_grow and keys and all(_has_grown(saved.get(key), state[key], old_class_count) for key in keys):
            for key in keys:
                state[key][:old_class_count] = saved[key]
            new_count = len(state[keys[0]])
            say(f"{layer} grows from {old_class_count} to {new_count} classes, and keeps the weights of the old ones.")
    task.load_state_dict({key: saved[key] for key in carried}, strict=False)

    if rebuilt or len(carried) < len(state):
        about_rebuilt = f"Rebuilt {', '.join(f'task.{name}' for name in rebuilt)}. " if rebuilt else ""
        origin = f"{checkpoint.stage_name} (step {checkpoint.step})"
        new = summarise_keys(state.keys() - carried, state)
        say(f"{about_rebuilt}Carried from {origin}: {summarise_keys(carried, state)}. New: {new}.")
    return carried


def initialize(task: nn.Module, stage: Stage, builder: Builder) -> set[str]:
    """Apply `init`, then `pretrained`. Returns the keys that they set."""
    keys = set()
    for label, rule in stage.settings.init.items():
        fill = builder.build(rule.initializer)
        with stage.at("init", label, "match"), torch.no_grad():
            for name, parameter in patterns.select(task, rule.match).items():
                reseed(derive(stage.settings.seed, stage.name, "init", name))
                # Filled in the plain layout, so that channels-last does not change which draw goes where.
                values = parameter.detach().contiguous()
                fill(values)
                parameter.copy_(values)
                keys.add(name)
    for pretrained in stage.settings.pretrained_sources:
        with stage.at("pretrained"):
            keys |= load_pretrained(task, pretrained)
    return keys


def _adapted_by_modules(task: nn.Module, saved: State) -> State:
    """A module with `carry` fits the earlier weights to itself, as a finer grid does by resampling."""
    for name, module in task.named_modules():
        if carry := protocols.ask(protocols.Module, module).carry:
            prefix = f"{name}." if name else ""
            own = {key.removeprefix(prefix): value for key, value in saved.items() if key.startswith(prefix)}
            saved |= {prefix + key: value for key, value in carry(own).items()}
    return saved


def _changed_arguments(old_task: object, new_task: object) -> list[str]:
    if not isinstance(old_task, dict) or not isinstance(new_task, dict):
        return []
    names = [name for name in old_task | new_task if name != "loss_weights"]
    return [name for name in names if old_task.get(name) != new_task.get(name)]


def _learnt_keys(task: nn.Module) -> set[str]:
    """The parameters and running statistics that training may have moved."""
    frozen = frozen_keys(task)
    parameters = dict(task.named_parameters(remove_duplicate=False))
    # A model that is now built frozen, as under LoRA, still stands on what the stage before trained.
    movable = [key for key in task.state_dict() if key not in frozen or key.startswith("model.")]
    return {key for key in movable if key in parameters or "running_" in key}


def _keys_by_layer(state: Mapping[str, object]) -> dict[str, list[str]]:
    """The task's own parameters and buffers are under the empty name."""
    layers: dict[str, list[str]] = {}
    for key in state:
        layers.setdefault(key.rpartition(".")[0], []).append(key)
    return layers


def _has_grown(old: object, new: Tensor, old_rows: int | None) -> bool:
    return isinstance(old, Tensor) and old.shape == (old_rows, *new.shape[1:]) and len(new) > len(old)
