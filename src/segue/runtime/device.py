"""The device, the precision and torch's global switches, for the length of one stage."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from segue.config import settings
from segue.errors import InputError

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# torch 2.9 reuses a weight's cast from under `no_grad`, and the weight then gets no gradient. 2.14 is known not to.
_CACHE_CASTS = torch.__version__ >= "2.14"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def pick_device(wanted: str) -> torch.device:
    available: dict[str, Any] = {
        "cuda": torch.cuda.is_available,
        "mps": torch.backends.mps.is_available,
        "cpu": lambda: True,
    }
    if wanted == "auto":
        alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
        wanted = next(name for name, check in available.items() if check() and (alone or name != "mps"))
    elif not available[wanted]():
        raise InputError(f"torch finds no {wanted} device here")
    if wanted != "cuda":
        return torch.device(wanted)
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= torch.cuda.device_count():
        raise InputError(f"there are more processes on this machine than its {torch.cuda.device_count()} GPU(s)")
    return torch.device("cuda", index)


def pick_precision(wanted: str, device: torch.device) -> str:
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    native = device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    return "bf16" if native else "fp32"


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self._device = name, device
        self.scaler = torch.amp.GradScaler(device.type) if name == "fp16" else None

    def autocast(self) -> AbstractContextManager[Any]:
        if self.name not in _DTYPES:
            return nullcontext()
        return torch.autocast(self._device.type, _DTYPES[self.name], cache_enabled=_CACHE_CASTS)


@contextmanager
def configured(runtime: settings.Runtime, device: torch.device, threads: int) -> Iterator[None]:
    """Set torch's switches, and put them back afterwards."""
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        undo.enter_context(torch.enable_grad())
        if runtime.deterministic:
            was = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, was[0], warn_only=was[1])
            torch.use_deterministic_algorithms(True)
        if device.type == "cuda":
            # It is read once, at the first matrix product, and a later stage may be deterministic.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.enter_context(torch.cuda.device(device))
            undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = runtime.cudnn_benchmark and not runtime.deterministic
            _allow_tf32(runtime.tf32, undo)
        if device.type == "cpu":
            keep_freed_memory()
        else:
            gc.collect()  # Cycles can hold an earlier stage's weights and optimizer, and a full device frees none.
        yield


def _allow_tf32(allowed: bool, undo: ExitStack) -> None:
    """torch has older and newer switches, and reading an older one raises an error unless they agree."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    for older, newer in ((matmul, [matmul]), (cudnn, [cudnn.conv, cudnn.rnn])):
        for each in newer:
            undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
        with suppress(RuntimeError):
            undo.callback(setattr, older, "allow_tf32", older.allow_tf32)
        older.allow_tf32 = allowed
        for each in newer:
            each.fp32_precision = "tf32" if allowed else "ieee"


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def keep_freed_memory(up_to_mb: int = 32) -> None:
    """glibc returns each large activation to the system when it is freed, and every step then faults it in again."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, up_to_mb * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 32 * up_to_mb * 2**20)
