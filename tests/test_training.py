import gc
import multiprocessing
import os
import random
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import parts
import pytest
import torch
import toys
from helpers import (
    assert_close_weights,
    assert_same_bits,
    config,
    eventful,
    ids,
    lines,
    merged,
    refusal,
    scripted,
    stop_at,
    weights,
)
from torch import nn
from torch.utils.data import TensorDataset

import segue
from segue.runtime.device import TorchSwitches


@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9}), ("AdamW", {"fused": True})])
def test_same_weights_as_a_hand_written_loop(name, options):
    model, twin, data = parts.Net(norm=True), parts.Net(norm=True), parts.Points()
    twin.load_state_dict(model.state_dict())
    optimizer = getattr(torch.optim, name)(twin.parameters(), lr=0.1, **options)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
    for _ in range(3):
        for x, y in torch.utils.data.DataLoader(data, batch_size=6):
            optimizer.zero_grad()
            nn.functional.cross_entropy(twin(x), y).backward()
            nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
            optimizer.step()
        scheduler.step()
    settings = config(
        task__model=model,
        data__train__shuffle=False,
        optimizer={"type": name, "lr": 0.1, **options},
        schedule={"type": "multistep", "milestones": ["2 epochs"]},
        gradient_transforms=[{"type": "clip_norm", "max_norm": 0.5}],
        length="3 epochs",
    )
    segue.train(settings, out="run")
    torch.testing.assert_close(weights("run"), twin.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_digits_are_learnt_and_the_run_can_be_repeated():
    result = segue.train("digits")
    assert result.status == "finished" and result.metrics["val/accuracy"] >= 0.97
    assert "num_classes: 10" in Path("runs/digits/config.yaml").read_text()
    segue.train("runs/digits/config.yaml", out="again")
    assert_same_bits("runs/digits", "again")
    assert segue.train("runs/digits/config.yaml", out="runs/digits") == result


def test_uneven_micro_batches_give_the_mean_over_samples():
    data = TensorDataset(torch.tensor([0, 0, 0, 4]))
    settings = ids([row for (row,) in data], 4, 1, data__train__micro_batch_size=3, data__train__shuffle=False)
    segue.train(settings, out="run")
    assert parts.SEEN == [(1, [0, 0, 0]), (1, [4])] and lines("run", "train/loss") == [1.0]


def test_a_window_is_one_step_with_one_rate():
    changes = {
        "data__train__micro_batch_size": 1,
        "schedule": "linear",
        "log__every": 1,
        "optimizer": {"type": "sgd", "lr": 1},
    }
    segue.train(ids({"type": "parts.Ids", "size": 16}, 4, "1 epoch", **changes), out="run")
    assert len(parts.SEEN) == 16 and lines("run", "lr") == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    "loss",
    [
        "cross_entropy",
        {"type": "cross_entropy", "weight": [1, 5, 0.5]},
        {"type": "cross_entropy", "ignore_index": 1},
        {"type": "cross_entropy", "reduction": "sum"},
        {"type": "torch.nn.functional.cross_entropy", "ignore_index": 0},
    ],
)
@pytest.mark.parametrize("size", [1, 4])
def test_accumulation_gives_the_large_batchs_gradient(loss, size):
    settings = config(task__losses={"ce": loss}, data__train__batch_size=7, data__train__dataset__noise=0.1)
    segue.train(settings, out="whole")
    segue.train(settings, [f"data.train.micro_batch_size={size}"], out="cut")
    assert_close_weights("whole", "cut")
    for key in ("train/loss", "val/loss"):
        assert lines("cut", key) == pytest.approx(lines("whole", key), rel=1e-4)


class Tokens(segue.Task):
    def __init__(self):
        super().__init__()
        self.model = nn.Embedding(10, 1)

    def count(self, batch):
        return {"tokens": sum(map(len, batch))}

    def loss(self, batch, ctx):
        return {
            "tokens": self.model(torch.cat(batch)).square().mean(),
            "rows": self.model.weight[[len(row) for row in batch]].mean(),
        }


