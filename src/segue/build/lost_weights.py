"""Telling when an earlier stage's weights are left behind, unless the config evidently asks for that."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from segue._utils.notices import warn
from segue.build.alignment import are_equal
from segue.build.pretrained import shape_of, summarise_keys
from segue.build.task_changes import TaskChange
from segue.errors import InputError

_REMEDY = "Load them with `pretrained` and its `rename`, or set `start_from: scratch`"


@dataclass
class Handover:
    """What came of carrying weights into a task."""

    task: nn.Module
    saved: Mapping[str, object]
    origins: dict[str, str]
    """For each key of the task that has a saved value in whole or in part, the key that it was saved under."""
    reshaped: Collection[str]
    """The saved keys that have a place in the task, but of another shape."""
    change: TaskChange
    stage_name: str


def report_lost_weights(handover: Handover) -> None:
    """A head that is dropped, replaced or resized is ordinary, and passes."""
    state = handover.task.state_dict()
    parameters = dict(handover.task.named_parameters(remove_duplicate=False))
    networks = [name for name, child in handover.task.named_children() if list(child.parameters())]
    weights = {key: value for key, value in handover.saved.items() if _is_weight(value)}
    used = set(handover.origins.values())
    fresh = [key for key in parameters if key in state and key not in handover.origins]
    # A live module holds its trained values, whatever it is called.
    left = [key for key in weights if key not in used and not any(are_equal(weights[key], state[new]) for new in fresh)]

    if left and len(left) == len(weights):
        _report_all_lost(handover, networks)
        return
    unplaced = [key for key in left if key not in handover.reshaped]
    replaced = tuple(f"{part}." for part in handover.change.replaced_parts())
    lost = set(_of_removed_wrappers(unplaced, handover.origins))
    for network in networks:
        old_keys = _under(network, weights)
        gone = _under(network, unplaced)
        new_keys = _under(network, fresh)
        if old_keys and _under(network, left) == old_keys:
            is_small_and_new = network in handover.change.rebuilt and 2 * len(old_keys) < len(weights)
            if handover.change.is_rewrapped(network):
                lost.update(old_keys)
            elif not is_small_and_new:
                lost.update(gone)
        elif 2 * len(gone) > len(old_keys) and len(new_keys) >= len(old_keys) - len(gone):
            lost.update(gone)
        else:
            # A new parameter of the very shape suggests that the weight is still there under another name.
            shapes = {shape_of(state[key]) for key in new_keys if state[key].ndim > 1}
            lost.update(key for key in gone if shape_of(weights[key]) in shapes and not key.startswith(replaced))
    if lost:
        warn(
            f"weights from {handover.stage_name} have no clear place in this stage's task, and are left behind: "
            f"{summarise_keys(lost, weights)}. An adapter has to be merged before its wrapper is removed. "
            "Weights that have only changed their name can be loaded with `pretrained` and its `rename`"
        )


def _report_all_lost(handover: Handover, networks: list[str]) -> None:
    message = f"none of the weights from {handover.stage_name} can be carried into this stage's task"
    for network in networks:
        if handover.change.is_rewrapped(network):
            raise InputError(f"{message}, although one task.{network} wraps the other. {_REMEDY}")
    warn(f"{message}, so it starts untrained. {_REMEDY}")


def _of_removed_wrappers(keys: list[str], origins: dict[str, str]) -> list[str]:
    """Those that stood beside a single layer in a wrapper around it, as an adapter's do."""
    wrappers = set()
    for new_key, old_key in origins.items():
        *network, new_name = new_key.split(".")[:-1] or [""]
        wrapper, _, old_name = old_key.rpartition(".")[0].rpartition(".")
        if network and old_name != new_name and wrapper.endswith(f".{new_name}"):
            wrappers.add(f"{wrapper}.")
    return [key for key in keys if key.startswith(tuple(wrappers))]


def _under(module: str, keys: Collection[str]) -> list[str]:
    return [key for key in keys if key.startswith(f"{module}.")]


def _is_weight(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
