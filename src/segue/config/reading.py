"""YAML 1.2 and JSON into nodes, within the limits on size, depth and alias expansion."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.parser import Parser, ParserError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner, ScannerError

from segue.config.nodes import MAX_BYTES, MAX_DEPTH, MAX_VALUES, KeyPath, Node, Origin, Problems
from segue.errors import ConfigError

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*", re.ASCII)
_BASED_INTEGER = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_SPECIAL_FLOAT = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)
_LABEL = re.compile(r"0\d[\d_]*|[\d_]+_\d\d?")
_ODD_SPACE = r"[\xa0\u2000-\u200b\u202f\u2060\u3000\ufeff]"
_PASTED = re.compile(rf"^[\u2018-\u201f]|(?:^-?|:){_ODD_SPACE}|{_ODD_SPACE}(?:$|#)")
_CORE = "tag:yaml.org,2002:"
_TAGS = (None, *(_CORE + name for name in ("str", "int", "float", "bool", "null", "seq", "map")))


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


def unquoted(text: str, origin: Origin) -> Node:
    value = scalar(text)
    return Node(value, origin, digits=text if type(value) in (int, float) else None)


def pasted(text: str) -> str | None:
    """What is wrong with unquoted text in which a character only looks like a quote or a space."""
    if not (found := _PASTED.search(text)):
        return None
    character = found[0].strip("-:#")
    remedy = "straight quotes" if "QUOTATION" in (name := unicodedata.name(character)) else "a plain space or none"
    return f"a {name.lower()} (U+{ord(character):04X}) is not syntax; use {remedy}"


def needs_quotes(text: str) -> bool:
    """Whether text that ruamel.yaml may write bare would not be read back as it is."""
    return scalar(text) != text or not text.isprintable() or text[0] in ":?" or bool(pasted(text))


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
    yaml.Scanner, yaml.Parser = _Scanner, _Parser
    try:
        return _Composer(yaml.parse(content), origin, problems).document()
    except MarkedYAMLError as error:
        raise ConfigError(_explain(error, origin)) from error
    except ReaderError as error:
        raise ConfigError(_unreadable(error, content, yaml.reader.encoding, origin)) from error
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        raise ConfigError(f"{origin.source}: not YAML: {' '.join(str(error).split())}") from error


def _unreadable(error: ReaderError, content: bytes | str, encoding: str, origin: Origin) -> str:
    if isinstance(content, str):
        return f"{origin}: the character U+{error.character:04X} is not allowed"
    if error.encoding == "unicode":
        before = content.decode(encoding)[: error.position]
        problem = f"the control character U+{error.character:04X} is not allowed"
    else:
        before = content[: error.position].decode(encoding)
        problem = f"the byte 0x{error.character:02X} is not {encoding.upper()}"
    line = before.count("\n") + 1
    return f"{replace(origin, line=line)}: {problem}; save the file as plain text in UTF-8"


def _explain(error: MarkedYAMLError, origin: Origin) -> str:
    problem = str(error.problem)
    if "'\\t'" in problem:
        problem = "a tab cannot indent YAML; use spaces"
    elif "got '{'" in problem:
        problem += '. Inside {...} or [...], put "${...}" in quotes'
    elif "escape" in problem:
        problem += ". Put text with backslashes in single quotes"
    elif "cannot start any token" in problem or "alphabetic or numeric" in problem:
        problem += ". Put text that starts with *, &, %, @ or ` in quotes"
    elif origin.line is None and "end" in problem:
        problem += ". If it has spaces, put the whole override in quotes for the shell"
    elif "mapping values" in problem:
        problem += ". Check the indentation and the space after the colon above, or put text with ': ' in quotes"
    if error.context and error.context_mark and error.context_mark.line != error.problem_mark.line:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    return f"{_at(origin, error.problem_mark)}: {problem}"


def _at(origin: Origin, mark: Any) -> Origin:
    return origin if origin.line is None else replace(origin, line=mark.line + 1)


class _Scanner(Scanner):
    """YAML allows tabs anywhere but in indentation; ruamel.yaml allows them only inside brackets."""

    def scan_to_next_token(self) -> None:
        reader = self.reader
        super().scan_to_next_token()
        while reader.peek() == "\t":
            width = self.blanks()
            indents = not reader.buffer[reader.pointer - reader.column : reader.pointer].strip()
            if indents and reader.peek(width) not in "#\r\n\0":
                return
            reader.forward(width)
            super().scan_to_next_token()

    def scan_plain_spaces(self, indent: Any, start_mark: Any) -> Any:
        spaces = self.reader.prefix(width := self.blanks())
        self.reader.forward(width)
        if spaces and self.reader.peek() not in "\r\n\x85\u2028\u2029":
            return [spaces]
        return super().scan_plain_spaces(indent, start_mark)

    def blanks(self) -> int:
        width = 0
        while self.reader.peek(width) in " \t":
            width += 1
        return width

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        if problem := pasted(token.value):
            raise ScannerError(problem=problem, problem_mark=token.start_mark)
        return token


class _Parser(Parser):
    def parse_flow_mapping_empty_value(self) -> Any:
        """YAML reads `{a:1}`, `{a=1}` and the 5 of `{a: 0,5}` as keys set to null, and null removes in silence."""
        problem = "inside {...}, write each entry as `key: value`, with a space after the colon and a decimal point"
        raise ParserError(problem=problem, problem_mark=self.scanner.peek_token().start_mark)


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
                problem = (
                    f"*{event.anchor} refers to no anchor that ends above it in this file; put a pattern in quotes"
                )
                raise ConfigError(origin.problem(path, problem))
            node, size, height = self.anchors[event.anchor]
            self.count(origin, size, len(path) + height)
            return node
        if event.tag not in _TAGS:
            self.problems.add(origin, path, f"YAML tags ({event.tag}) are not supported; use `type` or `_ref_`")
        before, outer_deepest, self.deepest = self.values, self.deepest, 0
        # Long text counts for more, or a few aliases of it would fill the memory.
        self.count(origin, 1 + len(getattr(event, "value", "")) // 100, len(path))
        if isinstance(event, events.MappingStartEvent):
            node = Node(self.mapping(path), origin)
        elif isinstance(event, events.SequenceStartEvent):
            node = Node([self.compose(item, (*path, index)) for index, item in enumerate(self.until_end())], origin)
        elif event.tag == f"{_CORE}str" or (event.style and not event.tag):
            # JSON writes a character beyond 16 bits as two escapes.
            node = Node(event.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass"), origin)
        else:
            node = unquoted(event.value, origin)
            if event.tag == f"{_CORE}float" and node.digits:
                node = replace(node, value=float(node.value))
        if event.anchor:
            self.anchors[event.anchor] = node, self.values - before, self.deepest - len(path)
        self.deepest = max(self.deepest, outer_deepest)
        return node

    def mapping(self, path: KeyPath) -> dict[Any, Node]:
        own: dict[Any, Node] = {}
        merged: dict[Any, Node] = {}
        has_labels = False
        for event in self.until_end():
            key = self.compose(event, (*path, "?"))
            if isinstance(key.value, dict | list):
                raise ConfigError(key.origin.problem(path, "a key must be a plain name"))
            if key.digits and _LABEL.fullmatch(key.digits):
                # `01` and `2024_01_15` are names, and then so is the `10` beside them.
                key, has_labels = Node(key.digits, key.origin), True
            child = self.compose(next(self.stream), (*path, key.value))
            if key.value == "<<" and not getattr(event, "style", None):
                for source in child.value if isinstance(child.value, list) else [child]:
                    if not isinstance(source.value, dict):
                        raise ConfigError(key.origin.problem(path, "<< merges mappings only"))
                    merged |= {name: each for name, each in source.value.items() if name not in merged}
            elif key.value in own:
                self.problems.add(key.origin, path, f"duplicate key {key.value!r}, first at {own[key.value].origin}")
            else:
                own[key.value] = replace(child, origin=key.origin)
        return {str(key) if has_labels and type(key) is int else key: each for key, each in (merged | own).items()}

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