def test_counts_by_term_on_ragged_batches():
    data = [torch.arange(length) for length in (1, 9, 0, 0, 4, 2, 7)]
    settings = ids(
        data,
        7,
        3,
        task=Tokens,
        data__train__collate="ragged",
        data__train__shuffle=False,
        optimizer={"type": "sgd", "lr": 0.5},
    )
    segue.train(settings, out="whole")
    segue.train(settings, ["data.train.micro_batch_size=2"], out="cut")
    assert_close_weights("whole", "cut")


def test_named_losses_are_weighted_and_logged():
    losses = {"ce": "cross_entropy", "margin": "multi_margin"}
    ramp = {"type": "linear", "start": 0, "end": 2}
    segue.train(config(task__losses=losses, task__loss_weights={"ce": 0.5, "margin": ramp}, log__every=1), out="run")
    for line in lines("run")[:8]:
        expected = 0.5 * line["train/loss/ce"] + (line["step"] - 1) / 4 * line["train/loss/margin"]
        assert line["train/loss"] == pytest.approx(expected)


def test_a_logged_loss_is_the_weighted_mean_since_the_last_line():
    segue.train(ids({"type": "parts.Ids", "size": 5}, 2, 4, data__train__shuffle=False, log__every=3), out="run")
    assert lines("run", "step") == [3, 4] and lines("run", "train/loss") == [2.0, 0.5]


def test_splits_have_their_own_metrics_and_times():
    dataset = {"type": "parts.Points", "size": 9}
    metrics = {
        "accuracy": None,
        "f1": {"type": "f1_score", "task": "multiclass"},
        "top2": {"type": "accuracy", "top_k": 2},
    }
    splits = {
        "data__test": {"dataset": dataset, "when": "end", "metrics": metrics},
        "data__rare": {"dataset": dataset, "when": "manual"},
    }
    result = segue.train(config(**splits, evaluate__every="1 epoch"), out="run")
    assert [line["step"] for line in lines("run") if "val/accuracy" in line] == [4, 8]
    assert len(lines("run", "test/f1")) == 1 and not lines("run", "test/accuracy") and not lines("run", "rare/loss")
    model, data = parts.Net(), parts.Points(9)
    model.load_state_dict(weights("run"))
    assert result.metrics["test/f1"] == pytest.approx((model(data.x).argmax(1) == data.targets).float().mean().item())
    assert result.metrics["test/top2"] == pytest.approx((model(data.x).argmin(1) != data.targets).float().mean().item())


class Events:
    watches_only = True

    def __getattr__(self, name):
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda ctx, *metrics: parts.EVENTS.append((name[3:], ctx.step, ctx.epoch, torch.rand(()).item()))

    def __dir__(self):
        return ["on_step_end"]


def test_the_order_of_events():
    segue.train(scripted(hooks={"events": Events}, evaluate__every=2), out="run")
    assert [event[:3] for event in parts.EVENTS] == [
        ("stage_start", 0, 0), ("epoch_start", 0, 0), ("step_start", 0, 0), ("step_end", 1, 0), ("step_start", 1, 0),
        ("step_end", 2, 0), ("epoch_end", 2, 0), ("evaluation", 2, 0), ("epoch_start", 2, 1), ("step_start", 2, 1),
        ("step_end", 3, 1), ("evaluation", 3, 1), ("stage_end", 3, 1),
    ]  # fmt: skip


def test_a_misspelt_event_is_refused():
    class Hook:
        def on_step_ned(self, ctx): ...

    assert "Did you mean 'on_step_end'" in refusal(config(hooks={"mine": Hook()}))


@pytest.mark.parametrize(
    "override",
    [
        "data.train.workers=2",
        "log.every=1",
        "evaluate=null",
        "checkpoint.every=1",
        "hooks.watch=test_training.Events",
        "log.timing=true",
        "runtime.recompute=[model.backbone]",
    ],
)
def test_what_only_watches_changes_no_bit(override):
    segue.train(eventful(), out="plain")
    segue.train(eventful(), [override], out="changed")
    assert_same_bits("plain", "changed", ["model.safetensors"])


def test_the_seed_decides_and_the_callers_state_stays():
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate(), torch.get_num_threads()
    segue.train(eventful(runtime={"threads": 1, "deterministic": True}), out="zero")
    segue.train(eventful(seed=1), out="one")
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()
    assert (
        before[2:] == (random.getstate(), torch.get_num_threads()) and not torch.are_deterministic_algorithms_enabled()
    )
    assert not torch.equal(weights("zero")["head.weight"], weights("one")["head.weight"])


