"""`segue.train`."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn

from segue._utils.notices import say
from segue.config.layers import Source
from segue.config.loading import Config, load
from segue.config.spec import AsIs, Spec
from segue.engine.task import model_of
from segue.run.runner import Options, run
from segue.store.folder import MODEL, RunFolder


class Result(dict[str, Any]):
    """What `result.json` holds, and the run's folder as `out`."""

    out: Path

    @property
    def status(self) -> str:
        return self["status"]

    @property
    def metrics(self) -> dict[str, Any]:
        return self.get("metrics", {})


def train(
    config: Source,
    overrides: Iterable[str] = (),
    *,
    out: str | PathLike[str] | None = None,
    new: bool = False,
    resume: bool = False,
    accept_changes: bool = False,
    redo: str | None = None,
    until: str | None = None,
    reuse: Iterable[str | PathLike[str]] = (),
) -> Result:
    """Do what `segue train` does. `config` is a file, an experiment's name, or a dict that may hold live objects.

    With live objects, going on in an existing folder takes `resume=True`. A live model holds the final weights on
    return. Raises ConfigError or InputError for bad input, and Stopped after a signal.
    """
    loaded = load(config, [overrides] if isinstance(overrides, str) else overrides)
    for note in loaded.notes:
        say(f"note: {note}")
    options = Options(new, resume, accept_changes, redo, until, [Path(each) for each in reuse])
    folder, content = run(loaded, Path(out).expanduser() if out else Path("runs", loaded.name), options)
    result = Result(content)
    result.out = folder
    if "stage" in result:
        _fill_live_model(loaded, RunFolder(folder), result["stage"])
    return result


def _fill_live_model(config: Config, folder: RunFolder, stage: str) -> None:
    task = next(each for each in config.stages if each.name == stage).settings.task
    live = task.arguments.get("model") if isinstance(task, Spec) else task
    if isinstance(live, AsIs) and isinstance(live.value, nn.Module):
        model = model_of(live.value) if live is task else live.value
        weights = load_file(folder.stage(stage) / MODEL)
        # A task may wrap the model that it is given, and a sharded one is no plain module any more.
        if weights.keys() <= model.state_dict().keys() and not hasattr(model, "unshard"):
            model.load_state_dict(weights, strict=False)
