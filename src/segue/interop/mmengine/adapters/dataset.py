"""An OpenMMLab dataset with its pipeline."""

from functools import cached_property
from typing import Any

from mmengine import DATASETS
from mmengine.dataset import Compose
from torch.utils import data

from segue.interop.mmengine.adapters.building import restored, scoped


class Dataset(data.Dataset[Any]):
    """From the epoch `switch_epoch` on, counted from 0, `switch_pipeline` takes the place of the dataset's own."""

    def __init__(
        self, config: Any, scope: str | None = None, switch_epoch: int | None = None, switch_pipeline: Any = None
    ) -> None:
        self.scope, self.switch_epoch = scope, switch_epoch
        with scoped(scope):
            self.dataset = DATASETS.build(restored(config))
            if hasattr(self.dataset, "full_init"):
                self.dataset.full_init()
            self._pipelines = getattr(self.dataset, "pipeline", None), Compose(restored(switch_pipeline))
        self.metainfo = getattr(self.dataset, "metainfo", {})
        self.classes = [str(name) for name in self.metainfo.get("classes") or ()] or None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        with scoped(self.scope):  # Some transforms build others as they go.
            return self.dataset[index]

    def set_epoch(self, epoch: int) -> None:
        if self.switch_epoch is not None:
            self.dataset.pipeline = self._pipelines[epoch >= self.switch_epoch]

    @cached_property
    def portrait(self) -> list[bool]:
        """The column by which the `grouped` sampler keeps images of one orientation together."""
        return [info["width"] < info["height"] for info in map(self.dataset.get_data_info, range(len(self)))]
