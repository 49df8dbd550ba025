"""Calling hooks, in config order."""

import inspect
from typing import Any

from segue.engine.context import Context
from segue.errors import InputError, suggest

EVENTS = (
    "on_stage_start",
    "on_epoch_start",
    "on_step_start",
    "on_step_end",
    "on_epoch_end",
    "on_evaluation",
    "on_stage_end",
)


def check_hook(hook: Any) -> None:
    """A misspelt event would otherwise never fire, and nobody would know."""
    methods = [name for name in dir(hook) if name.startswith("on_") and callable(getattr(hook, name))]
    for name in methods:
        if name not in EVENTS:
            raise InputError(f"{type(hook).__name__}.{name} is not an event.{suggest(name, EVENTS)}")
        arguments = ("ctx", "metrics") if name == "on_evaluation" else ("ctx",)
        try:
            inspect.signature(getattr(hook, name)).bind(*arguments)
        except TypeError:
            raise InputError(f"{type(hook).__name__}.{name} must take ({', '.join(arguments)})") from None
    if not methods:
        raise InputError(f"a {type(hook).__name__} has none of a hook's methods: {', '.join(EVENTS)}")


class Hooks:
    def __init__(self, named: dict[str, Any]) -> None:
        self.named = named
        self._listeners = {
            event: [(name, getattr(hook, event)) for name, hook in named.items() if hasattr(hook, event)]
            for event in EVENTS
        }

    def fire(self, event: str, ctx: Context, *arguments: Any) -> None:
        for name, listener in self._listeners[event]:
            ctx.reseed(name, event)  # So that one hook's draws do not shift another's.
            listener(ctx, *arguments)
