"""A JSON Schema of the config, for editors. It is lenient, because any key may come from a base or an interpolation."""

import dataclasses
from typing import Any, Literal, get_args

from segue._utils.durations import Units
from segue.config import annotations as hints
from segue.config import registry
from segue.config.catalog import KINDS
from segue.config.settings import Settings
from segue.config.signatures import signature_of
from segue.config.spec import Section

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_ANYWHERE = [
    {"type": "null"},
    {"type": "string", "pattern": r"\$\{"},
    {"type": "object", "anyOf": [{"required": ["_raw_"]}, {"required": ["_ref_"]}]},
]
_MARKERS = {"_delete_": {"type": "boolean"}}


def json_schema() -> dict[str, Any]:
    stage = _section(Settings)
    names = {"type": ["string", "array"], "items": {"type": "string"}}
    stages = {
        "type": ["object", "null"],
        "properties": _MARKERS,
        "additionalProperties": _or_any({"$ref": "#/$defs/stage"}),
    }
    whole_run = {"_base_": names, "imports": names, "import_paths": names, "stages": stages}
    return stage | {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Segue config",
        "properties": whole_run | stage["properties"],
        "$defs": {"stage": stage} | {kind: _kind(kind) for kind in KINDS if kind != "experiment"},
    }


def _or_any(*schemas: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [*schemas, *_ANYWHERE]}


def _section(cls: Any) -> dict[str, Any]:
    parameters = signature_of(cls).parameters
    properties = {
        each.name: {"description": each.metadata["about"]} | _value(parameters[each.name].annotation, each.name)
        for each in dataclasses.fields(cls)
        if each.name != cls.others
    }
    others = cls.others and _value(get_args(parameters[cls.others].annotation)[1], None)
    schema = {"type": "object", "properties": properties | _MARKERS, "additionalProperties": others or False}
    return {"anyOf": [schema, {"type": "string"}]} if cls.shorthand else schema


def _kind(kind: str) -> dict[str, Any]:
    name = {"type": "string", "examples": registry.names(kind)}
    cases = []
    for known in registry.names(kind):
        signature = signature_of(registry.lookup(kind, known))
        properties = {key: _value(each.annotation, key) for key, each in signature.parameters.items()}
        engine_keys = dict.fromkeys(("type", "_partial_", "_delete_", *(["loss_weights"] * (kind == "task"))), True)
        cases.append(
            {
                "if": {"properties": {"type": {"const": known}}, "required": ["type"]},
                "then": {"properties": properties | engine_keys, "additionalProperties": signature.open},
            }
        )
    spec = {"type": "object", "properties": {"type": name}} | ({"allOf": cases} if cases else {})
    return {"anyOf": [name, spec]}


def _value(annotation: Any, argument: str | None) -> dict[str, Any]:
    return _or_any(*(_option(each, argument) for each in hints.options(annotation) if each is not type(None)))


def _option(annotation: Any, argument: str | None) -> dict[str, Any]:
    cls, inner = hints.class_of(annotation), get_args(hints.bare(annotation))
    if kinds := hints.kinds_of(annotation, argument):
        return {"$ref": f"#/$defs/{kinds[0]}"}
    if hints.marker(annotation, Units):
        return {"type": ["string", "number"]}
    if cls is Literal:
        return {"enum": list(inner)}
    if hints.is_record(annotation) and issubclass(cls, Section):
        return _section(cls)
    if hints.is_list(annotation):
        items = _value(inner[0], argument) if inner and cls is not tuple else {}
        return {"type": ["array", "string"] if annotation == list[str] else "array", "items": items}
    if hints.is_mapping(annotation):
        entries = _value(inner[1], argument) if inner else {}
        return {"type": "object", "properties": _MARKERS, "additionalProperties": entries}
    return {"type": _TYPES[cls]} if cls in _TYPES else {}
