"""A run's warnings. Each is printed once, kept in `warnings.json`, and repeated when the run ends."""

from contextlib import suppress
from pathlib import Path

from segue._utils.files import write_json
from segue._utils.notices import say
from segue.errors import SegueError
from segue.store.folder import WARNINGS, RunFolder

_MOST_KEPT = 100
_MOST_REPEATED = 10


class RunWarnings:
    def __init__(self) -> None:
        self.kept: list[str] = []
        """Those of earlier launches come first."""
        self._printed: set[str] = set()
        self._file: Path | None = None

    def add(self, message: str) -> bool:
        """Returns whether it is new in this launch."""
        if message in self._printed:
            return False
        self._printed.add(message)
        if message not in self.kept and len(self.kept) < _MOST_KEPT:
            self.kept.append(message)
            self._write()
        return True

    def keep_in(self, folder: RunFolder) -> None:
        """From now on, write them into the run. The first process calls this once it may change the folder."""
        self.kept = list(dict.fromkeys([*folder.warnings(), *self.kept]))
        self._file = folder.path / WARNINGS
        self._write()

    def repeat(self) -> None:
        if not self.kept:
            return
        lines = ["This run gave a warning:" if len(self.kept) == 1 else f"This run gave {len(self.kept)} warnings:"]
        lines += [f"- {message}" for message in self.kept[:_MOST_REPEATED]]
        if len(self.kept) > _MOST_REPEATED:
            lines.append(f"The others are in {self._file}.")
        say("\n".join(lines))

    def _write(self) -> None:
        if self._file and self.kept:
            with suppress(SegueError):  # A full disk is reported by the next save.
                write_json(self._file, {"warnings": self.kept})
