"""Scoring each client on each of its tasks, with the global model and with its own."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from statistics import fmean
from typing import Any

from segue import dist
from segue.engine.context import Context
from segue.engine.evaluation import Evaluator
from segue.federated.rounds import Round

Tests = dict[str, dict[str, Callable[[], Evaluator]]]
"""By client and task."""
_Entry = tuple[str, int, str, str, float]
"""Model, client, task, metric and score."""


class ClientScores:
    """Stands in for one split's evaluator. `global` is the server's weights with whatever stays local at the client."""

    def __init__(self, name: str, tests: Tests, rounds: Round, local: bool) -> None:
        self.name, self.tests, self.rounds = name, tests, rounds
        self.models = ["global"] * bool(rounds.resident.shared) + ["local"] * (local or not rounds.resident.shared)
        self.main = self.models[-1] if rounds.method.personal else self.models[0]
        self.metrics: dict[str, Any] = {}
        self.input: dict[str, Any] | None = None
        self.limit: int | None = None
        self.history: dict[str, dict[str, float]] = {"first": {}, "before": {}, "best": {}}
        """The untrained model's scores, the last ones before each task began, and the best ones since."""
        rounds.keeps_all_weights |= local

    def rehearse(self, ctx: Context) -> dict[str, bool | None]:
        with dist.alone(), closing((evaluator := next(iter(next(iter(self.tests.values())).values()))()).stream):
            found = {key.partition("/")[2]: direction for key, direction in evaluator.rehearse(ctx).items()}
        self.input, self._rising = evaluator.input, {metric for metric, direction in found.items() if direction}
        if self._has_sequences():
            found |= {f"forgetting/{metric}": False for metric in self._rising}
            found |= {f"forward_transfer/{metric}": True for metric in self._rising}
        return {
            f"{prefix}/{key}": value
            for model in self.models
            for prefix in self._prefixes(model)
            for key, value in found.items()
        }

    def on_step_start(self, ctx: Context) -> None:
        if ctx.step == 0 and self._has_sequences():
            self.history["first"] = {
                f"{self.rounds.names[client]}/{task}/{metric}": score
                for _, client, task, metric, score in self._score(ctx, ["global"])
            }

    def run(self, ctx: Context) -> dict[str, Any]:
        found: dict[str, list[float]] = {}
        for model, client, task, metric, score in self._score(ctx, self.models):
            place = "/".join(part.replace("/", "_") for part in (self.rounds.names[client], task))
            found[f"{self.name}/{model}/clients/{place}/{metric}"] = [score]
            for key, value in [(metric, score), *self._over_time(model, client, task, metric, score)]:
                for prefix in self._prefixes(model):
                    found.setdefault(f"{prefix}/{key}", []).append(value)
        ordered = sorted(found.items(), key=lambda entry: ("/clients/" in entry[0], entry[0].count("/")))
        return {key: fmean([each for each in values if not math.isnan(each)] or [math.nan]) for key, values in ordered}

    def tables(self) -> dict[str, Any]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return self.history

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = state

    def _prefixes(self, model: str) -> list[str]:
        return [self.name] if model == self.main else [f"{self.name}/{model}"]

    def _has_sequences(self) -> bool:
        return any(len(tasks) > 1 for tasks in self.tests.values())

    def _over_time(self, model: str, client: int, task: str, metric: str, score: float) -> Iterator[tuple[str, float]]:
        names = [each.name for each in self.rounds.clients[self.rounds.names[client]]]
        if task not in names or len(names) == 1 or metric not in self._rising or math.isnan(score):
            return
        done, (first, before, best) = int(self.rounds.rounds[client]), self.history.values()
        reached, index = self.rounds.task_index(client, done - 1) if done else -1, names.index(task)
        key = f"{self.rounds.names[client]}/{task}/{metric}"
        if index > reached:
            before[f"{model}/{key}"] = score
            return
        seen = f"{model}/{key}" in best
        best[f"{model}/{key}"] = max(best.get(f"{model}/{key}", score), score)
        if index < reached and seen:
            yield f"forgetting/{metric}", best[f"{model}/{key}"] - score
        if index and f"{model}/{key}" in before and key in first:
            yield f"forward_transfer/{metric}", before[f"{model}/{key}"] - first[key]

    def _score(self, ctx: Context, models: list[str]) -> list[_Entry]:
        """The clients are shared among the processes."""
        resident, found = self.rounds.resident, list[_Entry]()
        numbers = [number for number, name in enumerate(self.rounds.names) if name in self.tests]
        servers, own = resident.get(), numbers[dist.rank() :: dist.size()]
        try:
            with dist.alone():
                for client in own:
                    weights = self.rounds.store.get(self.rounds.names[client]).get("weights", {})
                    for model in models:
                        if ctx.step and not self.rounds.rounds[client] and (model == "local" or resident.local):
                            continue  # It has no weights of its own yet.
                        keys = weights if model == "local" else weights.keys() & resident.local
                        resident.put(servers | {key: weights[key] for key in keys})
                        found += self._score_client(ctx, model, client)
        finally:
            resident.put(servers)
        return sorted((entry for each in dist.all_gather(found) for entry in each), key=lambda entry: entry[1])

    def _score_client(self, ctx: Context, model: str, client: int) -> Iterator[_Entry]:
        name = self.rounds.names[client]
        indices = {each.name: index for index, each in enumerate(self.rounds.clients[name])}
        reached = self.rounds.task_index(client, max(int(self.rounds.rounds[client]) - 1, 0))
        for task, make in self.tests[name].items():
            evaluator = make()
            evaluator.limit = self.limit
            as_client = self.rounds.method.scoring(min(indices.get(task, reached), reached))
            with closing(evaluator.stream), as_client if model == "local" else nullcontext():
                scores = evaluator.run(ctx)
            for key, score in scores.items():
                if isinstance(score, int | float):
                    yield model, client, task, key.partition("/")[2], score
