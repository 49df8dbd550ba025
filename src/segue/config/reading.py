"""YAML 1.2 and JSON into nodes, within the limits on size, depth and alias expansion."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, StreamMark, YAMLError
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
_LABEL = re.compile(r"0\d[\d_]*|[\d_]+_\d\d?")  # Digits that are more likely a name than a number.
_ODD_SPACE = r"[\xa0\u2000-\u200b\u202f\u2060\u3000\ufeff]"
_PASTED = re.compile(rf"^[\u2018-\u201f]|(?:^-?|:){_ODD_SPACE}|{_ODD_SPACE}(?:$|#)")
_CORE = "tag:yaml.org,2002:"
_TAGS = (None, *(_CORE + name for name in ("str", "int", "float", "bool", "null", "seq", "map")))

_ValueEvent = events.AliasEvent | events.ScalarEvent | events.MappingStartEvent | events.SequenceStartEvent


def scalar(text: str) -> str | int | float | bool | None:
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
    if _FLOAT.fullmatch(text):
        return float(text)
    return text


def unquoted(text: str, origin: Origin) -> Node:
    """The node for unquoted text. A number keeps the digits that it was written with."""
    value = scalar(text)
    digits = text if type(value) in (int, float) else None
    return Node(value, origin, digits=digits)


def lookalike_problem(text: str) -> str | None:
    """What is wrong with unquoted text in which a character only looks like a quote or a space, or else None."""
    match = _PASTED.search(text)
    if match is None:
        return None
    character = match[0].strip("-:#")
    name = unicodedata.name(character)
    remedy = "straight quotes" if "QUOTATION" in name else "a plain space or none"
    return f"a {name.lower()} (U+{ord(character):04X}) is not syntax; use {remedy}"


def needs_quotes(text: str) -> bool:
    """Whether text that ruamel.yaml may write bare would not be read back as it is."""
    return scalar(text) != text or not text.isprintable() or text[0] in ":?" or bool(lookalike_problem(text))


def read_file(path: Path, problems: Problems) -> Node:
    """The tree in a YAML or JSON file."""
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
    """The tree in some YAML or JSON. A mistake goes to `problems` if the reading can go on, and is raised if not."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _Scanner
    yaml.Parser = _Parser
    try:
        return _Composer(yaml.parse(content), origin, problems).document()
    except MarkedYAMLError as error:
        raise ConfigError(_explain_syntax_error(error, origin)) from error
    except ReaderError as error:
        raise ConfigError(_explain_bad_character(error, content, yaml.reader.encoding, origin)) from error
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        in_one_line = " ".join(str(error).split())
        raise ConfigError(f"{origin.source}: not YAML: {in_one_line}") from error


def _explain_bad_character(error: ReaderError, content: bytes | str, encoding: str, origin: Origin) -> str:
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


def _explain_syntax_error(error: MarkedYAMLError, origin: Origin) -> str:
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
    return f"{_origin_at(origin, error.problem_mark)}: {problem}"


def _origin_at(origin: Origin, mark: StreamMark) -> Origin:
    """The origin with the line of a parser's mark, unless the source has no lines."""
    return origin if origin.line is None else replace(origin, line=mark.line + 1)


class _Scanner(Scanner):
    """YAML allows tabs anywhere but in indentation; ruamel.yaml allows them only inside brackets."""

    def scan_to_next_token(self) -> None:
        reader = self.reader
        super().scan_to_next_token()
        while reader.peek() == "\t":
            width = self.count_blanks()
            line_so_far = reader.buffer[reader.pointer - reader.column : reader.pointer]
            is_indentation = not line_so_far.strip()
            if is_indentation and reader.peek(width) not in "#\r\n\0":
                return
            reader.forward(width)
            super().scan_to_next_token()

    def scan_plain_spaces(self, indent: Any, start_mark: Any) -> Any:
        width = self.count_blanks()
        spaces = self.reader.prefix(width)
        self.reader.forward(width)
        if spaces and self.reader.peek() not in "\r\n\x85\u2028\u2029":
            return [spaces]
        return super().scan_plain_spaces(indent, start_mark)

    def count_blanks(self) -> int:
        width = 0
        while self.reader.peek(width) in " \t":
            width += 1
        return width

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        if problem := lookalike_problem(token.value):
            raise ScannerError(problem=problem, problem_mark=token.start_mark)
        return token


class _Parser(Parser):
    def parse_flow_mapping_empty_value(self) -> Any:
        """Refuse a key without a value.

        YAML reads `{a:1}`, `{a=1}` and the 5 of `{a: 0,5}` as keys set to null, which would silently remove a setting.
        """
        problem = "inside {...}, write each entry as `key: value`, with a space after the colon and a decimal point"
        raise ParserError(problem=problem, problem_mark=self.scanner.peek_token().start_mark)


class _Anchor(NamedTuple):
    """An anchored node, with what each alias of it adds towards the limits."""

    node: Node
    values: int
    height: int


