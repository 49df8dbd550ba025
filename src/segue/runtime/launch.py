"""Running this program in child processes that end together, and with their parent."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any

from segue.errors import SegueError
from segue.runtime.stops import handling_signals

RENDEZVOUS = "SEGUE_RENDEZVOUS"
"""Local processes meet in a file, and need no port."""
_PARENT = "SEGUE_PARENT"
_GRACE = 5.0


def launch(arguments: list[str], count: int, quiet: bool = False) -> tuple[int, bool]:
    """Returns the exit status, and whether a signal arrived. torchrun would turn every status but 0 into 1."""
    children: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def pass_on(number: int, frame: Any) -> None:
        # A terminal's Ctrl-C has reached the children too, and must not count there as a second one.
        impatient = number == signal.SIGINT and number in received
        received.append(number)
        for child in children:
            child.send_signal(signal.SIGKILL if impatient else signal.SIGTERM)

    with tempfile.TemporaryDirectory() as scratch, handling_signals(pass_on):
        try:
            for rank in range(count):
                environment = (
                    os.environ | {_PARENT: str(os.getpid())} | (_ranked(rank, count, scratch) if count > 1 else {})
                )
                command = [sys.executable, "-P", "-m", "segue", *arguments]
                children.append(
                    subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL if quiet else None)
                )
            status = _wait(children)
        finally:
            for child in children:
                child.kill()
                child.wait()
    if status < 0 and not received:
        raise SegueError(f"a training process was killed by {signal.Signals(-status).name}; the same command resumes")
    return 75 if status < 0 else status, bool(received)


def follow_parent() -> None:
    """In a child: exit when the launcher is killed, so that no orphan holds the run's lock."""
    parent = os.environ.pop(_PARENT, None)

    def watch() -> None:
        while os.getppid() == int(parent or 0):
            time.sleep(0.2)
        os._exit(1)

    if parent:
        threading.Thread(target=watch, daemon=True).start()


def _ranked(rank: int, count: int, scratch: str) -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
        RENDEZVOUS: f"file://{scratch}/store",
        **({"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", loopback)} if loopback else {}),
    }


def _wait(children: list[subprocess.Popen[bytes]]) -> int:
    """Once one has failed, the others get a moment to say what they have to say."""
    deadline = None
    while True:
        statuses = [child.poll() for child in children]
        ended = [status for status in statuses if status is not None]
        if deadline is None and any(ended):
            deadline = time.monotonic() + (_GRACE if set(ended) != {75} else 60)
        if len(ended) == len(children) or (deadline and time.monotonic() > deadline):
            # The errors that a death causes in the others are status 1, so any other status is nearer the cause.
            return min(filter(None, ended), key=lambda status: (status == 1, status), default=0)
        time.sleep(0.02)
