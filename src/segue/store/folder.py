"""The run folder. Needs no torch."""

import json
import mmap
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from segue._utils.files import PARTIAL, read_json, replacing, sync, unused
from segue.config.nodes import Problems
from segue.errors import InputError, suggest
from segue.store.manifest import STATE, Checkpoint, steps_in

FORMAT = 1
RUN, CONFIG, RESULT, RECORD, MODEL = "run.json", "config.yaml", "result.json", "stage.json", "model.safetensors"
METRICS, TIMINGS = "metrics.jsonl", "timings.jsonl"
IMAGES, TABLES = "images", "tables.json"
_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def stage(self, name: str) -> Path:
        return self.path / "stages" / name

    def info(self) -> dict[str, Any]:
        """Empty unless this is a run."""
        info = read_json(self.path / RUN)
        if "segue" not in info or type(info.get("format")) is not int:
            return {}
        if info["format"] > FORMAT:
            raise InputError(
                f"{self.path} has format {info['format']}, and this Segue reads up to {FORMAT}; upgrade Segue"
            )
        return info

    def config(self) -> dict[str, Any]:
        """As `config.yaml` has it, unchecked. Reading it imports nothing."""
        if not (self.path / CONFIG).exists():
            return {}
        from segue.config.reading import read_file

        return read_file(self.path / CONFIG, Problems()).plain()

    def record(self, stage: str) -> dict[str, Any]:
        return read_json(self.stage(stage) / RECORD)

    def result(self, stage: str | None = None) -> dict[str, Any]:
        return read_json((self.stage(stage) if stage else self.path) / RESULT)

    def started(self) -> list[str]:
        """The stages that have anything to lose, in order."""
        records = {path.parent.name: read_json(path) for path in self.path.glob(f"stages/*/{RECORD}")}
        logging = next(self.lines_backwards(), {}).get("stage")
        names = [name for name in records if name == logging or steps_in(self.stage(name)) or self.result(name)]
        return sorted(names, key=lambda name: records[name]["position"])

    def lines_backwards(self) -> Iterator[dict[str, Any]]:
        return (line for _, line in _backwards(self.path / METRICS) if line)

    def rewind(self, stages: list[str], step: int) -> None:
        """Drop the last lines, for as long as they are of these stages and beyond `step`, or cut short."""
        for path in (self.path / METRICS, self.path / TIMINGS):
            end = None
            for start, line in _backwards(path):
                if line and not (line.get("stage") in stages and line.get("step", 0) > step):
                    break
                end = start
            if end is not None:
                os.truncate(path, end)

    def set_aside(self, stages: list[str]) -> Path:
        """Move stages out of the run, with a copy of everything that describes them."""
        place = unused(self.path / "superseded" / time.strftime("%Y%m%d-%H%M%S"))
        (place / "stages").mkdir(parents=True)
        for name in (RUN, CONFIG, METRICS, TIMINGS):
            if (self.path / name).exists():
                shutil.copy2(self.path / name, place)
        for name in (RESULT, MODEL):
            if (self.path / name).exists():
                (self.path / name).rename(place / name)
        # Last first, so that a kill in between leaves a shorter run that is still consistent.
        for stage in reversed(stages):
            self.stage(stage).rename(place / "stages" / stage)
            self.rewind([stage], -1)
        return place

    def adopt(self, other: "RunFolder", stage: str) -> None:
        """Take over a finished stage from another run."""
        self.rewind([stage], -1)
        for name in (METRICS, TIMINGS):
            lines = [json.dumps(line) + "\n" for _, line in _backwards(other.path / name) if line.get("stage") == stage]
            with (self.path / name).open("a", encoding="utf-8") as file:
                file.writelines(reversed(lines))
            sync(self.path / name)
        partial = self.path / f".{stage}{PARTIAL}"
        for leftover in (partial, self.stage(stage)):
            shutil.rmtree(leftover, ignore_errors=True)
        shutil.copytree(other.stage(stage), partial)
        self.stage(stage).parent.mkdir(exist_ok=True)
        partial.rename(self.stage(stage))

    def publish_weights(self, stage: str) -> None:
        with replacing(self.path / MODEL) as partial:
            shutil.copyfile(self.stage(stage) / MODEL, partial)

    def is_live(self) -> bool:
        try:
            with FileLock(self.path / _LOCK, timeout=0):
                return False
        except OSError as error:
            return isinstance(error, Timeout)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder if need be, and hold its lock. One that an error leaves without progress goes again."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        if not made and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a run folder")
        # Listed first: another process may be making this run just now.
        foreign = [] if made else [each for each in os.listdir(self.path) if each not in (_LOCK, RUN + PARTIAL)]
        if foreign and not self.info():
            raise InputError(f"{self.path} is not empty and is not a Segue run; choose another folder with --out")
        lock = FileLock(self.path / _LOCK, timeout=2)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"{self.path} is in use by another live process") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from error
        fresh = not self.info()
        try:
            yield
        except BaseException as error:
            if fresh and (not self.info() or (isinstance(error, InputError) and not self.started())):
                self._clear(made)
            raise
        finally:
            lock.release()

    def _clear(self, made: list[Path]) -> None:
        shutil.rmtree(self.path / "stages", ignore_errors=True)
        for name in (CONFIG, RESULT, METRICS, TIMINGS, RUN, _LOCK):
            (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def split_address(address: str) -> tuple[RunFolder, list[str]]:
    """`RUN`, `RUN:stage` or `RUN:stage:step` as the run and what follows it. A path may itself have colons."""
    for count in range(3):
        path, *rest = address.rsplit(":", count)
        if (folder := RunFolder(Path(path).expanduser())).info():
            return folder, rest
    raise InputError(f"{address} is not a Segue run: there is no {RUN} in it")


def find_checkpoint(folder: RunFolder, parts: list[str]) -> Checkpoint:
    """The stage defaults to the last started one, and the step, which may also be `best`, to its latest."""
    started = folder.started()
    if not started:
        raise InputError(f"{folder.path} has no checkpoint yet")
    if parts[:1] in (["best"], ["final"]) or (len(parts) == 1 and parts[0].isdecimal() and parts[0] not in started):
        parts = [started[-1], *parts]
    stage, which = (*parts, "final")[:2] if parts else (started[-1], "final")
    if stage not in started:
        raise InputError(f"{folder.path} has no started stage {stage!r}.{suggest(stage, started)}")
    steps = steps_in(folder.stage(stage))
    if which == "best":
        latest = read_json(Checkpoint(folder.stage(stage), max(steps, default=0)).path_of(STATE)).get("state", {})
        step = (folder.result(stage).get("best") or latest.get("best") or {}).get("step")
        if step is None:
            raise InputError(f"{stage} in {folder.path} has no best checkpoint; `evaluate.best` keeps one")
    else:
        step = max(steps, default=None) if which == "final" else next((s for s in steps if str(s) == which), None)
    if step not in steps:
        raise InputError(
            f"{stage} in {folder.path} has no checkpoint {which!r}; it has {', '.join(map(str, steps)) or 'none'}"
        )
    return Checkpoint(folder.stage(stage), step)


def dated(path: Path) -> Path:
    return unused(path.with_name(f"{path.name}-{time.strftime('%Y%m%d-%H%M%S')}"))


def _backwards(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's offset and content, last first. A line that a kill cut short is empty."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = len(content)
        while end:
            start = content.rfind(b"\n", 0, end - 1) + 1
            line: Any = {}
            with suppress(ValueError):
                line = json.loads(content[start:end]) if content[end - 1 : end] == b"\n" else {}
            yield start, line if isinstance(line, dict) else {}
            end = start
