"""Train on two torchrun nodes, kill one, start it again, and check the weights against an unbroken run's.

The nodes are network namespaces that this script makes and removes, joined by one virtual cable and by nothing
else. It needs Linux, root and iproute2.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

NODES = [f"segue{os.getpid()}{side}" for side in "ab"]
ADDRESSES = ["10.231.0.1", "10.231.0.2"]
CONFIG = {
    "_base_": "digits",
    "task": {"model": {"dropout": 0.2}},
    "data": {"train": {"batch_transforms": [{"type": "random_crop", "padding": 1}]}},
    "checkpoint": {"every": 50},
    "length": 400,
}


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


def connect(undo: ExitStack) -> None:
    for node in NODES:
        ip("netns", "add", node)
        undo.callback(ip, "netns", "delete", node)
    ip("link", "add", "cable", "netns", NODES[0], "type", "veth", "peer", "name", "cable", "netns", NODES[1])
    for node, address in zip(NODES, ADDRESSES, strict=True):
        ip("-n", node, "address", "add", f"{address}/24", "dev", "cable")
        for link in ("cable", "lo"):
            ip("-n", node, "link", "set", link, "up")


def start(index: int, config: Path, out: Path, undo: ExitStack) -> subprocess.Popen:
    command = [
        *("ip", "netns", "exec", NODES[index], sys.executable, "-m", "torch.distributed.run"),
        *("--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", f"--local-addr={ADDRESSES[index]}"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400", f"--rdzv-id={out.name}"),
        f"--rdzv-conf=is_host={int(index == 0)},keep_alive_interval=2",
        *("-m", "segue", "train", config, "--out", out),
    ]
    log = undo.enter_context(out.with_suffix(".log").open("a"))
    undo.callback(power_off, index)
    # With its shared store, torchrun never tells a node that joins late where that store is.
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "cable",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "OMP_NUM_THREADS": "1",
    }
    return subprocess.Popen(command, stdout=log, stderr=log, env=environment)


def power_off(index: int) -> None:
    """Kill every process of a node."""
    for pid in subprocess.check_output(["ip", "netns", "pids", NODES[index]]).split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def finish(nodes: list[subprocess.Popen], out: Path) -> str:
    with suppress(subprocess.TimeoutExpired):
        if not any(node.wait(300) for node in nodes):
            return out.with_suffix(".log").read_text()
    sys.exit(f"a node failed:\n{out.with_suffix('.log').read_text()}")


def main() -> None:
    with ExitStack() as undo:
        scratch = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        config, unbroken, broken = scratch / "config.json", scratch / "unbroken", scratch / "broken"
        config.write_text(json.dumps(CONFIG))
        connect(undo)
        finish([start(index, config, unbroken, undo) for index in (0, 1)], unbroken)

        nodes = [start(index, config, broken, undo) for index in (0, 1)]
        while nodes[1].poll() is None and not (broken / "stages/main/checkpoints/step-150").exists():
            time.sleep(0.02)
        power_off(1)
        nodes[1].wait()
        log = finish([nodes[0], start(1, config, broken, undo)], broken)

        resumed = next((line for line in log.splitlines() if line.startswith("Resuming")), None)
        names = ("model.safetensors", "metrics.jsonl")
        same = all((broken / name).read_bytes() == (unbroken / name).read_bytes() for name in names)
    print(f"{resumed or 'The run never resumed.'} Weights and metrics {'are identical' if same else 'differ'}.")
    sys.exit(not (same and resumed))


if __name__ == "__main__":
    main()
