"""What Segue asks of a dataset beyond its samples. All of it is optional, and is found through torch's wrappers."""

import bisect
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from segue._utils.seeds import nth
from segue.config.settings import Range
from segue.errors import InputError

Gather = Callable[[np.ndarray], Any]


def is_iterable(dataset: Any) -> bool:
    if isinstance(dataset, IterableDataset):
        return True
    if isinstance(dataset, Mapping) and all(isinstance(key, str) for key in dataset):
        raise InputError(f"this holds several splits ({', '.join(dataset)}); choose one, as with `split`")
    if hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"):
        return False
    if not hasattr(dataset, "__iter__") or hasattr(dataset, "__next__") or hasattr(dataset, "batch_sampler"):
        raise InputError(
            f"a {type(dataset).__name__} is no dataset: give one with __getitem__ and __len__, or with its own __iter__"
        )
    return True


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def members(dataset: Any) -> list[Any]:
    """The datasets inside subsets and concatenations."""
    if isinstance(dataset, Subset):
        return members(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return list({id(member): member for part in dataset.datasets for member in members(part)}.values())
    return [dataset]


def subset_of(dataset: Any, subset: int | float | list[int] | Range) -> Subset[Any]:
    size = len(dataset)
    if isinstance(subset, Range):
        indices: Any = range(size)[subset.start : subset.stop]
    elif isinstance(subset, list):
        if subset and max(subset) >= size:
            raise InputError(f"index {max(subset)} is beyond the dataset's {size} samples")
        indices = subset
    else:
        count = min(subset, size) if isinstance(subset, int) else max(1, math.floor(subset * size + 0.5))
        # One sample from each of `count` equal stretches: fair to data that is sorted by class, or that cycles.
        edges = [stretch * size // count for stretch in range(count + 1)] if count else []
        indices = [edges[i] + nth(0, i) % (edges[i + 1] - edges[i]) for i in range(count)]
    return Subset(dataset, indices)


def gather_of(dataset: Any) -> Gather | None:
    """A function from indices to a whole batch, if the dataset has one that is sure to match its samples."""
    for owner in type(dataset).__mro__:
        if "get_batch" in vars(owner):
            return dataset.get_batch
        if owner is TensorDataset:
            return _TensorGather(dataset)
        if owner is Subset:
            inner = gather_of(dataset.dataset)
            return inner and _SubsetGather(inner, np.asarray(dataset.indices))
        if "__getitem__" in vars(owner):
            break
    return None


class _TensorGather:
    def __init__(self, dataset: TensorDataset) -> None:
        self.dataset = dataset

    def __call__(self, indices: np.ndarray) -> tuple[torch.Tensor, ...]:
        rows = torch.from_numpy(indices)
        return tuple(tensor.index_select(0, rows.to(tensor.device)) for tensor in self.dataset.tensors)


class _SubsetGather:
    def __init__(self, inner: Gather, indices: np.ndarray) -> None:
        self.inner, self.indices = inner, indices

    def __call__(self, indices: np.ndarray) -> Any:
        return self.inner(self.indices[indices])


def keep_on(dataset: Any, device: torch.device) -> None:
    for member in members(dataset):
        if not isinstance(member, TensorDataset):
            raise InputError(f"only a TensorDataset can live on the device, and this is a {type(member).__name__}")
        member.tensors = tuple(tensor.to(device) for tensor in member.tensors)


def locate(dataset: Any, index: int) -> tuple[Any, int]:
    """The innermost dataset that holds a sample, and its index there."""
    if isinstance(dataset, Subset):
        return locate(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return locate(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    return dataset, index


def files_of(dataset: Any) -> list[Any]:
    """Each sample's file, from `samples` as torchvision has it, or from `files` or `paths`."""
    for attribute in ("samples", "files", "paths"):
        entries = getattr(dataset, attribute, None)
        if isinstance(entries, list) and entries and len(entries) == length_of(dataset):
            files = [entry[0] for entry in entries] if isinstance(entries[0], tuple) else entries
            if isinstance(files[0], str | PurePath):
                return files
    return []


def labels_of(dataset: Any) -> np.ndarray | None:
    """Each sample's class number, if that can be had without loading samples."""
    if isinstance(dataset, Subset):
        inner = labels_of(dataset.dataset)
        return None if inner is None else inner[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        parts = [labels for part in dataset.datasets if (labels := labels_of(part)) is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    if isinstance(dataset, TensorDataset):
        found: Any = dataset.tensors[1] if len(dataset.tensors) > 1 else None
    elif isinstance(dataset, list | tuple):
        found = [sample[1] for sample in dataset if isinstance(sample, tuple | list) and len(sample) > 1]
    elif "label" in (getattr(dataset, "column_names", None) or ()):
        found = None if is_iterable(dataset) else dataset["label"][:]
    else:
        found = getattr(dataset, "targets", getattr(dataset, "labels", None))
    try:
        labels = np.asarray(found.cpu() if isinstance(found, torch.Tensor) else found)
    except (TypeError, ValueError):
        return None
    return labels if labels.ndim == 1 and labels.dtype.kind in "iu" and len(labels) == length_of(dataset) else None


def weights_of(dataset: Any) -> np.ndarray | None:
    """How often each sample is drawn in an epoch, on average, if there is a mixture anywhere in the dataset."""
    weights: Any = getattr(dataset, "mixture_weights", None)
    if isinstance(dataset, Subset) and (inner := weights_of(dataset.dataset)) is not None:
        weights = inner[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        parts = [weights_of(part) for part in dataset.datasets]
        if any(part is not None for part in parts):
            sizes = np.diff([0, *dataset.cumulative_sizes])
            inner = np.concatenate([np.ones(n) if part is None else part for part, n in zip(parts, sizes, strict=True)])
            weights = inner if weights is None else weights * inner
    return weights if weights is None or not weights.any() else weights / weights.mean()


def column_of(dataset: Any, name: str) -> np.ndarray | None:
    """An attribute, or a Hugging Face column, with one value per sample. `label` is the class number."""
    if isinstance(dataset, Subset):
        inner = column_of(dataset.dataset, name)
        return None if inner is None else inner[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        parts = [column for part in dataset.datasets if (column := column_of(part, name)) is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    found = dataset[name][:] if name in (getattr(dataset, "column_names", None) or ()) else getattr(dataset, name, None)
    if found is None and name == "label":
        return labels_of(dataset)
    column = np.asarray(found)
    return column if column.shape == (length_of(dataset),) else None


def classes_of(dataset: Any) -> list[str] | None:
    """The class names, from `classes` or a Hugging Face `label` column."""
    if isinstance(dataset, Subset) and hasattr(dataset, "classes"):
        return dataset.classes
    if isinstance(dataset, Subset | ConcatDataset):
        parts = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
        return max(filter(None, map(classes_of, parts)), key=len, default=None)
    features = getattr(dataset, "features", None)
    column = features.get("label") if isinstance(features, Mapping) else None
    names = getattr(column, "names", getattr(dataset, "classes", None))
    return [str(name) for name in names] if isinstance(names, list | tuple | range | np.ndarray) else None


def count_classes(dataset: Any) -> int | None:
    if classes := classes_of(dataset):
        return len(classes)
    counts = []
    for member in members(dataset):
        if isinstance(stated := getattr(member, "num_classes", None), int):
            counts.append(stated)
        elif (labels := labels_of(member)) is not None and len(labels):
            counts.append(int(labels.max()) + 1)
    return max(counts, default=None)


def align_classes(datasets: Iterable[Any]) -> None:
    """Give all datasets that number their classes by name the same numbers."""
    named = [member for dataset in datasets for member in members(dataset) if hasattr(member, "use_classes")]
    classes = sorted({name for member in named for name in member.classes})
    for member in named:
        member.use_classes(classes)


def fingerprint(dataset: Any) -> dict[str, Any]:
    """Cheap, and blind to location: the length, and a digest of class and file names."""
    names = list(classes_of(dataset) or [])
    for member in members(dataset):
        names += [str(file).replace("\\", "/").rpartition("/")[2] for file in files_of(member)]
    digest = hashlib.sha256("\0".join(names).encode(errors="replace")).hexdigest()[:16]
    return {"samples": length_of(dataset), "names": digest}
