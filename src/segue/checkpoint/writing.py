"""Saving checkpoints. Training waits only for a copy of the state; a thread writes, commits and prunes."""

import hashlib
import json
import shutil
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from segue import dist
from segue._utils.files import PARTIAL, link, replacing, sync
from segue.checkpoint.encoding import PART, Encoder
from segue.checkpoint.reading import SHARD
from segue.errors import InputError, SegueError
from segue.store.manifest import FORMAT, FROZEN, MANIFEST, STATE, Checkpoint, describe_file, steps_in

TASK = "task"


def encode_state(state: dict[str, Any]) -> tuple[dict[str, Any], Encoder, set[str]]:
    """The JSON part, the tensors and files, and which tensors are the task's. Those keep the task's own keys."""
    encoder = Encoder()
    content = {TASK: encoder.encode(state[TASK], "")} if TASK in state else {}
    task_keys = set(encoder.tensors)
    content |= {name: encoder.encode(value, name) for name, value in state.items() if name != TASK}
    return content, encoder, task_keys


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    with replacing(path) as partial:
        try:
            save_file(tensors, partial, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private.


class Writer:
    def __init__(self, stage: Path, frozen: Collection[str] = ()) -> None:
        self.stage, self.frozen = stage, frozen
        self._thread = ThreadPoolExecutor(1, "segue-checkpoint")
        self._pending: Future[None] | None = None
        self._copies: dict[str, Tensor] = {}
        self._frozen_files: dict[str, dict[str, Any]] = {}

    def save(
        self, step: int, state: dict[str, Any], keep: Callable[[list[int]], set[int]], before: Callable[[], None]
    ) -> None:
        """Every process calls this. `before` runs ahead of the commit, and `keep` picks the steps that stay."""
        self.wait()
        content, encoder, task_keys = encode_state(state)
        tensors = encoder.tensors
        sharded = [key for key, tensor in tensors.items() if hasattr(tensor, "to_local")]
        rank = dist.rank()
        files: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            local = getattr(tensor, "to_local", None)
            if local or rank == 0:
                file = FROZEN if key in self.frozen else TASK if key in task_keys else "state"
                stored = f"{key}{SHARD}{rank}" if local else key
                files.setdefault(file, {})[stored] = self._copy(key, local() if local else tensor)
        self._copies = {key: copy for key, copy in self._copies.items() if key in tensors}
        document = {"ranks": dist.size(), "sharded": sharded, "state": content}
        if rank == 0 and encoder.files:  # Now, since their owner may delete them in the next step.
            partial = _partial(Checkpoint(self.stage, step))
            partial.mkdir(parents=True, exist_ok=True)
            for name, path in encoder.files.items():
                link(path, partial / name)
        if sharded:
            # All processes write, and must know of each other's success, so this happens in the foreground.
            self._write(Checkpoint(self.stage, step), document, files, keep, before)
        elif rank == 0:
            self._pending = self._thread.submit(
                self._write, Checkpoint(self.stage, step), document, files, keep, before
            )

    def poll(self) -> None:
        """Raise the error of a failed save as soon as it is known."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def _copy(self, key: str, tensor: Tensor) -> Tensor:
        """Into the same memory each time: fresh pages cost more than the copy does."""
        copy = self._copies.get(key)
        if copy is None or copy.shape != tensor.shape or copy.dtype != tensor.dtype:
            copy = self._copies[key] = torch.empty(tensor.shape, dtype=tensor.dtype)
        return copy.copy_(tensor)

    def _write(
        self,
        checkpoint: Checkpoint,
        document: dict[str, Any],
        files: dict[str, dict[str, Tensor]],
        keep: Callable[[list[int]], set[int]],
        before: Callable[[], None],
    ) -> None:
        together, rank = bool(document["sharded"]), dist.rank()
        partial = _partial(checkpoint)
        try:
            partial.mkdir(parents=True, exist_ok=True)
            listed = self._write_frozen(files.pop(FROZEN)) if FROZEN in files else {}
            for path in partial.glob(f"{PART}*"):
                sync(path)
                listed[path.name] = describe_file(path)
            for name, tensors in files.items():
                path = partial / f"{name}{f'-rank{rank}' if together else ''}.safetensors"
                write_tensors(path, tensors)
                listed[path.name] = describe_file(path)
            if together:
                listed = {name: entry for each in dist.all_gather(listed) for name, entry in each.items()}
            if rank == 0:
                before()
                self._commit(checkpoint, partial, document, listed)
                self._prune(keep)
        except (OSError, SegueError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            cause = error.__cause__ or error
            raise SegueError(
                f"cannot save {checkpoint.folder}: {getattr(cause, 'strerror', None) or cause}. "
                "The earlier checkpoints are whole; make room and run the same command again"
            ) from error
        if together:
            dist.barrier()

    def _write_frozen(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """Named by content, because a hook may change weights that no optimizer does."""
        digest = hashlib.sha256()
        for key, tensor in tensors.items():
            digest.update(f"{key}{tensor.dtype}{tuple(tensor.shape)}".encode())
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        name = f"{FROZEN}/{digest.hexdigest()[:32]}.safetensors"
        path = self.stage / name
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_tensors(path, tensors)
        elif name in self._frozen_files:
            return {name: self._frozen_files[name]}
        self._frozen_files[name] = describe_file(path)
        return {name: self._frozen_files[name]}

    def _commit(self, checkpoint: Checkpoint, partial: Path, document: dict[str, Any], listed: dict[str, Any]) -> None:
        (partial / STATE).write_text(json.dumps(document))
        listed[STATE] = describe_file(partial / STATE)
        (partial / MANIFEST).write_text(
            json.dumps({"format": FORMAT, "step": checkpoint.step, "files": listed}, indent=2)
        )
        for path in (partial / STATE, partial / MANIFEST, partial):
            sync(path)
        if checkpoint.folder.exists():
            _remove(checkpoint.folder)
        partial.rename(checkpoint.folder)
        sync(checkpoint.folder.parent)

    def _prune(self, keep: Callable[[list[int]], set[int]]) -> None:
        steps = steps_in(self.stage)
        for step in set(steps) - keep(steps):
            _remove(Checkpoint(self.stage, step).folder)
        if not (self.stage / FROZEN).exists():
            return
        with suppress(InputError):  # What a damaged manifest needs is unknown, so all stays.
            used = {name for step in steps_in(self.stage) for name in Checkpoint(self.stage, step).files()}
            for path in (self.stage / FROZEN).iterdir():
                if f"{FROZEN}/{path.name}" not in used:
                    path.unlink()


def clear_beyond(stage: Path, step: int) -> None:
    """Before resuming from `step`: delete what a kill left half-written, and set aside damaged later checkpoints."""
    for partial in stage.glob(f"checkpoints/.*{PARTIAL}"):
        shutil.rmtree(partial)
    for later in steps_in(stage):
        if later > step:
            aside = stage / "damaged"
            aside.mkdir(exist_ok=True)
            Checkpoint(stage, later).folder.rename(aside / f"step-{later}-{len(list(aside.iterdir()))}")


def _partial(checkpoint: Checkpoint) -> Path:
    return checkpoint.folder.with_name(f".{checkpoint.folder.name}{PARTIAL}")


def _remove(folder: Path) -> None:
    """Renamed first, so that a kill leaves no half-deleted checkpoint."""
    doomed = folder.with_name(f".old-{folder.name}{PARTIAL}")
    folder.rename(doomed)
    shutil.rmtree(doomed)
