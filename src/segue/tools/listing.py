"""What `segue list` prints."""

import inspect
import textwrap
from typing import Any

from segue._utils.durations import Duration
from segue.config import registry
from segue.config.annotations import in_words
from segue.config.catalog import KINDS, LIBRARIES
from segue.config.checking import INFERRED
from segue.config.signatures import signature_of
from segue.errors import InputError, suggest


def listing(what: str | None) -> str:
    if what is None:
        return "\n".join(map(_overview, KINDS))
    kind = next((kind for kind in KINDS if what in (kind, f"{kind}s", f"{kind}es")), None)
    if kind:
        width = max(map(len, registry.names(kind)), default=0)
        lines = [f"{name:{width}}  {_summary(registry.lookup(kind, name))}" for name in registry.names(kind)]
        if library := registry.library(kind):
            lines.append(
                textwrap.fill(
                    f"From {LIBRARIES[kind][0][0]}: {', '.join(sorted(library))}", 110, subsequent_indent="  "
                )
            )
        return "\n".join(lines)
    found: dict[str, Any] = {kind: factory for kind in KINDS if (factory := registry.find(kind, what))}
    if not found and "." in what:
        try:
            found = {"import path": registry.import_object(what)}
        except LookupError as error:
            raise InputError(str(error)) from error
    for kind in KINDS:
        if not found and (factory := registry.find_in_library(kind, what)):
            found = {kind: factory}
    if not found:
        known = [name for kind in KINDS for name in (kind, *registry.names(kind), *registry.library(kind))]
        raise InputError(f"{what!r} is neither a kind nor a component.{suggest(what, known, 3)}")
    return "\n\n".join(_details(what, kind, factory) for kind, factory in found.items())


def _overview(kind: str) -> str:
    names = [*registry.names(kind), *([f"all of {LIBRARIES[kind][0][0]}"] if kind in LIBRARIES else [])]
    return f"{kind}: {KINDS[kind].about}\n" + textwrap.fill(
        ", ".join(names), 110, initial_indent="  ", subsequent_indent="  "
    )


def _summary(factory: Any) -> str:
    return (inspect.getdoc(factory) or "").partition("\n")[0]


def _details(name: str, kind: str, factory: Any) -> str:
    own = getattr(factory, "__module__", "").startswith("torch")
    lines = [f"{name} ({kind})", textwrap.indent(_summary(factory) if own else inspect.getdoc(factory) or "", "  "), ""]
    parameters = list(signature_of(factory).parameters.values())
    skipped = KINDS[kind].called_with if kind in KINDS and inspect.isfunction(factory) else 0
    for position, each in enumerate(parameters):
        if each.name in getattr(KINDS.get(kind), "injected", ()) or (position < skipped and each.default is each.empty):
            continue
        default = each.default.written if isinstance(each.default, Duration) else each.default
        note = (
            "from the data" if each.name in INFERRED else "required" if default is each.empty else f"default {default}"
        )
        lines.append(f"  {each.name}: {in_words(each.annotation)} ({note})")
    return "\n".join(lines).rstrip()
