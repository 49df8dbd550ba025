"""A config's files, stages and overrides, merged into one tree per stage."""

import re
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from os.path import expanduser
from pathlib import Path
from typing import Any

from segue.config import registry
from segue.config.merging import DELETE, Merger
from segue.config.nodes import MAX_DEPTH, MAX_VALUES, Layer, Node, Origin, Problems, from_python
from segue.config.reading import pasted, read_file, read_text, unquoted
from segue.errors import ConfigError, describe, suggest

Source = str | PathLike[str] | Mapping[str, Any]

MAIN = "main"
MAX_FILES = 100
MAX_STAGES = 200
WHOLE_RUN = ("imports", "import_paths")
_FIRST_STAGE_ONLY = ("start_from", "pretrained", "init")
_YAML_STARTS = "[{\"'"
_NO_NAME = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")  # What no file system takes.
_STAGE_NAME = re.compile(r"\w[\w-]{0,63}")


def read_files(source: Source, problems: Problems, label: str, import_for: Callable[[list[Node]], Any]) -> list[Node]:
    """The config and all that it inherits from, bases first, each once.

    `import_for` imports what the layers so far ask for, since their modules may register an experiment.
    """
    files: list[Node] = []
    seen: set[str] = set()

    def visit(source: Source, named_at: Origin | None, chain: dict[str, str], above: list[Node]) -> None:
        identity, name, read = _locate(source, named_at, problems, label, lambda: import_for([*files, *above]))
        if identity in chain:
            raise ConfigError(f"{named_at}: _base_: inheritance cycle: {' -> '.join([*chain.values(), name])}")
        if identity in seen:
            return
        seen.add(identity)
        if len(seen) > MAX_FILES:
            raise ConfigError(f"{named_at}: _base_: a config may be made of at most {MAX_FILES} files")
        node = read()
        if not isinstance(node.value, dict):
            raise ConfigError(f"{node.origin}: a config is a mapping of settings, such as `length: 4 epochs`")
        for base in listed(node, "_base_", problems):
            visit(base.value, base.origin, chain | {identity: name}, [node, *above])
        files.append(node.without("_base_"))

    visit(source, None, {}, [])
    return files


def listed(node: Node, key: str, problems: Problems) -> list[Node]:
    """The names under a key that takes one name or a list of them."""
    entry = node.get(key)
    if entry is None or entry.value is None:
        return []
    items = entry.value if isinstance(entry.value, list) else [entry]
    names = []
    for item in items:
        name = item.digits or str(item.value)
        if not (item.digits or isinstance(item.value, str | PathLike)) or _NO_NAME.search(name):
            problems.add(item.origin, (key,), f"expected a name, not {item.plain()!r}")
        elif "${" in name:
            problems.add(item.origin, (key,), "${...} is not resolved here; a relative path starts at this file")
        else:
            names.append(Node(name, item.origin))
    return names


def read_override(text: str, problems: Problems) -> Node:
    """`a.b=1` as the tree `{a: {b: 1}}`."""
    origin = Origin(f"override {text if len(text) < 200 else text[:200] + '...'}")
    key, equals, written = (part.strip() for part in text.partition("="))
    keys = re.sub(r"\[(-?\d+)\]", r".\1", key).split(".")
    if not (equals and written and all(keys)):
        advice = "use null to remove, '' for empty text" if equals else "put it in quotes if it has spaces"
        problems.add(origin, (), f"an override is written key.path=value; {advice}")
        return Node({}, origin)
    if problem := pasted(key) or (written[0] not in _YAML_STARTS and pasted(written)):
        problems.add(origin, (), problem)
        return Node({}, origin)
    if len(keys) > MAX_DEPTH:
        raise ConfigError(f"{origin}: nested more than {MAX_DEPTH} levels deep")
    node = read_text(written, origin, problems) if written[0] in _YAML_STARTS else unquoted(written, origin)
    for part in reversed(keys):
        node = Node({part: node}, origin)
    return node.in_layer(Layer.OVERRIDE)


