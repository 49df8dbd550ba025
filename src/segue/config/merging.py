"""How one layer of a config lands on another."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from segue.config.nodes import KeyPath, Layer, Node, Problems

DELETE = "_delete_"
_WHOLE = ("_raw_", "_ref_")


@dataclass
class Merger:
    problems: Problems
    notes: list[str] = field(default_factory=list)

    def merge(self, base: Node | None, over: Node, path: KeyPath = ()) -> Node:
        if _has(base, "type") and isinstance(over.value, str) and "${" not in over.value:
            assert base is not None
            merged = self._merge_mappings(base, Node({"type": over}, over.origin), path)
            return merged if len(merged.value) > 1 else over
        if isinstance(over.value, list):
            items = [self.merge(None, item, (*path, index)) for index, item in enumerate(over.value)]
            return replace(over, value=items)
        if not isinstance(over.value, dict):
            return over
        if base and _has(base, "_raw_") and not _has(over, "type", "_ref_") and not self.replaces(over, path):
            inner = over.without(DELETE)
            merged = self._merge_data(base.value["_raw_"], inner.value.get("_raw_", inner), path)
            return Node(inner.value | {"_raw_": merged} if "_raw_" in inner.value else {"_raw_": merged}, base.origin)
        if "_raw_" in over.value:
            return over.without(DELETE)
        if self.replaces(over, path) or base is None or "_ref_" in over.value or _has(base, *_WHOLE):
            return self._merge_mappings(Node({}, over.origin), over, path)
        if isinstance(base.value, str) and "${" in base.value:
            return replace(base, overlays=(*base.overlays, over))
        if isinstance(base.value, list) and over.origin.layer >= Layer.OVERRIDE and "type" not in over.value:
            return self._merge_items(base, over, path, self.merge)
        if isinstance(base.value, str):
            # A bare name is a component without arguments, so a later layer can give it some.
            return self._merge_mappings(Node({"type": base}, base.origin), over, path)
        if base.value is not None and not isinstance(base.value, dict | list | int | float) and not _has(over, "type"):
            self.problems.add(over.origin, path, "this is a live object, so its settings cannot be overridden")
        return self._merge_mappings(base if isinstance(base.value, dict) else Node({}, over.origin), over, path)

    def replaces(self, node: Node, path: KeyPath) -> bool:
        marker = node.get(DELETE)
        if marker and not isinstance(marker.value, bool):
            self.problems.add(marker.origin, path, f"{DELETE} is true or false, not {marker.plain()!r}")
        return marker is not None and marker.value is True

    def _merge_mappings(self, base: Node, over: Node, path: KeyPath) -> Node:
        if _has(base, "type") and _has(over, "type") and not _same_type(base.value["type"], over.value["type"]):
            base = self._drop_arguments(base, over, path)
        merged = dict(base.value)
        for written, child in over.without(DELETE).value.items():
            key = base.own_key(written)
            merged[key] = self.merge(merged.get(key), child, (*path, key))
        return Node(merged, base.origin)

    def _merge_data(self, base: Node | None, over: Node, path: KeyPath) -> Node:
        """Inside `_raw_`, mappings merge as elsewhere, but `type` is a key like any other."""
        if not isinstance(over.value, dict):
            return over
        if base is None or self.replaces(over, path):
            base = Node({}, over.origin)
        elif isinstance(base.value, list) and over.origin.layer >= Layer.OVERRIDE:
            return self._merge_items(base, over, path, self._merge_data)
        elif not isinstance(base.value, dict):
            base = Node({}, over.origin)
        children = [(base.own_key(key), child) for key, child in over.without(DELETE).value.items()]
        merged = {key: self._merge_data(base.value.get(key), child, (*path, key)) for key, child in children}
        return Node(base.value | merged, base.origin)

    def _drop_arguments(self, base: Node, over: Node, path: KeyPath) -> Node:
        kept = {key: child for key, child in base.value.items() if key == "lr" and path[-1:] == ("optimizer",)}
        if dropped := [str(key) for key in base.value if key not in kept and key not in over.value]:
            change = f"type changes from {base.value['type'].value} to {over.value['type'].value}"
            self.notes.append(over.value["type"].origin.problem(path, f"{change}, which drops {', '.join(dropped)}"))
        return Node(kept, over.origin)

    def _merge_items(self, base: Node, over: Node, path: KeyPath, merge: Callable[..., Node]) -> Node:
        items = list(base.value)
        for key, child in over.value.items():
            index = next((i for i in range(-len(items), len(items)) if str(i) == str(key)), None)
            if index is None:
                self.problems.add(
                    child.origin, path, f"no item {key!r} in this list of {len(items)}; items count from 0"
                )
            else:
                items[index] = merge(items[index], child, (*path, index))
        return replace(base, value=items)


def _has(node: Node | None, *keys: str) -> bool:
    return node is not None and isinstance(node.value, dict) and any(key in node.value for key in keys)


def _same_type(one: Node, other: Node) -> bool:
    """`adamw`, `AdamW` and `torch.optim.AdamW` are one type."""
    spellings = {
        str(node.value)
        .removeprefix("torch.optim.")
        .removeprefix("torch.nn.")
        .lower()
        .replace("_", "")
        .removesuffix("loss")
        for node in (one, other)
    }
    return len(spellings) == 1
