"""An OpenMMLab evaluator as a metric."""

from typing import Any
from unittest.mock import patch

from mmengine import EVALUATOR, evaluator
from mmengine.hooks import CheckpointHook
from torch.utils.data import Subset

from segue.interop.mmengine.adapters.building import restored, scoped


class Evaluator:
    """Its scores keep their names, as in `val/accuracy/top1`. With `auto`, the first is also given as `auto`."""

    names_itself = True

    def __init__(self, scored_dataset: Any, config: Any, scope: str | None = None, auto: bool = False) -> None:
        self.scope, self.auto, self.size, self.seen = scope, auto, len(scored_dataset), 0
        self.higher_is_better: dict[str, bool | None] = {"*": True}
        config = restored(config)
        with scoped(scope):
            wrapped = isinstance(config, dict) and "metrics" in config
            self.evaluator = (
                EVALUATOR.build({"type": "Evaluator", **config}) if wrapped else evaluator.Evaluator(config)
            )
        dataset = scored_dataset.dataset if isinstance(scored_dataset, Subset) else scored_dataset
        if hasattr(dataset, "metainfo"):
            self.evaluator.dataset_meta = dataset.metainfo

    def reset(self) -> None:
        self.seen = 0
        for metric in self.evaluator.metrics:
            metric.results.clear()

    def update(self, predictions: list[Any], batch: Any) -> None:
        self.seen += len(predictions)
        self.evaluator.process(data_samples=predictions, data_batch=batch)

    def compute(self) -> dict[str, Any]:
        try:
            # Each process has seen every sample, so there is nothing to collect.
            with scoped(self.scope), patch("mmengine.dist.utils.is_distributed", return_value=False):
                scores = self.evaluator.evaluate(self.seen)
        except (AssertionError, KeyError) as error:
            if self.seen < self.size:
                raise ValueError("this evaluator needs the whole split") from error
            raise
        self.higher_is_better |= {name: _rises(name) for name in scores}
        if self.auto and scores:
            first = next(iter(scores))
            scores["auto"], self.higher_is_better["auto"] = scores[first], _rises(first)
        return scores


def _rises(name: str) -> bool | None:
    if any(part.lower() in name.lower() for part in CheckpointHook._default_greater_keys):
        return True
    return False if "loss" in name.lower() else None
