"""Nested state as JSON plus named tensors. Anything that JSON lacks is an object with one `$tag` key."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segue.errors import InputError

PART = "part-"
_FACTORIES = {each.__name__: each for each in (int, float, list, dict, set, str, bool, Counter, deque)}
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}


@dataclass(frozen=True)
class OnDisk:
    """A part of the state that already lies in a file."""

    path: Path


class Encoder:
    def __init__(self) -> None:
        self.files: dict[str, Path] = {}
        self.tensors: dict[str, Tensor] = {}

    def encode(self, value: Any, path: str) -> Any:
        """`path` names the value in errors, and is the key of a tensor."""
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value, path)
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else {"$float": str(value)}
        if isinstance(value, Tensor):
            if value.layout != torch.strided:
                return {"$sparse": self.encode(value.to_dense(), path)}
            return {"$tensor": [self._add(value, path), value.device.type != "cpu"]}
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if isinstance(value, list | tuple | set | frozenset | deque) and not hasattr(value, "_fields"):
            items = [self.encode(item, _join(path, index)) for index, item in enumerate(value)]
            if isinstance(value, deque):
                return {"$deque": [items, value.maxlen]}
            tag = next((tag for tag, cls in _COLLECTIONS.items() if isinstance(value, cls)), None)
            return {f"${tag}": items} if tag else items
        if isinstance(value, OnDisk):
            self.files[name := f"{PART}{len(self.files)}.safetensors"] = value.path
            return {"$file": name}
        if isinstance(value, bytes):
            return {"$bytes": base64.b64encode(value).decode()}
        if isinstance(value, PurePath):
            return {"$path": str(value)}
        if isinstance(value, torch.dtype):
            return {"$dtype": str(value).removeprefix("torch.")}
        raise InputError(
            f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. State may be made of tensors, "
            "arrays, numbers, text and bytes, in lists, tuples, sets and mappings"
        )

    def _mapping(self, value: Mapping[Any, Any], path: str) -> Any:
        items = {key: self.encode(item, _join(path, key)) for key, item in value.items()}
        versions = getattr(value, "_metadata", None)  # A module's state says which version of each layer wrote it.
        if versions is not None:
            return {"$module": [items, self.encode(dict(versions), path)]}
        tag = {Counter: "counter", OrderedDict: "ordered", defaultdict: "default"}.get(type(value))
        if not tag and all(type(key) is str and not key.startswith("$") for key in items):
            return items
        pairs = [[self.encode(key, path), item] for key, item in items.items()]
        if isinstance(value, defaultdict):
            factory = next((name for name, each in _FACTORIES.items() if each is value.default_factory), None)
            if factory is None:
                raise InputError(f"{path} is a defaultdict whose factory a checkpoint cannot hold; make it a dict")
            return {"$default": [factory, pairs]}
        return {f"${tag or 'mapping'}": pairs}

    def _array(self, value: Any, path: str) -> Any:
        if value.dtype.kind not in "biufcUS":
            raise InputError(f"{path} is an array of {value.dtype}, which a checkpoint cannot hold")
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), dtype=np.uint8).copy())
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"$array": [self._add(raw, path), value.dtype.str, shape]}

    def _add(self, tensor: Tensor, key: str) -> str:
        while key in self.tensors:
            key += "'"
        self.tensors[key] = tensor.detach()
        return key


def decode(value: Any, tensor_at: Callable[[str, bool], Tensor], files: Mapping[str, Path]) -> Any:
    """`tensor_at` takes a tensor's key, and whether it was on the device."""
    if isinstance(value, list):
        return [decode(item, tensor_at, files) for item in value]
    if not isinstance(value, dict):
        return value
    tag = next(iter(value), "")
    if not tag.startswith("$"):
        return {key: decode(item, tensor_at, files) for key, item in value.items()}
    content = decode(value[tag], tensor_at, files)
    match tag[1:]:
        case "tensor":
            return tensor_at(*content)
        case "file":
            return OnDisk(files[content])
        case "sparse":
            return content.to_sparse()
        case "array":
            array = np.frombuffer(tensor_at(content[0], False).numpy().tobytes(), dtype=content[1]).copy()
            return array[0] if content[2] is None else array.reshape(content[2])
        case "module":
            state = OrderedDict(content[0])
            state._metadata = content[1]  # type: ignore[attr-defined]
            return state
        case "mapping":
            return dict(content)
        case "ordered":
            return OrderedDict(content)
        case "default":
            return defaultdict(_FACTORIES[content[0]], content[1])
        case "counter":
            return Counter(dict(content))
        case "deque":
            return deque(*content)
        case "float":
            return float(content)
        case "bytes":
            return base64.b64decode(content)
        case "path":
            return Path(content)
        case "dtype" if isinstance(getattr(torch, content), torch.dtype):
            return getattr(torch, content)
        case name:
            return _COLLECTIONS[name](content)


def _join(path: str, key: Any) -> str:
    return f"{path}/{key}" if path else str(key)
