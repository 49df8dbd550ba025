"""The task, its metrics, its pictures and its predictor."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import torch
from PIL import Image
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

import segue
from segue.jobs.flow.datasets import read_pair
from segue.jobs.flow.files import flo_bytes, pfm_bytes
from segue.jobs.flow.network import resize_flow


class Flow(segue.Task):
    """An end-point loss on the known pixels of every flow that the model gives, with `decay` for earlier ones.

    The model takes two images from -1 to 1, and returns a flow or a list of them, each in the pixels of its own size.
    """

    predictor = "flow"

    def __init__(self, model: nn.Module, decay: Annotated[float, Field(ge=0, le=1)] = 0.6) -> None:
        super().__init__()
        self.model, self.decay = model, decay

    def count(self, batch: Any) -> Tensor:
        return batch[2].sum()

    def loss(self, batch: Any, ctx: segue.Context) -> Tensor:
        images, truth, known = batch
        flows = self.flows(images)
        weights = [self.decay**age for age in reversed(range(len(flows)))]
        # The constant keeps the gradient finite where a flow is exactly right.
        errors = [((flow - truth).square().sum(1) + 1e-8).sqrt()[known].sum() for flow in flows]
        return sum(w * error for w, error in zip(weights, errors, strict=True)) / (
            sum(weights) * known.sum().clamp(min=1)
        )

    def evaluate(self, batch: Any, ctx: segue.Context) -> tuple[Tensor, ...]:
        return self.predict(batch[0]), *batch[1:]

    def predict(self, batch: Tensor) -> Tensor:
        return self.flows(batch)[-1]

    def flows(self, images: Tensor) -> list[Tensor]:
        """Each at the images' own size, whatever that is."""
        size, least = images.shape[2:], 128 if type(self.model).__name__ == "RAFT" else 8
        spare = [max(-side % 8, least - side) for side in size]
        padded = functional.pad(2 * images - 1, (0, spare[1], 0, spare[0]), mode="replicate")
        found = self.model(padded[:, :3], padded[:, 3:])
        found = [found] if isinstance(found, Tensor) else found
        return [resize_flow(flow.float(), padded.shape[2:])[:, :, : size[0], : size[1]] for flow in found]

    def default_metrics(self) -> dict[str, Any]:
        return {"epe": EndPointError(), "outliers": Outliers()}

    def default_visualizers(self) -> dict[str, Any]:
        return {"flow": draw}


class EndPointError:
    """The mean over the pairs of each one's mean distance from the true flow, where that is known."""

    higher_is_better = False

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.total = self.count = 0.0

    def update(self, flow: Tensor, truth: Tensor, known: Tensor) -> None:
        for errors, mask in zip((flow - truth).norm(dim=1), known, strict=True):
            if mask.any():
                self.total, self.count = self.total + errors[mask].mean().item(), self.count + 1

    def compute(self) -> float:
        return self.total / self.count if self.count else float("nan")


class Outliers(EndPointError):
    """KITTI's rate: the share of all known pixels that are off by more than 3 pixels and 5% of the true flow."""

    def update(self, flow: Tensor, truth: Tensor, known: Tensor) -> None:
        wrong = (flow - truth).norm(dim=1) > (0.05 * truth.norm(dim=1)).clamp(min=3)
        self.total, self.count = self.total + int(wrong[known].sum()), self.count + int(known.sum())


def colour_wheel(flows: Tensor) -> Tensor:
    """Hue for the direction and saturation for the length, on one scale for all."""
    from torchvision.utils import flow_to_image

    return flow_to_image(flows.float().nan_to_num(0, 0, 0).cpu())


def draw(batch: Any, outputs: tuple[Tensor, ...], ctx: segue.Context) -> Tensor:
    """For up to four pairs: the first image, the true flow, black where unknown, and the predicted flow."""
    rows = []
    for images, flow, truth, known in list(zip(batch[0], *outputs, strict=True))[:4]:
        true, predicted = colour_wheel(torch.stack([truth, flow])) / 255
        rows.append(torch.cat([images[:3].cpu(), true * known.cpu(), predicted], 2))
    return torch.cat(rows, 1)


def between_frames(run: Any, sources: list[Any]) -> Iterator[dict[str, Any]]:
    """From each image to the next: a `.flo` file, or for a disparity model a `.pfm` file, and a picture."""
    if len(sources) < 2:
        raise segue.InputError("flow is between images, so name two or more")
    for first, second in pairwise(sources):
        try:
            images = read_pair(first, second)
        except OSError as error:
            raise segue.InputError(f"cannot read {first} and {second}: {error}") from error
        with torch.no_grad():
            flow = run.task.predict(run.preprocessing.batch(images[None].to(run.device)))[0].cpu()
        stem, stereo = first.stem if isinstance(first, Path) else "flow", getattr(run.model, "disparity", False)
        content, suffix = (pfm_bytes(-flow[0]), "pfm") if stereo else (flo_bytes(flow), "flo")
        picture = Image.fromarray(colour_wheel(flow).permute(1, 2, 0).numpy())
        found = {"file": str(first), "flow": run.keep(content, f"{stem}.{suffix}") if run.out else flow}
        yield found | {"picture": run.keep(picture, f"{stem}-flow.png"), "mean_length": flow.norm(dim=0).mean().item()}
