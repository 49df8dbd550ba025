"""Saying what has changed between the settings that a stage was started with and its present ones."""

from collections.abc import Iterator

from segue.config.nodes import KeyPath, dotted

_DEFAULT = "(default)"


def changes_between(old: object, new: object, written: object = None, path: KeyPath = ()) -> Iterator[str]:
    """One line for each. `written` is `new` as the config has it, with the values that equal their defaults."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            # A section that only one side has is compared key by key. A schedule is shown whole.
            is_section = not path and key != "schedule" and isinstance(old.get(key, new.get(key)), dict)
            absent: object = {} if is_section else _DEFAULT
            written_here = written.get(key) if isinstance(written, dict) else None
            yield from changes_between(old.get(key, absent), new.get(key, absent), written_here, (*path, key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (old_item, new_item) in enumerate(zip(old, new, strict=True)):
            yield from changes_between(old_item, new_item, None, (*path, index))
    elif old != new and repr(old) != repr(new):  # NaN differs from itself, and its repr does not.
        if new == _DEFAULT and written is not None:
            new = f"{written} {_DEFAULT}"
        yield f"{dotted(path)}: {str(old)[:200]} -> {str(new)[:200]}"
