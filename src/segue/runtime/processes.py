"""Joining the other processes of a run, sharing the cores with them, and failing together."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as torch_dist

from segue import dist
from segue.errors import Stopped
from segue.runtime.launch import RENDEZVOUS


class ReportedElsewhere(SystemExit):
    """Another process failed first and has shown the cause."""


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Be a member of the process group that the environment describes, unless the caller has made one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or torch_dist.is_initialized():
        yield
        return
    store, rank, size = next(
        torch_dist.rendezvous(
            os.environ.get(RENDEZVOUS, "env://"), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        )
    )
    store = torch_dist.PrefixStore(_fresh_prefix(store, rank, size), store)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"  # A later stage may run on the CPU.
    torch_dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(hours=1))
    dist.barrier()
    try:
        yield
    except Exception as error:
        # The first to fail does so before its connections close, so the errors that this causes come later.
        first = True
        with suppress(RuntimeError):
            first = store.add("failures", 1) == 1
        if first:
            raise
        raise ReportedElsewhere(getattr(error, "exit_status", 1)) from error
    except Stopped:
        _leave()
        raise
    _leave()


def _fresh_prefix(store: Any, rank: int, size: int) -> str:
    """torchrun's store outlives a restart with dead processes' addresses, and its nodes count restarts apart."""
    own = f"segue/{uuid.uuid4().hex}"
    if rank:
        store.set(f"segue/asking/{rank}", own)
        prefix = store.get(own).decode()
        store.add(f"{prefix}/answered", 1)
        return prefix
    while store.add(f"{own}/answered", 0) < size - 1:
        for other in range(1, size):
            store.set(store.get(f"segue/asking/{other}").decode(), own)
        time.sleep(0.05)
    return own


def _leave() -> None:
    dist.barrier()
    torch_dist.destroy_process_group()


def default_threads() -> int:
    """This process's share of the cores. torchrun's own default of one thread gives way to it."""
    local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return torch.get_num_threads() if local == 1 else max(len(_cores()) // local, 1)


def pin_to_cores(device: torch.device) -> None:
    """Keep this process and its workers on their own cores: for a GPU, among those next to it."""
    local, index = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
    near = [_cores_near(rank) if device.type == "cuda" else _cores() for rank in range(local)]
    neighbours = [rank for rank in range(local) if near[rank] == near[index]]
    cores, place = near[index], neighbours.index(index)
    own = cores[place * len(cores) // len(neighbours) : (place + 1) * len(cores) // len(neighbours)]
    if hasattr(os, "sched_setaffinity"):
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), own or [cores[place % len(cores)]])


def _cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def _cores_near(gpu: int) -> list[int]:
    card: Any = torch.cuda.get_device_properties(gpu)
    listing = Path(
        f"/sys/bus/pci/devices/{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0/local_cpulist"
    )
    spans = [span.split("-") for span in listing.read_text().strip().split(",")] if listing.exists() else []
    return [core for core in _cores() if any(int(span[0]) <= core <= int(span[-1]) for span in spans)] or _cores()
