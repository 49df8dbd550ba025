"""Messages for the person who is watching. They go to stderr, from the first process only."""

import os
import sys


def say(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")
