"""An OpenMMLab evaluator as a metric."""

from typing import Any
from unittest.mock import patch

from mmengine import EVALUATOR, evaluator
from mmengine.hooks import CheckpointHook
from torch.utils.data import Subset

from segue.interop.mmengine.adapters.building import restored, scoped


class Evaluator:
    """An OpenMMLab evaluator as a metric. Its scores keep their names, as in `val/accuracy/top1`.

    Args:
        scored_dataset: The split's dataset, which Segue passes.
        config: The MMEngine config of a metric, a list of metrics or an evaluator, under `_raw_`.
        scope: The package whose registries hold the types, such as `mmpretrain`.
        auto: Whether to give the first score under the name `auto` too, as MMEngine's `save_best="auto"` follows it.

    Example:
        data:
          val:
            metrics:
              evaluator:
                type: segue.mmengine.Evaluator
                scope: mmpretrain
                config: {_raw_: {type: Accuracy, topk: [1, 5]}}
    """

    names_itself = True

    def __init__(self, scored_dataset: Any, config: Any, scope: str | None = None, auto: bool = False) -> None:
        self.scope = scope
        self.auto = auto
        self.dataset_size = len(scored_dataset)
        self.samples_seen = 0
        self.higher_is_better: dict[str, bool | None] = {"*": True}
        config = restored(config)
        with scoped(scope):
            if isinstance(config, dict) and "metrics" in config:
                self.evaluator = EVALUATOR.build({"type": "Evaluator", **config})
            else:
                self.evaluator = evaluator.Evaluator(config)
        dataset = scored_dataset.dataset if isinstance(scored_dataset, Subset) else scored_dataset
        if hasattr(dataset, "metainfo"):
            self.evaluator.dataset_meta = dataset.metainfo

    def reset(self) -> None:
        """Forgets the samples that the evaluator has processed."""
        self.samples_seen = 0
        for metric in self.evaluator.metrics:
            metric.results.clear()

    def update(self, predictions: list[Any], batch: Any) -> None:
        """Has the evaluator process a batch.

        Args:
            predictions: The model's data samples, one for each sample of the batch.
            batch: The batch, without its images.
        """
        self.samples_seen += len(predictions)
        self.evaluator.process(data_samples=predictions, data_batch=batch)

    def compute(self) -> dict[str, Any]:
        """The scores by name. Their directions in `higher_is_better` are known from here on."""
        try:
            # Each process has seen every sample, so there is nothing to collect.
            with scoped(self.scope), patch("mmengine.dist.utils.is_distributed", return_value=False):
                scores = self.evaluator.evaluate(self.samples_seen)
        except (AssertionError, KeyError) as error:
            if self.samples_seen < self.dataset_size:
                raise ValueError("this evaluator needs the whole split") from error
            raise
        self.higher_is_better |= {name: _higher_is_better(name) for name in scores}
        if self.auto and scores:
            first_name = next(iter(scores))
            scores["auto"] = scores[first_name]
            self.higher_is_better["auto"] = _higher_is_better(first_name)
        return scores


def _higher_is_better(score_name: str) -> bool | None:
    """The direction that MMEngine infers from a score's name, or None if it infers none."""
    name = score_name.lower()
    if any(key.lower() in name for key in CheckpointHook._default_greater_keys):
        return True
    if "loss" in name:
        return False
    return None
