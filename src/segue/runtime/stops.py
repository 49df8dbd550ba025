"""Signals and time limits become a request to stop, which the loop honours at the end of a step."""

import faulthandler
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from segue._utils.durations import Duration

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread can handle signals; in another one this does nothing."""
    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier if earlier is not None else signal.SIG_DFL)


class Stops:
    def __init__(self) -> None:
        self.reason: str | None = None
        self._started, self._process, self._interrupted = time.monotonic(), os.getpid(), False

    def requested(self, time_limit: Duration | None) -> bool:
        if time_limit and self.reason is None and time.monotonic() - self._started >= (time_limit.seconds or 0):
            self.reason = "the time limit"
        return self.reason is not None

    def on_signal(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:
            return  # A worker that has only just been forked.
        if number == signal.SIGINT:
            if self._interrupted:
                for child in multiprocessing.active_children():
                    child.kill()
                os._exit(75)
            self._interrupted = True
            if os.environ.get("RANK", "0") == "0":
                # `print` is not safe inside a handler.
                os.write(2, b"\nStopping after this step. Press Ctrl-C again to quit without saving.\n")
        self.reason = self.reason or signal.Signals(number).name


class Watchdog:
    """Prints every thread's stack if it is not fed in time. It runs outside Python, so it sees a hang in C too."""

    def __init__(self, patience: Duration | None) -> None:
        self.seconds = patience.seconds if patience else None

    def feed(self) -> None:
        if self.seconds:
            faulthandler.dump_traceback_later(self.seconds, file=2)

    def rest(self) -> None:
        if self.seconds:
            faulthandler.cancel_dump_traceback_later()
