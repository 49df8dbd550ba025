"""Named clients override the stage's settings, and their tasks override those. This writes each task out in full."""

from dataclasses import replace

from segue.config.annotations import convert
from segue.config.interpolation import interpolate
from segue.config.merging import Merger
from segue.config.nodes import Node
from segue.errors import ConfigError

INHERITED = ("data", "optimizer", "schedule", "param_groups", "gradient_transforms")
MAX_TASKS = 2000


def with_whole_clients(tree: Node, merger: Merger) -> Node:
    """The interpolated tree. A split that any client sets belongs to the clients, and leaves the top level."""
    clients = tree.get("federation", "clients")
    if clients is None or not isinstance(clients.value, dict) or not _mapping(tree.get("data")):
        return interpolate(tree, merger)
    base = _with(tree, federation=tree.value["federation"].without("clients"))
    layers = {name: _layers(client) for name, client in clients.value.items() if client.value is not None}
    if sum(map(len, layers.values())) > MAX_TASKS:
        raise ConfigError(f"{clients.origin}: federation.clients: more than {MAX_TASKS:,} tasks; use a `partition`")
    every = [layer for tasks in layers.values() for task in tasks for layer in task]
    own_splits = {name for layer in every for name in _mapping(layer.get("data"))} - {"train", "_delete_"}
    shared = [name for name in _mapping(tree.get("data")) if name != "train" and name not in own_splits]

    whole, first = {}, None
    for name, tasks in layers.items():
        written = []
        for task in tasks:
            if not all(isinstance(layer.value, dict) for layer in task):
                written.append(task[-1])  # The checker says what is wrong with it.
                continue
            merged = base if _inherits(task[-1]) else base.without(*INHERITED)
            for layer in task:
                merged = merger.merge(merged, layer)
            first = first or merged.get("data", "train")
            keys = dict.fromkeys([*INHERITED, *(key for layer in task for key in layer.value)])
            resolved = interpolate(merged, merger)
            own = Node({key: resolved.value[key] for key in keys if key in resolved.value}, task[-1].origin)
            own = _with(own, data=own.value["data"].without(*shared)) if _mapping(own.get("data")) else own
            written.append(_with(own, inherit=Node(False, own.origin)))
        whole[name] = Node({"tasks": Node(written, clients.value[name].origin)}, clients.value[name].origin)

    # The top level may be only a template, so the first client's training data stands in for it.
    top = interpolate(_with(base, data=_with(base.value["data"], train=first)) if first else base, merger)
    federation = _with(top.value["federation"], clients=replace(clients, value=whole))
    return _with(top, data=top.value["data"].without(*own_splits), federation=federation)


def _layers(client: Node) -> list[list[Node]]:
    """For each task, what is merged over the stage."""
    tasks = client.get("tasks")
    if tasks is None or not isinstance(tasks.value, list) or not tasks.value:
        return [[client.without("tasks") if tasks and not tasks.value else client]]
    return [[client.without("tasks"), task] for task in tasks.value]


def _mapping(node: Node | None) -> dict[str, Node]:
    return node.value if node and isinstance(node.value, dict) else {}


def _with(node: Node, **children: Node) -> Node:
    return replace(node, value=node.value | children)


def _inherits(task: Node) -> bool:
    try:
        return convert(getattr(task.get("inherit"), "value", True), bool)
    except (TypeError, ValueError):
        return True  # The checker says what is wrong with it.
