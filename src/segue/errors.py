"""The errors that Segue reports, each with the exit status that the command line gives it."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

_NOT_THE_USERS = (f"{Path(__file__).parent}/", sysconfig.get_path("stdlib"), "<frozen", "<string>")


class SegueError(Exception):
    """A failure whose message says all there is to say, so that no traceback is shown."""

    exit_status = 1


class InputError(SegueError):
    """Something that the user gave is wrong: a file, a folder, an argument."""

    exit_status = 2


class ConfigError(InputError):
    """Everything that is wrong with a config, one problem per entry."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class Stopped(SystemExit):
    """The run was saved and stopped before its end. Uncaught, it ends a script with status 75, like the command."""

    def __init__(self, reason: str) -> None:
        super().__init__(75)
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


def nearest(name: object, known: Iterable[str], count: int = 3) -> list[str]:
    by_lower = {option.lower(): option for option in known}
    wanted = str(name).lower()[:100]
    return [by_lower[match] for match in difflib.get_close_matches(wanted, by_lower, count, cutoff=0.6)]


def suggest(name: object, known: Iterable[str], count: int = 1) -> str:
    """A sentence to append to a message: the nearest names or, failing that, a short list of all of them."""
    options = list(dict.fromkeys(known))
    if matches := nearest(name, options, count):
        return f" Did you mean {' or '.join(map(repr, matches))}?"
    return f" Known: {', '.join(options)}." if 0 < len(options) <= 24 else ""


def is_users(file: str) -> bool:
    """Whether a source file is neither Segue's, nor Python's, nor an installed library's."""
    return not file.startswith(_NOT_THE_USERS) and "site-packages" not in file and "dist-packages" not in file


def describe(error: BaseException) -> str:
    """An exception from a user's code as text, followed by the frames that are the user's own."""
    if isinstance(error, SegueError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    called_text = "'str' object is not call" in str(error)
    hint = "To pass an object by name in a config, write {_ref_: module.name}" if called_text else ""
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_list(frames))}{hint}".rstrip()
