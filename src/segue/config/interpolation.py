"""`${a.b}`, `${env:NAME,default}` and `${here}`. `$${` is a literal `${`."""

import os
import re
from dataclasses import replace

from segue.config.merging import Merger
from segue.config.nodes import MAX_BYTES, MAX_DEPTH, MAX_VALUES, Broken, KeyPath, Node, Origin, dotted
from segue.config.reading import unquoted
from segue.errors import ConfigError, suggest

_TOKEN = re.compile(r"\$\$\{|\$\{|\}")
_MAX_CHAIN = 100
_MAX_HINTS = 20


def interpolate(tree: Node, merger: Merger) -> Node:
    return _Resolver(tree, merger).resolve(tree, ())


class _Unresolved(Exception):
    """Carries the reason, or nothing if the cause has been reported already."""


class _Resolver:
    def __init__(self, tree: Node, merger: Merger) -> None:
        self.tree, self.merger = tree, merger
        self.done: dict[KeyPath, Node] = {}
        self.open: list[KeyPath] = []
        self.values = self.characters = self.nesting = 0

    def resolve(self, node: Node, path: KeyPath) -> Node:
        if path in self.done:
            return self.done[path]
        if path in self.open:
            cycle = [*self.open[self.open.index(path) :], path]
            raise _Unresolved(f"interpolation cycle: {' -> '.join(map(dotted, cycle))}")
        if len(self.open) + self.nesting > _MAX_CHAIN:
            raise ConfigError(node.origin.problem(path, f"interpolations chain more than {_MAX_CHAIN} deep"))
        self.open.append(path)
        try:
            self.done[path] = self._resolve(node, path)
        finally:
            self.open.pop()
        return self.done[path]

    def _resolve(self, node: Node, path: KeyPath) -> Node:
        value = node.value
        if isinstance(value, dict) and "_raw_" not in value:
            return replace(node, value={key: self.resolve(child, (*path, key)) for key, child in value.items()})
        if isinstance(value, list):
            return replace(node, value=[self.resolve(child, (*path, index)) for index, child in enumerate(value)])
        if not isinstance(value, str) or "${" not in value:
            return node
        try:
            resolved = replace(self.text(value, node.origin), origin=node.origin)
        except _Unresolved as error:
            if error.args:
                self.merger.problems.add(node.origin, path, str(error))
            return Node(Broken, node.origin)
        self.count(resolved, len(path), node.origin)
        for index, overlay in enumerate(node.overlays):
            resolved = self.merger.merge(resolved, self.resolve(overlay, (*path, f"(layer {index})")), path)
        return resolved

    def text(self, text: str, origin: Origin) -> Node:
        """A lone `${...}` keeps its value's type; anything else becomes text."""
        pieces = _split(text)
        nodes = [self.expression(piece, origin) if inside else Node(piece, origin) for piece, inside in pieces]
        values = [node.digits or node.value for node in nodes]
        if len(pieces) == 1:
            value = nodes[0].value
            is_variable = pieces[0][1] and pieces[0][0].lstrip().startswith("env:")
            return unquoted(value, origin) if is_variable and isinstance(value, str) and value else nodes[0]
        if any(isinstance(value, dict | list) for value in values):
            raise _Unresolved(f"{text!r} puts a mapping or a list inside text")
        self.characters += sum(len(str(value)) for value in values)
        if self.characters > MAX_BYTES:
            raise ConfigError(f"{origin}: interpolation makes more than {MAX_BYTES:,} characters of text")
        return Node("".join(map(str, values)), origin)

    def inner(self, text: str, origin: Origin) -> Node:
        self.nesting += 1
        try:
            if self.nesting > MAX_DEPTH:
                raise _Unresolved(f"${{...}} is nested more than {MAX_DEPTH} levels deep")
            return self.text(text, origin) if text else Node(text, origin)
        finally:
            self.nesting -= 1

    def expression(self, expression: str, origin: Origin) -> Node:
        expression = expression.strip()
        if expression == "here":
            return Node(str(origin.folder), origin)
        if not expression.startswith("env:"):
            target = self.inner(expression, origin)
            return self.reference(target.digits or str(target.value))
        name, comma, default = (part.strip() for part in expression.removeprefix("env:").partition(","))
        if name.isprintable() and name in os.environ:
            return Node(os.environ[name], origin)
        if not comma:
            raise _Unresolved(f"the environment variable {name} is not set. A default goes after a comma")
        return self.inner(default.strip("'\""), origin)

    def reference(self, reference: str) -> Node:
        node, resolved = self.tree, False
        path: KeyPath = ()
        for key in reference.split("."):
            if isinstance(node.value, str) and not resolved:
                node, resolved = self.resolve(node, path), True
            if node.value is Broken:
                raise _Unresolved
            child = node.get(key) if len(key) < 200 else None
            if child is None:
                raise _Unresolved(
                    f"${{{reference}}}: {dotted(path) or 'the config'} has no {key!r}.{self.hint(key, node)}"
                )
            resolved = resolved or key == "_raw_"
            node, path = child, (*path, int(key) if isinstance(node.value, list) else node.own_key(key))
        node = node if resolved else self.resolve(node, path)
        if node.value is Broken:
            raise _Unresolved
        return node

    def hint(self, key: str, node: Node) -> str:
        if node is self.tree and key.isupper():
            return f" For an environment variable, write ${{env:{key}}}"
        # Each suggestion compares with every key, so thousands of them would take hours.
        worthwhile = isinstance(node.value, dict) and len(self.merger.problems.found) < _MAX_HINTS
        return suggest(key, map(str, node.value)) if worthwhile else ""

    def count(self, node: Node, depth: int, origin: Origin) -> None:
        self.values += 1 + (len(node.value) // 100 if isinstance(node.value, str) else 0)
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise ConfigError(f"{origin}: interpolation makes more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(node.value, dict | list):
            for child in node.value.values() if isinstance(node.value, dict) else node.value:
                self.count(child, depth + 1, origin)


def _split(text: str) -> list[tuple[str, bool]]:
    """The text's pieces, each with whether it is the inside of a `${...}`."""
    pieces, start, depth = [], 0, 0
    for token in _TOKEN.finditer(text):
        if token[0] == "}":
            if depth == 1:
                pieces.append((text[start : token.start()], True))
                start = token.end()
            depth = max(depth - 1, 0)
        elif depth:
            depth += 1
        else:
            escaped = token[0] == "$${"
            pieces.append((text[start : token.start()] + ("${" if escaped else ""), False))
            start, depth = token.end(), 0 if escaped else 1
    if depth:
        raise _Unresolved(f"a ${{ is never closed in {text[:80]!r}. Write $${{ for a literal one")
    return [
        (piece, is_expression) for piece, is_expression in (*pieces, (text[start:], False)) if piece or is_expression
    ]
