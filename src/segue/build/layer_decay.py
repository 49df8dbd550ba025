"""The layers of `layer_decay`, and a look at whether they leave out parameters that come before them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from torch import jit, nn
from torch.utils.hooks import RemovableHandle

from segue._utils import patterns, trees
from segue._utils.notices import warn
from segue.build.pretrained import summarise_keys
from segue.config.settings import Settings
from segue.optim.optimizers import Optimizers


@dataclass
class Layer:
    matches: list[patterns.Match] = field(default_factory=list)
    modules: list[nn.Module] = field(default_factory=list)


def find_layers(task: nn.Module, entries: list[str] | list[str | list[str]]) -> list[Layer]:
    """Each module that a pattern matches is a layer, and all that a list of patterns matches is one."""
    layers = []
    for entry in entries:
        if isinstance(entry, list):
            layers.append(Layer(patterns.match(task, entry), list(patterns.modules(task, entry, True).values())))
        elif not patterns.modules(task, [entry], optional=True) and patterns.match(task, [entry], optional=True):
            layers.append(Layer(patterns.match(task, [entry])))
        else:
            for name, module in patterns.modules(task, [entry]).items():
                matches = [patterns.Match(value, [key], [key]) for key, value in module.named_parameters(name)]
                layers.append(Layer(matches, [module]))
    return [layer for layer in layers if layer.matches]


def watch_first_step(
    steps: Iterator[None], task: nn.Module, settings: Settings, optimizers: Optimizers
) -> Iterator[None]:
    """The same steps. The first shows whether a layer depends on parameters that are left at the full rate."""
    if settings.layer_decay:
        with _watching(task, find_layers(task, settings.layer_decay.layers), settings, optimizers):
            first = list(islice(steps, 1))
        yield from first
    yield from steps


@contextmanager
def _watching(task: nn.Module, layers: list[Layer], settings: Settings, optimizers: Optimizers) -> Iterator[None]:
    unlisted = _unlisted_names(task, layers, settings, optimizers)
    names = [name for name, _ in task.named_parameters()]
    if not unlisted:
        yield
    elif settings.runtime.compile:
        # A hook would change the compiled graph, so the order of registration has to stand in for the order of use.
        last = max(names.index(name) for name in _names_in(task, layers))
        _warn_of(unlisted.intersection(names[:last]), names, "may come")
        yield
    else:
        trace = _Trace(task, layers, unlisted)
        try:
            yield
        finally:
            trace.close()
        _warn_of(trace.upstream, names, "comes")


def _names_in(task: nn.Module, layers: list[Layer]) -> set[str]:
    ids = {id(match.parameter) for layer in layers for match in layer.matches}
    return {name for name, parameter in task.named_parameters() if id(parameter) in ids}


def _unlisted_names(task: nn.Module, layers: list[Layer], settings: Settings, optimizers: Optimizers) -> set[str]:
    """The parameters that share an optimizer with a layer, and whose rate neither a layer nor a rule sets."""
    listed = _names_in(task, layers)
    names = {id(parameter): name for name, parameter in task.named_parameters()}
    unlisted: set[str] = set()
    for optimizer in optimizers.managed.values():
        share = {names[id(parameter)] for parameter in optimizer.parameters() if id(parameter) in names}
        if share & listed:
            unlisted |= share - listed
    for rule in settings.param_groups.values():
        if unlisted and (rule.lr_scale is not None or "lr" in rule.options):
            unlisted -= patterns.select(task, rule.match, optional=True).keys()
    return unlisted


def _warn_of(early: set[str], names: list[str], verb: str) -> None:
    if early:
        warn(
            f"layer_decay leaves the full rate to what {verb} before one of its layers and is in none: "
            f"{summarise_keys(early, names)}. Add each to `layers`, where a list of patterns is one layer, "
            "or give it an `lr_scale` in `param_groups`"
        )


class _Trace:
    """Follows the autograd graph back from each module in a layer, the first time that it records one."""

    def __init__(self, task: nn.Module, layers: list[Layer], names: set[str]) -> None:
        self.upstream: set[str] = set()
        """Those of the named parameters that it has come upon."""
        # FSDP swaps the parameters during a pass, so they are looked up then.
        self._owners = {name: task.get_submodule(name.rpartition(".")[0]) for name in names}
        self._visited: set[object] = set()
        self._handles: dict[nn.Module, RemovableHandle] = {}

        # A copy of a module would also copy the object behind a bound method.
        def hook(module: nn.Module, *arguments_and_output: object) -> None:
            self._observe(module, arguments_and_output)

        for layer in layers:
            # A container such as a ModuleList is never called, so the modules inside are watched too.
            for module in nn.ModuleList(layer.modules).modules():
                if module not in self._handles and not isinstance(module, jit.ScriptModule):
                    self._handles[module] = module.register_forward_hook(hook, with_kwargs=True)

    def close(self) -> None:
        for handle in self._handles.values():
            handle.remove()
        self._handles.clear()
        self._visited.clear()

    def _observe(self, module: nn.Module, values: tuple[object, ...]) -> None:
        nodes: list[Any] = [tensor.grad_fn for tensor in trees.tensors(values) if tensor.grad_fn]
        if not nodes or module not in self._handles:
            return
        self._handles.pop(module).remove()
        leaves = set()
        while nodes:
            node = nodes.pop()
            if node is not None and node not in self._visited:
                self._visited.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
                if hasattr(node, "variable"):
                    leaves.add(id(node.variable))
        for name, owner in self._owners.items():
            if id(getattr(owner, name.rpartition(".")[2])) in leaves:
                self.upstream.add(name)
