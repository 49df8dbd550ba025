"""One round: pick clients, run the ordinary loop for each on the resident model, and merge what they send."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from segue import dist
from segue._utils import trees
from segue._utils.durations import Clock, Duration, Progress
from segue._utils.files import PARTIAL
from segue._utils.notices import warn
from segue.config.settings import Federation
from segue.data.indexed import IndexedStream
from segue.engine.context import Context
from segue.engine.evaluation import evaluating
from segue.engine.hooks import Hooks
from segue.engine.loop import steps
from segue.engine.meter import NonFinite
from segue.errors import SegueError
from segue.federated.method import Client, FederatedMethod, Message, Reply, Server
from segue.federated.resident import Resident, is_finite
from segue.federated.store import ClientStore, bytes_in
from segue.lifelong.base import LifelongMethod, TaskData
from segue.lifelong.driving import end_task, with_replay
from segue.optim.optimizers import Optimizers


@dataclass(slots=True)
class Assignment:
    """One task of one client."""

    name: str
    seed: int
    open_stream: Callable[[], IndexedStream]
    optimization: Optimizers
    length: Duration
    rounds: int | None


@dataclass
class _Visit:
    """All that a client's round leaves, for every process to take in."""

    steps: int
    trained_on: int
    bytes_down: int
    failure: str | None = None
    reply: Reply | None = None
    state: dict[str, Any] | None = None
    meter: dict[str, Any] | None = None


class _ClientContext(Context):
    """Its steps are the client's own on this task. Its progress, which schedules follow, is the stage's."""

    def __init__(self, outer: Context, assignment: Assignment, clock: Clock, step: int) -> None:
        super().__init__(outer.stage, assignment.seed, clock, outer.task, assignment.optimization, outer.runtime)
        self._outer, self.step = outer, step
        for name in ("out", "run", "classes", "timer", "loss_weights"):
            setattr(self, name, getattr(outer, name))

    @property
    def progress(self) -> Progress:
        return self._outer.progress


