"""An OpenMMLab model as a task."""

from typing import Any

import torch
from mmengine import MODELS, MessageHub
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.structures import BaseDataElement
from torch import Tensor

from segue import Context, InputError, Task
from segue.interop.mmengine.adapters.building import restored, scoped
from segue.interop.mmengine.adapters.checkpoints import weights_only


class Model(Task):
    """Builds the model with its data preprocessor, and applies its `init_cfg`.

    `groups` holds the `constructor` and `paramwise_cfg` of an optimizer wrapper whose rules need the built model.
    """

    lockstep = True  # Detection heads average their counts over the processes.

    def __init__(self, config: Any, scope: str | None = None, groups: Any = None) -> None:
        super().__init__()
        self.scope, self.groups = scope, restored(groups)
        with scoped(scope), weights_only():
            model = MODELS.build(restored(config))
            if getattr(type(model), "train_step", None) is not BaseModel.train_step:
                raise InputError(f"{type(model).__name__} does not use BaseModel's train_step; write a task for it")
            model.init_weights()
        self.model = revert_sync_batchnorm(model)  # `runtime.sync_batchnorm` converts them where that can work.
        self.model.train()
        # Segue puts frozen modules in evaluation mode, but a momentum encoder, say, runs in training mode.
        frozen = [each for each in self.model.modules() if {p.requires_grad for p in each.parameters()} == {False}]
        self._frozen_but_training = list({inner for each in frozen for inner in each.modules() if inner.training})

    def loss(self, batch: Any, ctx: Context) -> Tensor:
        if self.training:
            for module in self._frozen_but_training:
                module.training = True
        self._prepare(ctx)
        with scoped(self.scope):
            losses = self.model._run_forward(self.model.data_preprocessor(batch, self.training), mode="loss")
        total, parts = self.model.parse_losses(losses)
        _log({name: value for name, value in parts.items() if name != "loss"}, ctx)
        return total

    def evaluate(self, batch: Any, ctx: Context) -> dict[str, Any]:
        self._prepare(ctx)
        with scoped(self.scope), torch.autocast(ctx.device.type, enabled=False):
            predictions = self.model.val_step(batch)
        if isinstance(predictions[-1], BaseDataElement) and predictions[-1].keys() == ["loss"]:
            _log(self.model.parse_losses(predictions.pop().loss)[1], ctx)
        if isinstance(batch, dict):  # These outputs travel between processes, and no metric reads the images.
            batch = {key: value for key, value in batch.items() if key != "inputs"}
        return {"predictions": predictions, "batch": batch}

    def predict(self, batch: Any) -> Any:
        raise InputError("this model needs its own pipeline; load model.safetensors, and use its package's inferencer")

    def param_groups(self) -> list[dict[str, Any]]:
        if not self.groups:
            return []
        # With a rate and a decay of 1, each group's values are its scales.
        with scoped(self.scope):
            wrapper = build_optim_wrapper(
                self.model, {**self.groups, "optimizer": {"type": "SGD", "lr": 1.0, "weight_decay": 1.0}}
            )
        custom = (self.groups.get("paramwise_cfg") or {}).get("custom_keys", {}).values()
        options = sorted({key for rule in custom for key in rule} - {"lr_mult", "decay_mult", "lr", "weight_decay"})
        groups = []
        for group in wrapper.optimizer.param_groups:
            settings = {"lr_scale": group["lr"], "decay_scale": group["weight_decay"]}
            settings |= {key: group[key] for key in options if key in group}
            name = " ".join(f"{key}={value}" for key, value in settings.items())
            groups.append({"params": group["params"], "name": name, **settings})
        return groups

    def _prepare(self, ctx: Context) -> None:
        """What a Runner would have told the model."""
        if self.model.data_preprocessor.device != ctx.device:
            self.model._set_device(ctx.device)
        epochs = -(-ctx.length // (ctx.clock.steps_per_epoch or ctx.length))
        MessageHub.get_current_instance().update_info_dict(
            {"iter": ctx.step, "epoch": ctx.epoch, "max_iters": ctx.length, "max_epochs": epochs}
        )


def _log(values: dict[str, Tensor], ctx: Context) -> None:
    for name, value in values.items():
        ctx.log(name, value.detach())