class _Composer:
    """Builds nodes from parser events, so that a limit stops the reading and not only its result."""

    def __init__(self, stream: Iterator[Any], origin: Origin, problems: Problems) -> None:
        self.stream = stream
        self.origin = origin
        self.problems = problems
        self.anchors: dict[str, _Anchor] = {}
        self.values = 0
        self.deepest = 0

    def document(self) -> Node:
        """The stream's one document. Empty documents do not count."""
        documents = []
        for event in self.stream:
            if isinstance(event, events.DocumentStartEvent):
                document = self.compose(next(self.stream), ())
                if document.value is not None:
                    documents.append(document)
        if len(documents) > 1:
            raise ConfigError(f"{documents[1].origin}: a config is one YAML document; remove the '---' above")
        return documents[0] if documents else Node({}, self.origin)

    def compose(self, event: _ValueEvent, path: KeyPath) -> Node:
        """The node that starts with this event. Takes the rest of the node's events from the stream."""
        origin = _origin_at(self.origin, event.start_mark)
        if isinstance(event, events.AliasEvent):
            return self.alias(event.anchor, origin, path)
        if event.tag not in _TAGS:
            self.problems.add(origin, path, f"YAML tags ({event.tag}) are not supported; use `type` or `_ref_`")

        # The node's own size and height are measured, in case it is anchored.
        values_before = self.values
        deepest_before = self.deepest
        self.deepest = 0
        if isinstance(event, events.ScalarEvent):
            # Long text counts for more, or a few aliases of it would fill the memory.
            self.count(origin, 1 + len(event.value) // 100, len(path))
            node = _scalar_node(event, origin)
        elif isinstance(event, events.MappingStartEvent):
            self.count(origin, 1, len(path))
            node = Node(self.mapping(path), origin)
        else:
            self.count(origin, 1, len(path))
            items = [self.compose(item, (*path, index)) for index, item in enumerate(self.until_end())]
            node = Node(items, origin)
        if event.anchor:
            self.anchors[event.anchor] = _Anchor(node, self.values - values_before, self.deepest - len(path))
        self.deepest = max(self.deepest, deepest_before)
        return node

    def alias(self, name: str, origin: Origin, path: KeyPath) -> Node:
        if name not in self.anchors:
            problem = f"*{name} refers to no anchor that ends above it in this file; put a pattern in quotes"
            raise ConfigError(origin.problem(path, problem))
        anchor = self.anchors[name]
        self.count(origin, anchor.values, len(path) + anchor.height)
        return anchor.node

    def mapping(self, path: KeyPath) -> dict[Any, Node]:
        written: dict[Any, Node] = {}
        merged_in: dict[Any, Node] = {}
        has_labels = False
        for event in self.until_end():
            key = self.compose(event, (*path, "?"))
            if isinstance(key.value, dict | list):
                raise ConfigError(key.origin.problem(path, "a key must be a plain name"))
            if key.digits and _LABEL.fullmatch(key.digits):
                key = Node(key.digits, key.origin)
                has_labels = True
            child = self.compose(next(self.stream), (*path, key.value))
            if key.value == "<<" and not _is_quoted(event):
                sources = child.value if isinstance(child.value, list) else [child]
                for source in sources:
                    if not isinstance(source.value, dict):
                        raise ConfigError(key.origin.problem(path, "<< merges mappings only"))
                    merged_in |= {name: node for name, node in source.value.items() if name not in merged_in}
            elif key.value in written:
                first_origin = written[key.value].origin
                self.problems.add(key.origin, path, f"duplicate key {key.value!r}, first at {first_origin}")
            else:
                written[key.value] = replace(child, origin=key.origin)
        entries = merged_in | written
        if not has_labels:
            return entries
        # `01` and `2024_01_15` are names, and then so is the `10` beside them.
        return {str(name) if type(name) is int else name: node for name, node in entries.items()}

    def until_end(self) -> Iterator[_ValueEvent]:
        """The stream's events up to the end of the present mapping or list."""
        while True:
            event = next(self.stream)
            if isinstance(event, events.CollectionEndEvent):
                return
            yield event

    def count(self, origin: Origin, values: int, depth: int) -> None:
        """Add to what has been read, and refuse the config if that exceeds a limit."""
        self.values += values
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise ConfigError(f"{origin}: nested more than {MAX_DEPTH} levels deep")
        if self.values > MAX_VALUES:
            raise ConfigError(f"{origin}: more than {MAX_VALUES:,} keys and values once aliases are expanded")


def _is_quoted(event: _ValueEvent) -> bool:
    return isinstance(event, events.ScalarEvent) and bool(event.style)


def _scalar_node(event: events.ScalarEvent, origin: Origin) -> Node:
    if event.tag == f"{_CORE}str" or (event.style and not event.tag):
        # JSON writes a character beyond 16 bits as two escapes, which this joins.
        text = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return Node(text, origin)
    node = unquoted(event.value, origin)
    if event.tag == f"{_CORE}float" and node.digits:
        return replace(node, value=float(node.value))
    return node
