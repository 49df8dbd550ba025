"""Where logged lines go: the run's own files, and the loggers."""

import json
import math
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from segue import dist
from segue._utils import trees
from segue._utils.files import replacing, sync
from segue._utils.notices import warn
from segue.engine.context import Context
from segue.errors import SegueError, describe
from segue.store.folder import IMAGES, METRICS, TIMINGS


def for_json(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return trees.map_leaves(lambda leaf: None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf, value)


class Journal:
    """Only rank 0 writes. Timings have a file of their own, so that `metrics.jsonl` is a function of the config."""

    def __init__(self, folder: Path, loggers: dict[str, Any], ctx: Context, undo: ExitStack) -> None:
        self._folder, self._loggers = folder, dict(loggers) if dist.rank() == 0 else {}
        self._files: dict[str, Any] = {}
        if dist.rank() == 0:
            self._files = {name: undo.enter_context((folder / name).open("ab", 0)) for name in (METRICS, TIMINGS)}
        undo.callback(self._tell, "close")
        self._tell("start", ctx)

    def write(self, line: dict[str, Any]) -> None:
        if not self._files:
            return
        timings = {key: value for key, value in line.items() if key.startswith("time/")}
        self._append(METRICS, {key: value for key, value in line.items() if key not in timings})
        if timings:
            self._append(TIMINGS, {"stage": line["stage"], "step": line["step"], **timings})
        self._tell("log", line)

    def tick(self, ctx: Context) -> None:
        self._tell("tick", ctx)

    def write_images(self, ctx: Context) -> None:
        images, ctx.images = ctx.images, {}
        for name, image in images.items() if self._files else ():
            # A name is any text, and must not lead out of the folder.
            path = ctx.out / IMAGES / quote(name, safe=" ").replace(".", "%2E")[:240] / f"step-{ctx.step}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                image.convert("RGB").save(partial, "PNG", compress_level=3)
            self._tell("log_image", name, image, ctx.step)

    def flush(self) -> None:
        """Before a save, since a resume from it will not send the earlier lines again."""
        self._tell("flush")

    def sync(self) -> None:
        """A checkpoint must never be on the disk before the lines that lead up to it."""
        sync(self._folder / METRICS)

    def _append(self, name: str, line: dict[str, Any]) -> None:
        text = json.dumps(line)
        if "NaN" in text or "Infinity" in text:
            text = json.dumps(for_json(line))
        try:
            rest = f"{text}\n".encode()
            while rest:
                rest = rest[self._files[name].write(rest) :]
        except OSError as error:
            raise SegueError(
                f"cannot write {self._folder / name}: {error.strerror}. The checkpoints are whole"
            ) from error

    def _tell(self, method: str, *arguments: Any) -> None:
        """A logger that fails is dropped, and training goes on."""
        for name, logger in list(self._loggers.items()):
            try:
                if hasattr(logger, method):
                    getattr(logger, method)(*arguments)
            except Exception as error:
                del self._loggers[name]
                with suppress(Exception):
                    logger.close()
                with suppress(OSError):
                    warn(f"the logger {name} failed, and gets nothing more: {describe(error)}")
