"""Unusual optimizers, tensors and outputs on two processes and in a federation, against one process."""

import pytest
import torch
from helpers import SUPPORT, config, interrupted, python, write

import segue
from segue.checkpoint.weights import read_weights

SCHEDULE_FREE = {"type": "schedulefree.AdamWScheduleFree", "lr": 0.05}


def regression(model, **changes):
    task = {"type": "supervised", "model": model, "losses": {"error": "mse"}}
    data = {"train": {"dataset": "own_code.plane", "batch_size": 6}}
    return config(task=task, data=data, length=4, **changes)


CASES = {
    "schedule-free": config(optimizer=SCHEDULE_FREE, evaluate={"every": 2}),
    "closure": config(optimizer="own_code.Ascending"),
    "odd": regression("own_code.odd", average={"method": {"type": "ema", "decay": 0.5}}),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_two_processes_with_a_stop():
    pytest.importorskip("schedulefree")
    jobs = [(name, settings) for name, case in CASES.items() for settings in (interrupted(case, 3), case)]
    meeting = ["--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    jobs_file = write("jobs.json", {"jobs": jobs})
    python("-m", "torch.distributed.run", *meeting, "--nproc-per-node=2", SUPPORT / "ranks.py", jobs_file)
    for name, settings in CASES.items():
        segue.train(settings, out=f"one-{name}")
        on_one, on_two = (read_weights(f"{out}/model.safetensors") for out in (f"one-{name}", name))
        for weights in (on_one, on_two):
            weights.pop("first_mean", None)  # It is that of the samples which the first process has.
        torch.testing.assert_close(on_one, on_two, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("name", CASES)
def test_a_federation_of_one_client_and_one_round(name):
    pytest.importorskip("schedulefree")
    central = CASES[name] | {"evaluate": None, "average": None, "length": 4}
    federation = {"partition": {"type": "iid", "clients": 1}, "local_length": 4}
    segue.train(central, out="central")
    segue.train(central | {"length": "1 round", "federation": federation}, out="federated")
    torch.testing.assert_close(read_weights("central/model.safetensors"), read_weights("federated/model.safetensors"))
