"""Components that the processes of test_distributed import by name."""

import json
import os
from pathlib import Path

import parts
import torch

import segue


class Branching(parts.Net):
    """Some samples use a layer, and none uses another."""

    def __init__(self):
        super().__init__()
        self.rare, self.unused = torch.nn.Linear(4, 3), torch.nn.Linear(1, 1)

    def forward(self, x):
        chosen = x[:, :1] > 1
        return super().forward(x) + (self.rare(x) * chosen if chosen.any() else 0)


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(1))

    def forward(self, scores, labels):
        return torch.nn.functional.cross_entropy(scores * self.scale, labels)


class Unbiased(parts.Net):
    def __init__(self):
        super().__init__(norm=True)
        self.backbone[0][1].bias = None  # As `bias=False` leaves it, where torch has that.


class Cores:
    def on_stage_end(self, ctx):
        Path(f"cores-{segue.dist.rank()}").write_text(
            json.dumps([torch.get_num_threads(), list(os.sched_getaffinity(0))])
        )
