"""A run's stage with trained weights, rebuilt from the run folder alone."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from segue._utils import trees
from segue._utils.notices import warn
from segue._utils.randomness import reseed
from segue.checkpoint.encoding import OnDisk
from segue.checkpoint.parts import read_part
from segue.checkpoint.reading import read
from segue.config.building import Builder
from segue.config.loading import load
from segue.config.spec import Spec, walk
from segue.engine.task import Task, model_of
from segue.errors import InputError, describe, suggest
from segue.federated.method import FederatedMethod
from segue.store.folder import MODEL, find_checkpoint, split_address
from segue.store.manifest import Checkpoint, steps_in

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


class Opened:
    """`address` is `RUN`, `RUN:best`, `RUN:stage` or `RUN:stage:step`."""

    def __init__(
        self, address: str | Path, overrides: Iterable[str] = (), weights: str | None = None, client: str | None = None
    ) -> None:
        self.folder, parts = split_address(str(address))
        started = self.folder.started()
        name = parts[0] if parts else started[-1] if started else ""
        if len(parts) < 2 and name in started and not steps_in(self.folder.stage(name)) and self.folder.result(name):
            # Its checkpoints were deleted to save room, and the final weights are still there.
            self.checkpoint = Checkpoint(self.folder.stage(name), self.folder.result(name)["step"])
        else:
            self.checkpoint = find_checkpoint(self.folder, parts)
        name = self.checkpoint.stage.name
        self.record = self.folder.record(name)
        self.client = client
        self.weights = weights or self.record["weights"]
        self.classes: list[str] | None = self.record["facts"]["classes"]
        self.input: dict[str, Any] = {}
        """The shape and type of one sample's input, once the weights are loaded."""
        self.stage = load(self._settings(name), overrides, name=str(self.folder.path / "config.yaml")).stages[0]
        self.stage.name = name
        self.builder = Builder(self.stage.settings.seed, reseed)

    def build_task(self) -> Task:
        if self._has_local_weights() and not self.client:
            warn("what stays with each client is untrained in the global model; choose a `client`")
        for _, spec in walk(self.stage.settings.task):
            for argument in getattr(spec.factory, "first_weights", ()) if isinstance(spec, Spec) else ():
                spec.arguments.pop(argument, None)  # They would be downloaded, only to be replaced.
        return self.builder.build(self.stage.settings.task)

    def load_weights(self, task: Task) -> None:
        stage = self.checkpoint.stage
        if not self.checkpoint.folder.exists() and not steps_in(stage) and self.weights == self.record["weights"]:
            module, state = model_of(task), load_file(stage / MODEL)
            inner = set(map(id, module.parameters()))
            if lost := [key for key, each in task.named_parameters() if each.requires_grad and id(each) not in inner]:
                warn(f"{stage} has no checkpoint left, so these are untrained: {', '.join(lost[:5])}")
            self.input = self.folder.result(stage.name)["input"] or {}
        else:
            saved = read(self.checkpoint, ["task", "average", "books"])
            if self.weights == "average" and "average" not in saved:
                raise InputError(f"{stage.name} kept no average of its weights")
            module, state = task, saved["task"] | (saved["average"] if self.weights == "average" else {})
            self.input = saved["books"]["input"] or {}
        state |= self._clients_weights() if self.client else {}
        own = module.state_dict()
        # A federated method may have added parameters of its own.
        state = {key: value for key, value in state.items() if key in own or not key.startswith("federated.")}
        try:
            module.load_state_dict(state)
        except RuntimeError as error:
            raise InputError(f"the weights of {stage} do not fit the task: {describe(error)}") from error

    def _method_overrides(self, name: str) -> bool:
        federation, usual = self.stage.settings.federation, getattr(FederatedMethod, name)
        method = getattr(federation and federation.method, "factory", None)
        return getattr(method, name, usual) is not usual

    def _has_local_weights(self) -> bool:
        federation = self.stage.settings.federation
        return bool(federation and (federation.local or self._method_overrides("local")))

    def _clients_weights(self) -> dict[str, Any]:
        if self.stage.settings.federation is None:
            raise InputError(f"{self.stage.name} is not federated, so it has no clients")
        if self._method_overrides("scoring"):
            raise InputError("this method's local models differ by task, and only `segue eval` can use them")
        saved = read(self.checkpoint, ["loop"])["loop"]
        if self.client not in saved["names"]:
            raise InputError(f"there is no client {self.client!r}.{suggest(self.client, saved['names'])}")
        state = saved["clients"].get(self.client, {})
        return (read_part(state, torch.device("cpu")) if isinstance(state, OnDisk) else state).get("weights", {})

    def _settings(self, name: str) -> dict[str, Any]:
        whole = self.folder.config()
        own = whole.get("stages", {name: whole})[name]
        settings = {key: value for key, value in own.items() if key not in _ONLY_FOR_TRAINING}
        for split in settings["data"].values():
            if _is_live(split["dataset"]):
                split["dataset"] = f"{__name__}.LiveDataset"
        if _is_live(settings.get("optimizer")):
            settings |= {"optimizer": "sgd", "param_groups": None}  # It never steps here.
        # Each fails only if it is built.
        settings = trees.map_leaves(lambda leaf: f"{__name__}.Live" if _is_live(leaf) else leaf, settings)
        # A run that has moved finds the user's modules beside it, or where the command runs.
        places = [".", str(self.folder.path.resolve()), *whole.get("import_paths", [])]
        return settings | {"imports": whole.get("imports", []), "import_paths": places}


def _is_live(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("<live ")


class Live:
    def __init__(self) -> None:
        raise InputError("this was a live object, which Segue cannot build again; name its class in an override")


class LiveDataset(Live):
    pass
