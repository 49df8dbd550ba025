"""Messages for the person who is watching. They go to stderr, from the first process only."""

import os
import sys


def say(message: str) -> None:
    """Print a message on stderr. Of several processes, only the first prints.

    Args:
        message: The text, without a final newline.

    Example:
        >>> say("Reading the annotations")
    """
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Print a message on stderr after `warning: `. Of several processes, only the first prints.

    Args:
        message: The text, without a final newline.

    Example:
        >>> warn("3 images have no mask, and are left out")
    """
    say(f"warning: {message}")
