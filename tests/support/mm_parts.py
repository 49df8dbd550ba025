"""A tiny OpenMMLab project."""

import torch
from mmengine import DATASETS, METRICS, MODELS
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from torch import nn


@MODELS.register_module()
class Tiny(BaseModel):
    def __init__(self, widths, activation=nn.Tanh, **options):
        super().__init__(**options)
        assert isinstance(widths, tuple)
        self.gain = nn.Parameter(torch.ones(1))
        self.body = nn.Sequential(nn.Linear(*widths), nn.LayerNorm(widths[1]), activation())
        self.head = nn.Linear(widths[1], 2)

    def forward(self, inputs, labels, mode):
        scores = self.head(self.body(inputs)) * self.gain
        if mode == "loss":
            return {"loss_ce": nn.functional.cross_entropy(scores, labels), "spread": scores.std()}
        return [{"right": bool(guess == label)} for guess, label in zip(scores.argmax(1), labels, strict=True)]


@DATASETS.register_module()
class Points:
    metainfo = {"classes": ("left", "right")}

    def __init__(self, size):
        self.points = torch.randn(size, 3, generator=torch.Generator().manual_seed(size))
        self.pipeline = dict

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.pipeline({"inputs": self.points[index], "labels": int(self.points[index, 0] > 0)})

    def get_data_info(self, index):
        return {"width": 2, "height": 1 + 2 * (index % 3 == 0)}


@METRICS.register_module()
class Share(BaseMetric):
    default_prefix = "points"

    def process(self, data_batch, data_samples):
        self.results += [each["right"] for each in data_samples]

    def compute_metrics(self, results):
        assert self.dataset_meta["classes"] == ("left", "right")
        return {"acc": sum(results) / len(results), "count": len(results)}
