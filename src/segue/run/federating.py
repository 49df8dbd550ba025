"""Building a federated stage: the ordinary one, with a round as its step."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Subset

from segue import dist
from segue._utils.durations import Clock
from segue._utils.notices import warn
from segue._utils.randomness import reseed
from segue._utils.seeds import derive
from segue.config.loading import Stage
from segue.config.nodes import KeyPath, dotted
from segue.config.settings import EvalSplit, TrainSplit
from segue.data.batches import Batch, Cut
from segue.data.datasets import is_iterable
from segue.data.streams import make_stream
from segue.engine.step import StandardStep
from segue.engine.task import Task
from segue.errors import InputError
from segue.federated.method import FederatedMethod, Server
from segue.federated.resident import ADDED, Resident, keys_matching
from segue.federated.rounds import Assignment, Round
from segue.federated.scores import ClientScores, Tests
from segue.optim.optimizers import Optimizers
from segue.run.assembly import Start, Training
from segue.run.streams import make_evaluator
from segue.run.survey import TRAIN, Survey, client_tasks, stream_seed
from segue.runtime.runtime import Runtime

Shares = dict[str, dict[str, np.ndarray]]


def assemble(stage: Stage, survey: Survey, start: Start, undo: ExitStack) -> Training:
    return (FederatedTraining if stage.settings.federation else Training)(stage, survey, start, undo)


class FederatedTraining(Training):
    step: Round

    def __init__(self, stage: Stage, survey: Survey, start: Start, undo: ExitStack) -> None:
        assert stage.settings.federation is not None
        self.federation = stage.settings.federation
        for path, dataset in survey.datasets.items():
            if path[-1] == "train" and is_iterable(dataset):
                raise stage.error(
                    path, "a client needs a dataset with indices, since its position must be cheap to keep"
                )
        super().__init__(stage, survey, start, undo)
        self.step.most_steps = 1 if start.rehearsal else None

    def batches(self) -> Iterator[Batch]:
        return (Batch([], 0, 0, 0) for _ in range(self.ctx.step, self.ctx.length))

    def totals(self) -> dict[str, Any]:
        return self.step.totals

    def splits(self) -> list[str]:
        return list(self.split_settings)

    def evaluator(self, name: str) -> Any:
        return self.evaluators.get(name) or self._rehearsed(self._evaluator(name, self.split_settings[name]))

    def _rehearsed(self, evaluator: Any) -> Any:
        evaluator.rehearse(self.ctx)
        return evaluator

    def _split_settings(self) -> dict[str, EvalSplit]:
        own = {name: split for _, task in client_tasks(self.stage) for name, split in task.data.splits.items()}
        return super()._split_settings() | own

    def _runtime(self, start: Start) -> Runtime:
        with dist.alone():  # Processes share out the clients, and never one client's batch.
            return super()._runtime(start)

    def _training_streams(self, runtime: Runtime) -> dict[str, Any]:
        self.shares = self._share_out()
        return {}

    def _clock(self) -> Clock:
        assert self.stage.settings.length is not None
        return Clock(Clock(0).steps(self.stage.settings.length))

    def _extend(self, task: Task) -> None:
        self.method = self.builder.build(self.federation.method) or FederatedMethod()
        if not isinstance(self.method, FederatedMethod):
            raise self.stage.error(
                ("federation", "method"), f"a {type(self.method).__name__} is no segue.FederatedMethod"
            )
        counts = [len(tasks) for tasks in self.shares.values()] or [
            len(c.tasks) for c in self.federation.clients.values()
        ]
        with self.stage.at("federation", "method"):
            added = self.method.prepare(task, len(counts), max(counts))
        self._undo.callback(self.method.close)
        if added is not None:
            task.add_module(ADDED, added)
            self._undo.callback(delattr, task, ADDED)

    def _lifelong(self) -> Any:
        if self.method.lifelong and self.stage.settings.lifelong:
            raise self.stage.error(("lifelong",), "the federated method brings its own")
        return self.method.lifelong or super()._lifelong()

    def _step(self) -> Round:
        ctx, federation, self.client_step = self.ctx, self.federation, super()._step()
        with self.stage.at("federation", "local"):
            local = keys_matching(ctx.task, federation.local)
        with self.stage.at("federation", "method"):
            resident = Resident(ctx.task, {*local, *self.method.local(ctx.task)})
        self._has_vector_norm = any(isinstance(each, nn.BatchNorm1d) and each.training for each in ctx.task.modules())
        chosen = federation.server_optimizer
        server = Server(
            resident,
            (lambda params: self.builder.build(chosen, params=params)) if chosen else self.method.server_optimizer,
        )
        clients = self._assignments()
        if (federation.clients_per_round or 0) > len(clients):
            raise self.stage.error(("federation", "clients_per_round"), f"there are only {len(clients)} clients")
        if any(task.rounds is None for tasks in clients.values() for task in tasks[:-1]):
            raise self.stage.error(
                ("federation",), "clients have several tasks; say in `rounds_per_task` when they move on"
            )
        one_task = all(len(tasks) == 1 for tasks in clients.values())
        if self.stage.settings.lifelong and self.lifelong and not self.lifelong.state and one_task:
            warn("`lifelong` has nothing to remember: no client has a second task, and no central stage left a memory")
        step = Round(ctx, federation, clients, self.method, self.lifelong, resident, server, self.client_step)
        self._undo.callback(step.store.close)
        return step

    def _some_stream(self) -> Any:
        return next(iter(self.step.clients.values()))[0].open_stream()

    def _standard_step(self) -> StandardStep | None:
        """If every client dropped out, no term has been seen yet."""
        step = self.client_step
        return step if isinstance(step, StandardStep) and any(dist.all_gather(step.terms)) else None

    def _engine_hooks(self) -> dict[str, Any]:
        return {f"data.{name}": each for name, each in self.evaluators.items() if isinstance(each, ClientScores)}

    def _share_out(self) -> Shares:
        if self.federation.partition is None:
            return {}
        self.partition = self.builder.build(self.federation.partition)
        reseed(derive(self.stage.settings.seed, "partition"))  # Not by stage, so that a client keeps its share.
        with self.stage.at("federation", "partition"):
            return _as_shares(self.partition(self.survey.datasets[TRAIN]))

    def _assignments(self) -> dict[str, list[Assignment]]:
        settings, federation, found = self.stage.settings, self.federation, dict[str, list[Assignment]]()

        def add(client: str, name: str, split: TrainSplit, path: KeyPath, rows: Any, *rest: Any) -> None:
            # The first task of all is seeded as an ordinary stage is, so that a federation of one repeats it.
            seed = derive(settings.seed, "client", client, name) if found else settings.seed
            found.setdefault(client, []).append(
                Assignment(name, seed, partial(self._open, split, path, rows, seed), *rest)
            )

        usual = self.ctx.optimization, federation.local_length, federation.rounds_per_task
        for client, tasks in self.shares.items():
            for name, rows in tasks.items():
                add(client, name, settings.data.train, TRAIN, rows, *usual)
        for path, task in client_tasks(self.stage):
            own = {key: getattr(task, key) for key in ("optimizer", "schedule", "param_groups", "gradient_transforms")}
            stage = Stage(self.stage.name, dataclasses.replace(settings, **own), self.stage.tree)
            rest = (
                Optimizers(self.ctx.task, stage, self.builder),
                task.local_length or usual[1],
                task.rounds_per_task or usual[2],
            )
            add(str(path[2]), str(path[-1]), task.data.train, (*path, *TRAIN), None, *rest)
        # A sampler that does not suit a client must not wait for that client's turn to say so.
        every = [each for own in found.values() for each in own]
        for each in every if settings.data.train.sampler or federation.clients else every[:1]:
            each.open_stream().close()
        return found

    def _open(self, split: TrainSplit, path: KeyPath, rows: np.ndarray | None, seed: int) -> Any:
        dataset = self.survey.datasets[path] if rows is None else Subset(self.survey.datasets[path], rows)  # type: ignore[arg-type]
        cut, drop_last = (
            Cut(split.batch_size, split.micro_batch_size),
            split.drop_last and len(dataset) >= split.batch_size,
        )
        # BatchNorm cannot train on one vector, and among many clients some epoch will end with one.
        drop_last |= self._has_vector_norm and len(dataset) % split.batch_size == 1 < len(dataset)
        with self.stage.at(*path):
            seed = stream_seed(self.stage, TRAIN, seed)
            return make_stream(dotted(path), split, dataset, self.builder, cut, seed, self.ctx.device, drop_last)

    def _evaluator(self, name: str, split: EvalSplit) -> Any:
        def test(path: KeyPath, split: EvalSplit, dataset: Any) -> Any:
            evaluator = make_evaluator(
                self.stage, path, split, dataset, self.ctx, self.builder, self._follows_loss(name)
            )
            evaluator.visualizers = {}
            return evaluator

        tests: Tests = {}
        for path, task in client_tasks(self.stage):
            if name in task.data.splits:
                own = (*path, "data", name)
                tests.setdefault(str(path[2]), {})[str(path[-1])] = partial(
                    test, own, task.data.splits[name], self.survey.datasets[own]
                )
        path, local = ("data", name), self.federation.score_local
        if (
            self.shares
            and hasattr(self.partition, "like")
            and (shares := self.partition.like(self.survey.datasets[path]))
        ):
            for client, tasks in _as_shares(shares).items():
                subsets = {key: Subset(self.survey.datasets[path], rows) for key, rows in tasks.items()}  # type: ignore[arg-type]
                tests[client] = {key: partial(test, path, split, subset) for key, subset in subsets.items()}
        if tests:
            return ClientScores(name, tests, self.step, self.method.personal or local is not False)
        if not (local or self.method.personal or self.step.resident.local):
            return super()._evaluator(name, split)
        whole: dict[str, Any] = {"all": partial(test, path, split, self.survey.datasets[path])}
        return ClientScores(name, dict.fromkeys(self.step.names, whole), self.step, bool(local or self.method.personal))


def _as_shares(given: Any) -> Shares:
    """Sorted, so that a client's order of samples is its sampler's alone."""
    shares: Shares = {}
    for client, own in given.items() if isinstance(given, Mapping) else enumerate(given):
        tasks = own if isinstance(own, Mapping) else {"0": own}
        shares[str(client)] = {str(name): np.sort(np.asarray(rows, np.int64)) for name, rows in tasks.items()}
        if not tasks or not all(map(len, tasks.values())):
            raise InputError(f"the client {client} got no samples")
    if not shares:
        raise InputError("there are no clients")
    return shares
