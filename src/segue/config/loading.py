"""The way from a source and its overrides to checked stages."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from segue._utils.durations import parse
from segue.config import importing, layers
from segue.config.building import Builder
from segue.config.catalog import RECIPES
from segue.config.checking import Checker
from segue.config.clients import with_whole_clients
from segue.config.merging import Merger
from segue.config.nodes import KeyPath, Node, Problems
from segue.config.reading import needs_quotes
from segue.config.restrictions import violation
from segue.config.settings import Settings
from segue.config.spec import AsIs, Spec, render, walk
from segue.errors import ConfigError, InputError


@dataclass
class Stage:
    name: str
    settings: Settings
    tree: Node

    def error(self, path: KeyPath, message: str) -> ConfigError:
        return ConfigError(self.tree.nearest_origin(path).problem(path, message))

    @contextmanager
    def at(self, *path: str | int) -> Iterator[None]:
        """Give an InputError from the block the file, line and key path of a setting."""
        try:
            yield
        except ConfigError:
            raise
        except InputError as error:
            raise self.error(path, str(error)) from error


@dataclass
class Config:
    name: str
    stages: list[Stage]
    imports: list[str]
    folders: list[Path]
    notes: list[str]

    @property
    def has_live_objects(self) -> bool:
        return any(_is_live(value) for stage in self.stages for _, value in walk(stage.settings))

    def resolved(self, anywhere: bool = False) -> dict[str, Any]:
        """One stage's settings, or `stages` with all the settings of each. `anywhere` adds where the modules are."""
        head = {"imports": self.imports, "import_paths": [str(folder) for folder in self.folders if anywhere]}
        stages = {stage.name: render(stage.settings) for stage in self.stages}
        body = stages[layers.MAIN] if list(stages) == [layers.MAIN] else {"stages": stages}
        return {key: value for key, value in head.items() if value} | body


def load(
    source: layers.Source, overrides: Iterable[str] = (), *, complete: bool = True, name: str = "config"
) -> Config:
    """Read and check a config, or raise one ConfigError with all its problems.

    Unless `complete`, required keys may be missing, as they are in a base file. `name` is what errors call a dict.
    """
    problems = Problems()
    merger = Merger(problems)
    changes = [layers.read_override(text, problems) for text in overrides]
    # A config that is named, and has no folder, finds the user's modules where the command runs.
    here = [] if isinstance(source, Mapping) or os.path.isfile(os.path.expanduser(source)) else [Path.cwd()]
    files = layers.read_files(source, problems, name, lambda read: _import(read, changes, here, Problems()))
    imports, folders = _import(files, changes, here, problems)

    trees = layers.merge_stages(files, changes, merger)
    stages, by_stage = [], {}
    for stage, merged in trees.items():
        own = Merger(Problems(), merger.notes)
        tree = with_whole_clients(merged, own)
        stages.append(Stage(stage, Checker(own.problems, complete).section(tree, Settings, ()), tree))
        if complete and not own.problems.found:
            _supply_from_schedule(stages[-1])
            _check_restrictions(stages[-1], own.problems)
        by_stage[stage] = own.problems.found
    distinct = {name: set(found) for name, found in by_stage.items()}
    for found in by_stage.values():
        # What all clients inherit is wrong once, and not once for each.
        firsts = {re.sub(r"federation\.clients\..+?\.tasks\.\d+\.", "", each): each for each in reversed(found)}
        for problem in filter(set(firsts.values()).__contains__, found):
            where = [name for name, others in distinct.items() if problem in others]
            problems.found.append(problem if len(where) == len(stages) else f"{problem} (in stage {', '.join(where)})")
    problems.raise_if_any()
    modules = list(dict.fromkeys(module.value for module in imports))
    return Config(name_of(source), stages, modules, folders, list(dict.fromkeys(merger.notes)))


def _import(
    files: list[Node], changes: list[Node], here: list[Path], problems: Problems
) -> tuple[list[Node], list[Path]]:
    """Returns the modules, and the folders that were made importable for them."""
    folders = [file.origin.folder for file in files if file.origin.line is not None and file.origin.folder != RECIPES]
    folders, imports = [*here, *folders], []
    for layer in (*files, *changes):
        paths = layers.listed(layer, "import_paths", problems)
        folders += [Path(os.path.realpath(path.origin.folder / os.path.expanduser(path.value))) for path in paths]
        imports += layers.listed(layer, "imports", problems)
    folders = list(dict.fromkeys(folders))
    importing.add_folders(folders)
    importing.import_modules(imports, folders, problems)
    return imports, folders


def name_of(source: layers.Source) -> str:
    return "run" if isinstance(source, Mapping) else Path(source).stem


class _Representer(SafeRepresenter):
    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        if tag.endswith(":str") and needs_quotes(value):
            style = "'" if value.isprintable() else '"'
        return super().represent_scalar(tag, value, style, anchor)


def to_yaml(content: Any) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer = _Representer
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda data: True
    yaml.default_flow_style, yaml.width = None, 120
    yaml.dump(content, text)
    return text.getvalue()


def _is_live(value: Any) -> bool:
    return (isinstance(value, AsIs) and value.live) or (isinstance(value, Spec) and "<" in (value.name or ""))


def _check_restrictions(stage: Stage, problems: Problems) -> None:
    for index, restriction in enumerate(stage.settings.restrictions):
        if reason := violation(restriction, stage.settings):
            problems.add(stage.tree.nearest_origin(("restrictions", index)), ("restrictions",), reason)


def _supply_from_schedule(stage: Stage) -> None:
    """A schedule may bring its own rate and length. The nearer setting wins, and at a tie the explicit one."""
    settings, tree = stage.settings, stage.tree
    if not settings.schedule_supplies_length:
        return
    schedule = Builder(settings.seed, lambda seed: None).build(settings.schedule)

    def schedule_wins(explicit: Node | None, *arguments: str) -> bool:
        nodes = [tree.get("schedule", key) for key in ("type", *arguments)]
        layer = max(node.origin.layer for node in (*nodes, tree.get("schedule")) if node)
        return explicit is None or explicit.value is None or layer > explicit.origin.layer

    if schedule_wins(tree.get("length"), "max_steps", "stretch"):
        settings.length = parse(schedule.length)
        settings.written = tuple(dict.fromkeys((*settings.written, "length")))
    if isinstance(settings.optimizer, Spec) and schedule_wins(tree.get("optimizer", "lr"), "base_lr"):
        settings.optimizer.arguments["lr"] = schedule.base_lr
