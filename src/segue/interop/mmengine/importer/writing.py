"""The finished config as YAML for people: their settings first, and whatever is short on one line."""

import io
import textwrap
from typing import Any

from ruamel.yaml import YAML, CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from segue.config.reading import needs_quotes
from segue.interop.mmengine.importer.draft import Draft

_WIDTH = 120
_FIRST = ("unsettled", "imports", "import_paths", "seed", "length", "optimizer", "schedule", "schedules")
_LAST = ("task", "data")


def to_yaml(draft: Draft, source: str) -> str:
    config = draft.config | ({"unsettled": draft.unsettled} if draft.unsettled else {})
    order = [*_FIRST, *(key for key in config if key not in (*_FIRST, *_LAST)), *_LAST]
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1_000_000  # It may break a long line where that changes the text.
    yaml.brace_single_entry_mapping_in_flow_sequence = True  # type: ignore[attr-defined]
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.add_representer(type(None), lambda to, _: to.represent_scalar("tag:yaml.org,2002:null", "null"))
    yaml.dump({key: _styled(config[key], 0, False) for key in order if key in config}, text)
    remarks = ["".join(c if c.isprintable() else " " for c in each) for each in (f"From {source}.", *draft.notes)]
    return "".join(f"# {line}\n" for each in remarks for line in textwrap.wrap(each, _WIDTH - 2)) + text.getvalue()


def _quoted(value: Any) -> Any:
    return DoubleQuotedScalarString(value) if isinstance(value, str) and needs_quotes(value) else value


def _styled(value: Any, depth: int, raw: bool) -> Any:
    if isinstance(value, str):
        return _quoted(value if raw else value.replace("${", "$${"))
    styled: Any
    if isinstance(value, dict):
        styled = CommentedMap({_quoted(k): _styled(item, depth + 1, raw or k == "_raw_") for k, item in value.items()})
    elif isinstance(value, list | tuple):
        styled = CommentedSeq(_styled(item, depth + 1, raw) for item in value)
    else:
        return value
    flat = not isinstance(value, dict) and not any(isinstance(item, dict | list | tuple) for item in value)
    if flat or len(repr(value).replace("'", "")) + 2 * depth < _WIDTH - 20:
        styled.fa.set_flow_style()
    return styled
