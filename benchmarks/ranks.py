"""On two processes: a step against a hand-written DDP loop's, and the peak memory per rank under DDP and FSDP."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from statistics import median

import torch
import torch.distributed as torch_dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import segue
from segue.parts.models import ConvNet

RANKS, BATCH = 2, 128
STEPS = {"conv": 40, "wide": 60, "large": 3}
MOMENTS: list[float] = []


def network(name: str) -> nn.Module:
    """`wide` has 5 million parameters, so that much of its step is communication. `large` has 102 million."""
    if name == "conv":
        model: nn.Module = ConvNet((1, 28, 28), 10)
    else:
        width, depth = (1024, 4) if name == "wide" else (2048, 24)
        blocks = [nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(depth)]
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, width), *blocks, nn.Linear(width, 10))
    model.register_forward_pre_hook(lambda *_: MOMENTS.append(time.perf_counter()))
    return model


def samples() -> TensorDataset:
    return TensorDataset(torch.randn(8192, 1, 28, 28), torch.randint(10, (8192,)))


def by_hand(name: str, out: str) -> None:
    gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu else torch.device("cpu")
    torch_dist.init_process_group("nccl" if gpu else "gloo")
    torch.set_num_threads(max((os.cpu_count() or 1) // RANKS, 1))
    model, data = DistributedDataParallel(network(name).to(device), gradient_as_bucket_view=True), samples()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches: tuple[Tensor, ...] = torch.randperm(len(data)).split(BATCH // RANKS)
    for rows in batches[: STEPS[name]]:
        images, labels = (each.to(device) for each in data[rows])
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    torch_dist.destroy_process_group()


def one_rank(name: str, strategy: str, out: str) -> None:
    if strategy == "by hand":
        by_hand(name, out)
    else:
        config = {
            "task": {"type": "classification", "model": {"type": network, "name": name}},
            "data": {"train": {"dataset": samples, "batch_size": BATCH}},
            "optimizer": "adamw",
            "length": STEPS[name],
            "runtime": {"strategy": strategy},
            "hooks": {"peak": Peak},
        }
        segue.train(config, out=out)
    timed = MOMENTS[len(MOMENTS) // 4 :]
    measured = {"ms": 1000 * (timed[-1] - timed[0]) / (len(timed) - 1), "training": Peak.training or peak_mb()}
    os.write(1, f"{json.dumps(measured | {'saving': peak_mb()})}\n".encode())


class Peak:
    training = 0.0

    def on_stage_end(self, ctx: segue.Context) -> None:
        Peak.training = peak_mb()


def peak_mb() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(name: str, strategy: str) -> dict[str, float]:
    """The largest over the ranks."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    with tempfile.TemporaryDirectory() as out:
        command = [*torchrun, *meeting, __file__, name, strategy, out]
        process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    if process.returncode:
        sys.exit(process.stderr)
    ranks = [json.loads(line) for line in process.stdout.splitlines()]
    return {key: max(each[key] for each in ranks) for key in ranks[0]}


def main() -> None:
    for name in ("conv", "wide"):
        rounds = [[measure(name, strategy)["ms"] for strategy in ("ddp", "by hand")] for _ in range(3)]
        own, other = map(median, zip(*rounds, strict=True))
        print(f"{name}: Segue {own:.1f} ms per step, by hand {other:.1f} ms, ratio {own / other:.2f}", flush=True)
    for strategy in ("by hand", "ddp", "fsdp"):
        found = measure("large", strategy)
        print(f"large, {strategy}: peak {found['training']:.0f} MB in training, {found['saving']:.0f} MB with saving")


if __name__ == "__main__":
    one_rank(*sys.argv[1:]) if "RANK" in os.environ else main()