class Round:
    """The step function of a federation."""

    def __init__(
        self,
        ctx: Context,
        settings: Federation,
        clients: dict[str, list[Assignment]],
        method: FederatedMethod,
        lifelong: LifelongMethod | None,
        resident: Resident,
        server: Server,
        client_step: Callable[[Context], None],
    ) -> None:
        self.settings, self.clients, self.names = settings, clients, list(clients)
        self.method, self.lifelong, self.client_step = method, lifelong, client_step
        self.resident, self.server = resident, server
        self.keeps_all_weights = method.personal
        self.most_steps: int | None = None
        scratch = f"clients-rank{dist.rank()}{PARTIAL}"
        self.store = ClientStore(settings.memory_mb * 2**20, lambda: ctx.out / scratch, ctx.device)
        self.rounds, self.positions = np.zeros((2, len(clients)), np.int64)
        """Each client's own rounds, and its steps on its current task."""
        self.totals = {"bytes_up": 0, "bytes_down": 0, "left_out": 0}
        self.first_memory = lifelong.state_dict() if lifelong else {}
        """What an earlier stage left for every client."""

    def __call__(self, ctx: Context) -> None:
        ctx.reseed("clients")
        count = self.settings.clients_per_round or len(self.names)
        picked = np.sort(np.random.choice(len(self.names), count, replace=False))
        present = picked[np.random.rand(count) >= self.settings.dropout].tolist()
        self._start = self.resident.get()
        self.server.weights = {key: self._start[key] for key in self.resident.shared}
        self._tally = dict.fromkeys(self.totals, 0) | {"clients": 0}
        replies = self._replies(ctx, present)
        self.method.merge(self.server, replies)
        for _ in replies:  # A method that needs none of them still has its clients train.
            pass
        self.resident.put(self._start | self.server.weights)
        for name, amount in self._tally.items():
            if dist.rank() == 0 and (amount or name != "left_out"):
                ctx.log(name, amount, count=name == "clients")
        self.totals = {name: total + self._tally[name] for name, total in self.totals.items()}
        if ctx.step + 1 == ctx.length and self.totals["left_out"] and not self.rounds.any():
            raise SegueError(f"{ctx.stage}: every client was left out of every round, so nothing was trained")

    def task_index(self, client: int, rounds: int) -> int:
        """The task that a client trains on after so many rounds of its own."""
        tasks = self.clients[self.names[client]]
        for index, task in enumerate(tasks[:-1]):
            if (rounds := rounds - (task.rounds or 0)) < 0:
                return index
        return len(tasks) - 1

    def _replies(self, ctx: Context, present: list[int]) -> Iterator[Reply]:
        """Each process takes one client of a wave. All then take in every result, in the clients' order."""
        for first in range(0, len(present), dist.size()):
            wave, rank, several = present[first : first + dist.size()], dist.rank(), dist.size() > 1
            with dist.alone():
                own = self._visit(ctx, wave[rank]) if rank < len(wave) else None
            for client, visit in zip(wave, dist.all_gather(own), strict=False):
                assert visit is not None
                if reply := self._take_in(ctx, client, trees.to_device(visit, ctx.device) if several else visit):
                    yield reply

    def _take_in(self, ctx: Context, client: int, visit: _Visit) -> Reply | None:
        before = self.task_index(client, self.rounds[client])
        self.rounds[client] += visit.reply is not None  # A failed round must not end a task unremembered.
        stays = self.task_index(client, self.rounds[client]) == before
        self.positions[client] = (self.positions[client] + visit.steps) * stays
        self._tally["bytes_down"] += visit.bytes_down
        ctx.batch.total += visit.trained_on
        if visit.reply is None:
            warn(f"client {self.names[client]} is left out of round {ctx.step + 1}: {visit.failure}")
            self._tally["left_out"] += 1
            return None
        self._tally["clients"] += 1
        self._tally["bytes_up"] += bytes_in(visit.reply.message)
        self.store.put(self.names[client], visit.state or {})
        ctx.meter.absorb(visit.meter or {})
        return visit.reply

    def _visit(self, outer: Context, number: int) -> _Visit:
        name, rounds, position = self.names[number], int(self.rounds[number]), int(self.positions[number])
        index, saved = self.task_index(number, rounds), self.store.get(name)
        assignment = self.clients[name][index]
        with closing(assignment.open_stream()) as stream:
            length = Clock(0, stream.steps_per_epoch).steps(assignment.length)
            clock = Clock(position + min(length, self.most_steps or length), stream.steps_per_epoch)
            ctx, ends = _ClientContext(outer, assignment, clock, position), self.task_index(number, rounds + 1) > index
            memory, data = saved.get("memory", {}), TaskData(stream)
            starts = not rounds or self.task_index(number, rounds - 1) < index
            client = Client(name, len(data), index, starts, ends, memory, self.resident, ctx, data)
            message = self._hand_over(client, saved)
            visit = _Visit(length, 0, bytes_in(message))
            batches = stream.batches(position, clock.total)
            batches = with_replay(batches, self.lifelong, stream.pipeline) if self.lifelong else batches
            try:
                for _ in steps(ctx, batches, self.client_step, _NO_HOOKS):
                    visit.trained_on += ctx.batch.total
                    ctx.log_skipped(ctx.batch)
                ctx.meter.settle()
            except NonFinite as error:
                visit.failure = error.what
            except ValueError as error:
                if client.samples > 1 or "more than 1 value per channel" not in str(error):
                    raise
                visit.failure = "BatchNorm cannot train on its one sample"
            outer.batch.parts = outer.batch.parts or ctx.batch.parts
            self._wind_up(client, stream, visit)
        _forget(ctx.optimization)
        return visit

    def _hand_over(self, client: Client, saved: dict[str, Any]) -> Message:
        ctx = client.ctx
        self.resident.put(self._start | saved.get("weights", {}))
        _forget(ctx.optimization)
        ctx.optimization.load_state_dict(saved.get("optimizers", {}), moments_only=True)
        ctx.extra_losses = [lambda batch, ctx: self.method.loss(client)]
        if self.lifelong:
            self.lifelong.load_state_dict(saved.get("lifelong", self.first_memory))
            ctx.extra_losses.append(self.lifelong.loss)
        ctx.reseed("receive")
        message = self.method.send(self.server, client)
        self.method.receive(client, message)
        return message

    def _wind_up(self, client: Client, stream: IndexedStream, visit: _Visit) -> None:
        """A method's `reply` is called even after a failure, since it may have something to undo."""
        ctx = client.ctx
        ctx.reseed("reply")
        with evaluating(ctx.task), ctx.meter.muted(True):
            message = self.method.reply(client)
        if not visit.failure and not (self.resident.local_is_finite() and is_finite(trees.tensors(message))):
            visit.failure = "its update is non-finite"
        if visit.failure:
            return
        if self.lifelong and client.ends_task:
            end_task(self.lifelong, ctx, stream)
        state = {
            "weights": self.resident.get(None if self.keeps_all_weights else self.resident.local),
            "memory": client.memory,
            "optimizers": self.settings.keep_optimizer and ctx.optimization.state_dict(),
            "lifelong": self.lifelong and (client.ends_task or client.task_index) and self.lifelong.state_dict(),
        }
        visit.state = {part: content for part, content in state.items() if content}
        visit.reply, visit.meter = Reply(client.name, client.samples, message), ctx.meter.state_dict()

    def _kinds(self) -> list[Any]:
        """If an accepted change alters these, the server starts afresh."""
        return [type(self.method).__name__, type(self.server.optimizer).__name__, self.resident.shared]

    def state_dict(self) -> dict[str, Any]:
        optimizer = self.server.optimizer and self.server.optimizer.state_dict()["state"]
        counters = {"rounds": self.rounds, "positions": self.positions, "totals": self.totals}
        own = {"server": self.server.state, "optimizer": optimizer, "first_memory": self.first_memory}
        return {"kinds": self._kinds(), "names": self.names, "clients": self.store.state_dict(), **counters, **own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """By name, so that accepted changes may add or remove clients."""
        saved = {name: number for number, name in enumerate(state["names"])}
        for number, name in enumerate(self.names):
            for counter in ("rounds", "positions"):
                getattr(self, counter)[number] = state[counter][saved[name]] if name in saved else 0
        self.totals, self.server.state, self.first_memory = state["totals"], state["server"], state["first_memory"]
        self.store.load_state_dict(state["clients"])
        if state["kinds"] != self._kinds():
            self.server.state = {}
        elif self.server.optimizer:
            groups = self.server.optimizer.state_dict()["param_groups"]
            self.server.optimizer.load_state_dict({"state": state["optimizer"] or {}, "param_groups": groups})


_NO_HOOKS = Hooks({})


def _forget(optimization: Optimizers) -> None:
    optimization.clear_gradients()
    for optimizer in optimization.named.values():
        optimizer.state.clear()