class Dtypes(parts.Net):
    def forward(self, x):
        parts.EVENTS.append((output := super().forward(x)).dtype)
        return output


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision(precision, dtype):
    segue.train(config(task__model=Dtypes, runtime__precision=precision, length=30), out="run")
    assert set(parts.EVENTS) == {dtype} and lines("run", "train/loss")[-1] < 0.5 * lines("run", "train/loss")[0]


class LooksFirst(parts.Net):
    def forward(self, x):
        with torch.no_grad():
            super().forward(x)
        return super().forward(x)


def test_weights_first_used_without_gradients_train_in_half_precision():
    segue.train(config(task__model=LooksFirst, runtime__precision="bf16", length=30), out="run")
    assert lines("run", "train/loss")[-1] < 0.5 * lines("run", "train/loss")[0]


def test_fp16_refuses_an_optimizer_with_a_closure():
    assert "use bf16" in refusal(config(optimizer="lbfgs", runtime__precision="fp16"))


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("callers", ["none", "tf32"])
def test_a_gpus_switches_are_set_and_put_back(monkeypatch, callers, allowed):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(os, "environ", {})
    matmul.fp32_precision = callers
    try:
        with TorchSwitches(1, False, False, tf32=allowed).applied(torch.device("cuda")):
            assert matmul.allow_tf32 == cudnn.allow_tf32 == allowed and "CUBLAS_WORKSPACE_CONFIG" in os.environ
        assert matmul.fp32_precision == callers and cudnn.allow_tf32
    finally:
        matmul.fp32_precision = "none"


@pytest.fixture
def graphs(monkeypatch):
    found, real = [], torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=backend, **options))

    def backend(graph, inputs):
        found.append(graph)
        return graph

    return found


def chain():
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh())


@pytest.mark.parametrize("model", ["parts.Net", "test_training.chain"])
def test_a_compiled_model_keeps_its_keys(graphs, model):
    segue.train(config(task__model=model), out="plain")
    segue.train(config(task__model=model, runtime__compile=True), out="compiled")
    assert graphs
    assert_close_weights("plain", "compiled")


def test_later_stages_are_compiled_too(graphs):
    stages = {f"by{size}": {"data": {"train": {"batch_size": size}}} for size in range(1, 11)}
    segue.train(config(runtime__compile=True, stages=stages, length=1, data__val=None), out="run")
    assert len(graphs) >= 10


def test_reid_trains_through_its_compiled_backbone(graphs):
    task = {"type": "reid", "backbone": {"type": "convnet", "widths": [2]}}
    data = TensorDataset(torch.rand(4, 1, 4, 4), torch.arange(4) % 2)
    segue.train(ids(data, 4, 1, task=task, runtime__compile=True), out="run")
    assert any("conv2d" in graph.code for graph in graphs)


class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        Path(f"freed-by-{os.getpid()}").touch()


class Littering:
    def on_stage_start(self, ctx):
        garbage = Garbage()
        gc.collect()  # Now it is old, and only a full collection frees it.
        del garbage


def test_an_accelerators_stage_first_frees_what_earlier_ones_left():
    Littering().on_stage_start(None)
    with TorchSwitches(1, False, False, False).applied(torch.device("mps")):
        assert list(Path().glob("freed-by-*"))


def collecting(image):
    gc.collect()
    return image


def test_a_forked_worker_frees_none_of_its_parents_garbage():
    settings = config(data__train__workers=1, data__train__transforms=[collecting], hooks={"litter": Littering})
    segue.train(merged(settings, {"length": 1, "data__val": None}), out="run")
    gc.collect()
    assert [path.name for path in Path().glob("freed-by-*")] == [f"freed-by-{os.getpid()}"] and gc.isenabled()


def test_a_spawned_worker_is_sent_no_batch_transform(monkeypatch):
    monkeypatch.setattr(
        multiprocessing.context._default_context, "_actual_context", multiprocessing.get_context("spawn")
    )
    settings = config(data__train__batch_transforms=[lambda image: 2 * image, "mixup"], data__train__micro_batch_size=2)
    segue.train(settings, out="alone")
    segue.train(settings, ["data.train.workers=1"], out="spawned")
    assert_same_bits("alone", "spawned")


