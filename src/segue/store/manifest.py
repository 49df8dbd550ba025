"""A checkpoint folder and its list of files. Needs no torch, so that `status` stays quick."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segue._utils.files import read_json
from segue.errors import InputError

FORMAT = 1
MANIFEST, STATE, FROZEN = "manifest.json", "state.json", "frozen"
_FOLDER = re.compile(r"step-(0|[1-9]\d*)", re.ASCII)
_FILE = re.compile(rf"({FROZEN}/)?\w[\w-]{{0,200}}\.(safetensors|json)", re.ASCII)


class Damaged(InputError):
    """The checkpoint is not as it was written."""


def steps_in(stage: Path) -> list[int]:
    """The steps of a stage's committed checkpoints, oldest first."""
    return sorted(int(found[1]) for path in stage.glob("checkpoints/step-*") if (found := _FOLDER.fullmatch(path.name)))


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


@dataclass(frozen=True)
class Checkpoint:
    stage: Path
    step: int

    @property
    def folder(self) -> Path:
        return self.stage / "checkpoints" / f"step-{self.step}"

    def path_of(self, name: str) -> Path:
        """Frozen weights lie beside the checkpoints, which share them."""
        return (self.stage if name.startswith(f"{FROZEN}/") else self.folder) / name

    def files(self) -> dict[str, Any]:
        try:
            manifest = read_json(self.folder / MANIFEST)
        except InputError as error:
            raise Damaged(f"{MANIFEST} is unreadable") from error
        version, files = manifest.get("format"), manifest.get("files")
        if type(version) is int and version > FORMAT:
            raise InputError(f"{self.folder} has format {version}, and this Segue reads up to {FORMAT}; upgrade Segue")
        if version != FORMAT or manifest.get("step") != self.step or not isinstance(files, dict) or STATE not in files:
            raise Damaged(f"{MANIFEST} is missing or does not describe this checkpoint")
        if not all(map(_FILE.fullmatch, files)):
            raise Damaged(f"{MANIFEST} names a file outside the checkpoint")
        return files

    def verify(self) -> list[Path]:
        """The checkpoint's files, each checked against its size and checksum."""
        files = self.files()
        for name, expected in files.items():
            path = self.path_of(name)
            if not path.is_file():
                raise Damaged(f"{name} is missing")
            try:
                found = describe_file(path)
            except FileNotFoundError as error:  # A live run has just pruned it.
                raise Damaged(f"{name} is missing") from error
            except OSError as error:  # Not `Damaged`: a lack of permission is no reason to go back a checkpoint.
                raise InputError(f"cannot read {path}: {error.strerror}") from error
            if found != expected:
                raise Damaged(f"{name} is cut short or does not match its checksum")
        return [self.path_of(name) for name in files]