def merge_stages(files: list[Node], overrides: list[Node], merger: Merger) -> dict[str, Node]:
    """One merged tree per stage, in order. A config without stages has one, `main`."""
    stages = _stage_layers(files, overrides, merger)
    if len(stages) > MAX_STAGES:
        raise ConfigError(f"{files[-1].origin}: stages: a config may have at most {MAX_STAGES} stages")
    defaults = Node({"seed": Node(0, files[-1].origin)}, files[-1].origin)
    trees, values = {}, 0
    for position, (name, own) in enumerate(stages.items()):
        left_out = ("stages", *WHOLE_RUN, *(_FIRST_STAGE_ONLY if position else ()))
        layers = [layer.without(*left_out) for layer in (*files, *overrides)] + own
        tree = defaults
        for layer in sorted(layers, key=lambda layer: layer.origin.layer):
            tree = merger.merge(tree, layer)
        trees[name] = tree
        values += sum(map(_size, layers))
        if values > 5 * MAX_VALUES:
            raise ConfigError(f"{tree.origin}: its stages hold more than {5 * MAX_VALUES:,} values together")
    return trees


def _size(node: Node) -> int:
    children = node.value.values() if isinstance(node.value, dict) else node.value
    return 1 + sum(map(_size, children)) if isinstance(node.value, dict | list) else 1


def _stage_layers(files: Iterable[Node], overrides: Iterable[Node], merger: Merger) -> dict[str, list[Node]]:
    stages: dict[str, list[Node]] = {}
    for source in (*files, *overrides):
        if (section := source.get("stages")) is None:
            continue
        if section.value is None or merger.replaces(section, ("stages",)):
            stages.clear()
        if not isinstance(section.value, dict):
            if section.value is not None:
                merger.problems.add(section.origin, ("stages",), "expected a mapping from stage names to settings")
            continue
        for key, body in section.without(DELETE).value.items():
            if problem := _add_stage(stages, str(key), body, merger):
                merger.problems.add(body.origin, ("stages", key), problem)
    return stages or {MAIN: []}


def _add_stage(stages: dict[str, list[Node]], name: str, body: Node, merger: Merger) -> str | None:
    overriding = body.origin.layer == Layer.OVERRIDE
    known = list(stages) or [MAIN]
    # An override may define a whole stage, but a path into an unknown one is a typo.
    if overriding and name not in known and (body.value is None or f"stages.{name}." in body.origin.source):
        return f"unknown stage {name!r}.{suggest(name, known)}"
    if not _STAGE_NAME.fullmatch(name) or name in ("best", "final", "scratch"):
        return "a stage's name is made of letters, digits, _ and -, and is not best, final or scratch"
    if name not in stages and name.casefold() in map(str.casefold, stages):
        return "differs from another stage's name only in case, so their folders could collide"
    if body.value is None:
        if stages.pop(name, None) is None:
            stages[name] = []
        return None
    if not isinstance(body.value, dict):
        return f"expected the stage's settings, not {body.plain()!r}"
    if misplaced := [key for key in ("stages", "_base_", *WHOLE_RUN) if key in body.value]:
        return f"{misplaced[0]!r} belongs at the top of the file, not in a stage"
    earlier = [] if merger.replaces(body, ("stages", name)) else stages.get(name, [])
    stages[name] = [*earlier, body.without(DELETE).in_layer(Layer.STAGE_OVERRIDE if overriding else Layer.STAGE)]
    return None


def _locate(
    source: Source, named_at: Origin | None, problems: Problems, label: str, import_now: Callable[[], Any]
) -> tuple[str, str, Any]:
    """A source's identity, its name in messages, and a function that reads it."""
    if isinstance(source, Mapping):
        return "", label, lambda: from_python(source, Origin(label))
    name = str(source)
    path = Path(name if _NO_NAME.search(name) else expanduser(name))
    if named_at and named_at.line is not None:
        path = Path(named_at.source).parent / path
    try:
        if path.is_file():
            return str(path.resolve()), str(path), lambda: read_file(path, problems)
        siblings = [sibling.name for sibling in path.parent.glob("*") if sibling.suffix in (".yaml", ".yml", ".json")]
    except (OSError, ValueError):
        siblings = []
    if name not in registry.names("experiment"):
        import_now()
    if name in registry.names("experiment"):
        return name, name, lambda: _run_experiment(name)
    place = f"{named_at}: _base_: " if named_at else ""
    hint = suggest(path.name, [*siblings, *registry.names("experiment")])
    raise ConfigError(f"{place}{str(path)!r} is neither a config file nor a registered experiment.{hint}")


def _run_experiment(name: str) -> Node:
    origin = Origin(f"experiment {name}")
    try:
        config = registry.lookup("experiment", name)()
    except Exception as error:
        raise ConfigError(f"{origin}: {describe(error)}") from error
    return from_python(config, origin)
