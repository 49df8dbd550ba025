"""DataLoader as a pool of worker processes that leave signals to the main process and never outlive it."""

import gc
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from segue.errors import SegueError


class Workers:
    """Iterates over `source` in worker processes. A SegueError that they yield is raised here, message intact."""

    def __init__(self, source: Any, count: int, **options: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            # With its own generator, starting an iterator leaves the global one alone.
            self._loader = DataLoader(
                source,
                batch_size=None,
                num_workers=count,
                collate_fn=_as_it_is,
                worker_init_fn=_start,
                generator=torch.Generator(),
                **options,
            )
        self._iterator: Any = None

    def __iter__(self) -> Iterator[Any]:
        with warnings.catch_warnings(), _uncollected():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            self._iterator = iter(self._loader)
        for item in self._iterator:
            if isinstance(item, SegueError):
                raise item
            yield item

    def close(self) -> None:
        if self._iterator is None:
            return
        processes = self._iterator._workers
        self._iterator._shutdown_workers()
        self._iterator = None
        for process in processes:
            process.kill()  # One that is stuck in a sample ignores the loader's SIGTERM.
            process.join()


def _as_it_is(item: Any) -> Any:
    return item


@contextmanager
def _uncollected() -> Iterator[None]:
    """A forked worker inherits the garbage, and aborts if it frees a CUDA event or a pinned tensor among it."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _start(worker: int) -> None:
    gc.freeze()
    gc.enable()
    # Ctrl-C and a scheduler's SIGTERM reach the whole process group, and the current step still needs its data.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()


def _follow_parent(parent: int) -> None:
    """The loader notices a killed parent too, but then waits for ever to flush a full pipe."""
    starter: Any = multiprocessing.parent_process()  # Not the parent under a fork server, which outlives it.
    while os.getppid() == parent and starter.is_alive():
        time.sleep(0.5)
    os._exit(1)