@dataclass
class Pair:
    x: torch.Tensor
    y: int


@pytest.mark.parametrize("form", [Pair, lambda x, y: {"label": y, "image": x}, lambda x, y: [x.numpy(), np.int64(y)]])
def test_forms_of_samples(form):
    segue.train(config(), out="tuples")
    segue.train(config(data__train__dataset=[form(*sample) for sample in parts.Points()]), out="other")
    assert_same_bits("tuples", "other")


def test_regression_with_plain_torch_objects():
    x = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
    model = nn.Linear(3, 1)
    task = {"type": "supervised", "model": model, "losses": {"mse": nn.MSELoss()}}
    data = {"train": {"dataset": TensorDataset(x, x @ torch.tensor([[1.0], [2], [3]])), "batch_size": 64}}
    segue.train({"task": task, "data": data, "optimizer": "lbfgs", "length": 3}, out="run")
    torch.testing.assert_close(model.weight.data, torch.tensor([[1.0, 2, 3]]), atol=1e-3, rtol=0)


def test_live_objects_need_resume():
    segue.train(config(task__model=parts.Net()), out="run")
    model = parts.Net()
    assert "resume=True" in refusal(config(task__model=model))
    segue.train(config(task__model=model), out="run", resume=True)
    torch.testing.assert_close(model.state_dict(), weights("run"), rtol=0, atol=0)


class TwoStreams(parts.Recorder):
    def loss(self, batch, ctx):
        parts.EVENTS.append((ctx.step, batch["extra"].tolist()))
        return super().loss(batch["train"], ctx)


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_several_streams(micro_batch_size):
    extra = {"extra": {"dataset": {"type": "parts.Ids", "size": 100}, "batch_size": 6, "shuffle": False}}
    segue.train(
        ids(
            "parts.Ids",
            4,
            4,
            task=TwoStreams,
            data__train__streams=extra,
            data__train__micro_batch_size=micro_batch_size,
        )
    )
    for step in range(4):
        assert [each for at, found in parts.EVENTS if at == step for each in found] == list(
            range(6 * step, 6 * step + 6)
        )


def sign_step(ctx):
    for batch in ctx.micro_batches:
        ctx.task.model.weight.data += len(batch)
        ctx.log("size", len(batch))


class Collecting:
    def log(self, line):
        parts.EVENTS.append(line["step"])
        if line["step"] == 2:
            raise ConnectionError("offline")


def test_a_users_loop_and_a_failing_logger(capsys):
    segue.train(scripted(loop="test_training.sign_step", loggers={"mine": Collecting}), out="run")
    assert weights("run")["weight"].item() == 15 and lines("run", "train/size") == [5, 5, 5]
    assert parts.EVENTS == [1, 1, 2] and "the logger mine failed" in capsys.readouterr().err


class Halving(segue.Strategy):
    def backward(self, loss, only):
        super().backward(loss / 2, only)


def double(parameters):
    for parameter in parameters:
        parameter.grad *= 6


def test_a_users_strategy_and_gradient_transform():
    segue.train(scripted(runtime__strategy=Halving, gradient_transforms=[double]), out="run")
    assert weights("run")["weight"].item() == 9


def test_the_timer_and_the_profiler(capsys):
    segue.train(config(log__timing=True, hooks={"trace": {"type": "profiler", "start": 2, "length": 2}}), out="run")
    assert "The bottleneck is" in capsys.readouterr().err and "time/forward_ms" in Path("run/timings.jsonl").read_text()
    assert "aten::addmm" in Path("run/stages/main/trace-step-2-rank-0.json").read_text()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", toys.METHODS)
def test_federations_on_a_gpu(method):
    settings = merged(toys.METHODS[method], {"runtime__device": "cuda", "runtime__deterministic": True})
    segue.train(settings, out="straight")
    stop_at(settings, "stopped", 2)
    segue.train(settings, out="stopped")
    assert_same_bits("straight", "stopped")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_exact_resume_on_a_gpu(precision):
    from helpers import stop_at

    settings = eventful(
        runtime={"device": "cuda", "precision": precision, "deterministic": True}, data__train__workers=1
    )
    segue.train(settings, out="straight")
    stop_at(settings, "broken", 3)
    segue.train(settings, out="broken")
    assert_same_bits("straight", "broken")
