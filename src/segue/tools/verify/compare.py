"""Proving on a few steps that a config resumes exactly, or finding the part that does not."""

import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from segue._utils.notices import say, warn
from segue.errors import InputError, SegueError

_UNSEEDED = (
    "It draws from something that Segue does not seed, such as its own unseeded generator, the clock or the order of "
    "a set. Draw from the global generators of torch, NumPy or `random` instead."
)
_REMEDIES = {
    "data": "Keep no counter or generator in it. Draw from the global generators of torch, NumPy or `random`, which "
    "Segue seeds for every sample. An iterable dataset's state_dict must be up to date at every sample.",
    "task": "Keep that state in a buffer (`register_buffer`) or in `get_extra_state`, or derive it from `ctx.step`. "
    "For random numbers use the global generators, which Segue seeds for every step.",
    "schedule": "Make it a function of progress alone, or give it `state_dict` and `load_state_dict`.",
    "": "Give it `state_dict` and `load_state_dict` that cover all its state, or derive that from `ctx.step`. "
    "For random numbers use the global generators, which Segue seeds.",
}


def verify(config: str, overrides: list[str], steps: int) -> str:
    """Returns what was proved, or raises a SegueError that names the part which diverged first."""
    with tempfile.TemporaryDirectory() as scratch:
        request = {"config": config, "overrides": overrides, "steps": steps}
        say(f"Running up to {steps} steps of each stage without a stop.")
        straight = _trace(request, Path(scratch, "straight"), pause=False)
        say("Running them again, with a stop and a fresh process in each stage.")
        resumed = _trace(request, Path(scratch, "resumed"), pause=True)
        files = [
            [Path(scratch, run, name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")]
            for run in ("straight", "resumed")
        ]
    lost = _lost_attributes(straight, resumed)
    results = ([entry for entry in trace if "part" in entry] for trace in (straight, resumed))
    for one, other in itertools.zip_longest(*results):
        if one != other:
            raise SegueError(_explain(one or other, straight, lost.get((one or other)["stage"], [])))
    if files[0] != files[1]:
        raise SegueError(f"This config does not resume exactly: its log or final weights differ. {_REMEDIES['']}")
    if names := sorted({name for each in lost.values() for name in each}):
        warn(f"a resume does not restore {', '.join(names)}. That changed nothing in these steps, but could later")
    stages = len({entry["stage"] for entry in straight})
    return f"Verified: {stages} stage(s) resume exactly, in every sample, activation, gradient, weight and metric."


def _trace(request: dict[str, Any], out: Path, pause: bool) -> list[dict[str, Any]]:
    trace = out.with_suffix(".jsonl")
    argument = json.dumps(request | {"out": str(out), "trace": str(trace), "pause": pause})
    status = 75
    while status == 75:
        process = subprocess.run(
            [sys.executable, "-m", "segue.tools.verify.trace", argument], capture_output=True, text=True
        )
        status = process.returncode
    if status:
        raise (InputError if status == 2 else SegueError)(process.stderr.strip())
    return [json.loads(line) for line in trace.read_text().splitlines()]


def _lost_attributes(straight: list[dict[str, Any]], resumed: list[dict[str, Any]]) -> dict[str, list[str]]:
    """By stage, the attributes that differ right after the resume."""
    one, other = (
        {each["stage"]: each["attributes"] for each in trace if "attributes" in each} for trace in (straight, resumed)
    )
    return {
        stage: [name for name, value in one[stage].items() if other.get(stage, {}).get(name) != value] for stage in one
    }


def _explain(entry: dict[str, Any], straight: list[dict[str, Any]], lost: list[str]) -> str:
    part, step = entry["part"], entry["step"]
    first_resumed = next(
        (each["step"] for each in straight if "attributes" in each and each["stage"] == entry["stage"]), 0
    )
    head = f"This config does not resume exactly: {part} diverged first, in step {step} of {entry['stage']}"
    if step < first_resumed:
        return f"{head}, before any stop.\n{_UNSEEDED}"
    suspects = [name for name in lost if name.startswith(f"{part}.")] or lost
    hidden = f"\nHidden state that the resume lost: {', '.join(suspects)}." if suspects else ""
    kind = (suspects[0] if suspects else part).partition(".")[0]
    return f"{head}.{hidden}\n{_REMEDIES.get(kind, _REMEDIES[''])}"
