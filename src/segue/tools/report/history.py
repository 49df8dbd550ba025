"""What a run's files say, with each curve over the steps of all stages."""

from array import array
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json

from segue.errors import InputError, suggest
from segue.store.folder import METRICS, TIMINGS, RunFolder, split_address
from segue.store.status import status_of

Curve = tuple[np.ndarray, np.ndarray]


@dataclass
class History:
    label: str
    folder: RunFolder
    status: dict[str, Any]
    starts: dict[str, int]
    """Each started stage's first step."""
    curves: dict[str, Curve] = field(default_factory=dict)

    @property
    def restarts(self) -> list[int]:
        begun = [each["stages"][0] for each in self.folder.info()["starts"][1:] if each.get("stages")]
        return [
            self.starts[each["stage"]] + each["step"] for each in begun if each["stage"] in self.starts and each["step"]
        ]

    @property
    def scores(self) -> dict[str, Any]:
        """The latest."""
        return next((each["metrics"] for each in reversed(self.status["stages"].values()) if each["metrics"]), {})


def read_histories(addresses: list[str]) -> list[History]:
    """A folder of runs, such as a sweep's, stands for all of them."""
    found = []
    for address in addresses:
        inside = [] if RunFolder(Path(address)).info() else sorted(Path(address).glob("*/run.json"))
        found += [str(file.parent) for file in inside] or [address]
    found = list(dict.fromkeys(found))
    names = [Path(address).resolve().name for address in found]
    return [
        _read(address, name if names.count(name) == 1 else address) for address, name in zip(found, names, strict=True)
    ]


def _read(address: str, label: str) -> History:
    folder, parts = split_address(address)
    if parts and parts[0] not in (names := folder.info()["stages"]):
        raise InputError(f"{folder.path} has no stage {parts[0]!r}.{suggest(parts[0], names)}")
    status, starts, step = status_of(":".join([str(folder.path), *parts[:1]])), {}, 0
    for name, stage in status["stages"].items():
        if stage["status"] != "pending":
            starts[name], step = step, step + stage["step"]
    history = History(label, folder, status, starts)
    for file in (METRICS, TIMINGS):
        history.curves |= _curves(folder.path / file, starts)
    return history


def _curves(path: Path, starts: dict[str, int]) -> dict[str, Curve]:
    # Lines with the same keys make one table, which spares a million lines a loop over their keys.
    tables: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
    with suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            try:
                line = from_json(text)
                line["step"] += starts[line.pop("stage")]
            except (ValueError, LookupError, TypeError, AttributeError):
                continue  # A live run's last line may be half-written, and other stages may be left out.
            try:
                tables[tuple(line)].fromlist([*line.values()])
            except TypeError:
                numbers = {key: value for key, value in line.items() if isinstance(value, int | float)}
                tables[tuple(numbers)].fromlist([*numbers.values()])
    pieces = defaultdict(list)
    for keys, values in tables.items():
        columns = dict(zip(keys, np.array(values).reshape(-1, len(keys)).T, strict=True))
        for key in keys if values else ():
            pieces[key].append(np.stack([columns["step"], columns[key]]))
    joined = {key: np.hstack(each) for key, each in pieces.items() if key not in ("step", "epoch")}
    return {key: (each[0, order], each[1, order]) for key, each in joined.items() for order in [each[0].argsort()]}
