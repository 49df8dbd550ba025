"""A run's stage with trained weights, rebuilt from the run folder alone."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn

from segue import protocols
from segue._utils import trees
from segue._utils.notices import warn
from segue.build.assembly import Assembly, BuildOptions
from segue.build.declarations import ask_factory
from segue.build.runtime import device_of
from segue.checkpoint.reading import read
from segue.config.loading import Stage, load
from segue.config.spec import Spec, walk
from segue.engine.task import Task, model_of
from segue.errors import InputError, describe
from segue.federated.trained import has_local_weights, read_client_weights
from segue.federated.weights import ADDED
from segue.protocols import State
from segue.runtime.device import pick_precision
from segue.store.addresses import find_checkpoint, split_address
from segue.store.checkpoints import Checkpoint, steps_in
from segue.store.folder import CONFIG, MODEL, RunFolder

_ONLY_FOR_TRAINING = (
    "hooks",
    "loggers",
    "evaluate",
    "restrictions",
    "start_from",
    "pretrained",
    "init",
    "schedule",
    "schedules",
    "gradient_transforms",
)


class TrainedStage:
    """`address` is `RUN`, `RUN:best`, `RUN:stage` or `RUN:stage:step`."""

    def __init__(
        self, address: str | Path, overrides: Iterable[str] = (), weights: str | None = None, client: str | None = None
    ) -> None:
        self.folder, parts = split_address(str(address))
        self.checkpoint = _checkpoint_or_final_weights(self.folder, parts)
        self.record = self.folder.record(self.checkpoint.stage_name)
        self.client = client
        self.weights: str = weights or self.record["weights"]
        """`live` or `average`."""
        self.classes: list[str] | None = self.record["facts"]["classes"]
        self.input: dict[str, Any] = {}
        """The shape and type of one sample's input, once the weights are loaded."""
        self.stage = _load_stage(self.folder, self.checkpoint.stage_name, overrides)

    def build_task(self) -> Task:
        """The task on the CPU, with its trained weights."""
        if has_local_weights(self.stage) and not self.client:
            warn("what stays with each client is untrained in the global model; choose a `client`")
        device = device_of(self.stage)
        options = BuildOptions(device, pick_precision(self.stage.settings.runtime.precision, device))
        with ExitStack() as cleanup:
            task = Assembly(self.stage, options, cleanup).build_task()
        self.load_weights(task)
        return task

    def load_weights(self, task: Task) -> None:
        stage_folder = self.checkpoint.stage_folder
        has_checkpoints = self.checkpoint.folder.exists() or steps_in(stage_folder)
        if not has_checkpoints and self.weights == self.record["weights"]:
            module = model_of(task)
            state = self._read_final_weights(task)
        else:
            module = task
            state = self._read_checkpoint()
        if self.client:
            state |= read_client_weights(self.stage, self.checkpoint, self.client)

        # The parameters that a federated method has added exist only while the federation is built.
        keys = module.state_dict().keys()
        state = {key: value for key, value in state.items() if key in keys or not key.startswith(f"{ADDED}.")}
        try:
            module.load_state_dict(state)
        except RuntimeError as error:
            raise InputError(f"the weights of {stage_folder} do not fit the task: {describe(error)}") from error

    def _read_checkpoint(self) -> State:
        saved = read(self.checkpoint, ["task", "average", "books"])
        self.input = saved["books"]["input"] or {}
        if self.weights != "average":
            return saved["task"]
        if "average" not in saved:
            raise InputError(f"{self.checkpoint.stage_name} kept no average of its weights")
        return saved["task"] | saved["average"]

    def _read_final_weights(self, task: nn.Module) -> State:
        """They are the model's alone, without the rest of the task."""
        stage_folder = self.checkpoint.stage_folder
        state = load_file(stage_folder / MODEL)
        in_model = set(model_of(task).parameters())
        lost = [key for key, value in task.named_parameters() if value.requires_grad and value not in in_model]
        if lost:
            warn(f"{stage_folder} has no checkpoint left, so these are untrained: {', '.join(lost[:5])}")
        self.input = self.folder.result(stage_folder.name)["input"] or {}
        return state


def _checkpoint_or_final_weights(folder: RunFolder, parts: list[str]) -> Checkpoint:
    """A finished stage's checkpoints may have been deleted to save room. Its final weights then stand in."""
    started = folder.started()
    if started and len(parts) < 2:
        name = parts[0] if parts else started[-1]
        if name in started and not steps_in(folder.stage(name)) and folder.result(name):
            return Checkpoint(folder.stage(name), folder.result(name)["step"])
    return find_checkpoint(folder, parts)


def _load_stage(folder: RunFolder, name: str, overrides: Iterable[str]) -> Stage:
    config = folder.config()
    stored = config["stages"][name] if "stages" in config else config
    settings = _without_live_objects({key: value for key, value in stored.items() if key not in _ONLY_FOR_TRAINING})
    settings["imports"] = config.get("imports", [])
    # A run that has moved finds the user's modules beside it, or where the command runs.
    settings["import_paths"] = [".", str(folder.path.resolve()), *config.get("import_paths", [])]
    stage = load(settings, overrides, name=str(folder.path / CONFIG)).stages[0]
    stage.name = name

    # First weights would be downloaded, only to be replaced.
    for _, spec in walk(stage.settings.task):
        if isinstance(spec, Spec):
            for argument in ask_factory(protocols.Factory, spec).first_weights:
                spec.arguments.pop(argument, None)
    return stage


def _without_live_objects(settings: dict[str, Any]) -> dict[str, Any]:
    """Each is replaced by a class that fails only if it is built."""
    for split in settings["data"].values():
        if _is_live(split["dataset"]):
            split["dataset"] = f"{__name__}.LiveDataset"
    if _is_live(settings.get("optimizer")):
        settings |= {"optimizer": "sgd", "param_groups": None}  # It never steps here.
    return trees.map_leaves(lambda leaf: f"{__name__}.Live" if _is_live(leaf) else leaf, settings)


def _is_live(value: object) -> bool:
    return isinstance(value, str) and value.startswith("<live ")


class Live:
    def __init__(self) -> None:
        raise InputError("this was a live object, which Segue cannot build again; name its class in an override")


class LiveDataset(Live):
    pass
