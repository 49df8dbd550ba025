"""YAML 1.2 and JSON into nodes, within the limits on size, depth and alias expansion."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scanner import Scanner

from segue.config.nodes import MAX_BYTES, MAX_DEPTH, MAX_VALUES, KeyPath, Node, Origin, Problems
from segue.errors import ConfigError

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*", re.ASCII)
_BASED_INTEGER = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_SPECIAL_FLOAT = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)


def scalar(text: str) -> Any:
    """Unquoted text as YAML 1.2 reads it: `1e-3` is a number and `no` is a word."""
    if len(text) > 100:
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _BASED_INTEGER.fullmatch(text):
        return int(text, 0)
    if _SPECIAL_FLOAT.fullmatch(text):
        return float(text.replace(".", ""))
    return float(text) if _FLOAT.fullmatch(text) else text


def read_file(path: Path, problems: Problems) -> Node:
    origin = Origin(str(path), 1, path.absolute().parent)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path}: a config may be at most {MAX_BYTES // 2**20} MiB")
    return read_text(content, origin, problems)


def read_text(content: bytes | str, origin: Origin, problems: Problems) -> Node:
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _TabTolerantScanner
    try:
        return _Composer(yaml.parse(content), origin, problems).document()
    except MarkedYAMLError as error:
        raise ConfigError(_explain(error, origin)) from error
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        raise ConfigError(f"{origin.source}: not YAML in UTF-8: {' '.join(str(error).split())}") from error


def _explain(error: MarkedYAMLError, origin: Origin) -> str:
    problem = str(error.problem)
    if "'\\t'" in problem:
        problem = "a tab cannot indent YAML; use spaces"
    elif "got '{'" in problem:
        problem += '. Inside {...} or [...], put "${...}" in quotes'
    elif "escape" in problem:
        problem += ". Put text with backslashes in single quotes"
    if error.context and error.context_mark and error.context_mark.line != error.problem_mark.line:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    return f"{_at(origin, error.problem_mark)}: {problem}"


def _at(origin: Origin, mark: Any) -> Origin:
    return origin if origin.line is None else replace(origin, line=mark.line + 1)


class _TabTolerantScanner(Scanner):
    """YAML allows tabs anywhere but in indentation; ruamel.yaml allows them only inside brackets."""

    def scan_to_next_token(self) -> None:
        reader = self.reader
        line_with_text = reader.line if reader.column else None
        super().scan_to_next_token()
        while reader.peek() == "\t":
            width = 1
            while reader.peek(width) in " \t":
                width += 1
            if reader.line != line_with_text and reader.peek(width) not in "#\r\n\0":
                return
            reader.forward(width)
            super().scan_to_next_token()


class _Composer:
    """Builds nodes from parser events, so that a limit stops the reading and not only its result."""

    def __init__(self, stream: Iterator[Any], origin: Origin, problems: Problems) -> None:
        self.stream, self.origin, self.problems = stream, origin, problems
        self.anchors: dict[str, tuple[Node, int, int]] = {}
        self.values = 0
        self.deepest = 0

    def document(self) -> Node:
        documents = [
            self.compose(next(self.stream), ()) for event in self.stream if isinstance(event, events.DocumentStartEvent)
        ]
        documents = [document for document in documents if document.value is not None]
        if len(documents) > 1:
            raise ConfigError(f"{documents[1].origin}: a config is one YAML document; remove the '---' above")
        return documents[0] if documents else Node({}, self.origin)

    def compose(self, event: Any, path: KeyPath) -> Node:
        origin = _at(self.origin, event.start_mark)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self.anchors:
                raise ConfigError(origin.problem(path, f"*{event.anchor} refers to no anchor that ends above it"))
            node, size, height = self.anchors[event.anchor]
            self.count(origin, size, len(path) + height)
            return node
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            self.problems.add(origin, path, f"YAML tags ({event.tag}) are not supported; use `type` or `_ref_`")
        before, outer_deepest, self.deepest = self.values, self.deepest, 0
        self.count(origin, 1, len(path))
        if isinstance(event, events.MappingStartEvent):
            value: Any = self.mapping(path)
        elif isinstance(event, events.SequenceStartEvent):
            value = [self.compose(item, (*path, index)) for index, item in enumerate(self.until_end())]
        elif event.style or event.tag:
            # JSON writes a character beyond 16 bits as two escapes.
            value = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        else:
            value = scalar(event.value)
        node = Node(value, origin)
        if event.anchor:
            self.anchors[event.anchor] = node, self.values - before, self.deepest - len(path)
        self.deepest = max(self.deepest, outer_deepest)
        return node

    def mapping(self, path: KeyPath) -> dict[Any, Node]:
        own: dict[Any, Node] = {}
        merged: dict[Any, Node] = {}
        for event in self.until_end():
            key = self.compose(event, (*path, "?"))
            if isinstance(key.value, dict | list):
                raise ConfigError(key.origin.problem(path, "a key must be a plain name"))
            child = self.compose(next(self.stream), (*path, key.value))
            if key.value == "<<":
                for source in child.value if isinstance(child.value, list) else [child]:
                    if not isinstance(source.value, dict):
                        raise ConfigError(key.origin.problem(path, "<< merges mappings only"))
                    merged = source.value | merged
            elif key.value in own:
                self.problems.add(key.origin, path, f"duplicate key {key.value!r}, first at {own[key.value].origin}")
            else:
                own[key.value] = Node(child.value, key.origin)
        return merged | own

    def until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self.stream), events.CollectionEndEvent):
            yield event

    def count(self, origin: Origin, values: int, depth: int) -> None:
        self.values += values
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise ConfigError(f"{origin}: nested more than {MAX_DEPTH} levels deep")
        if self.values > MAX_VALUES:
            raise ConfigError(f"{origin}: more than {MAX_VALUES:,} keys and values once aliases are expanded")
