"""The optimizer wrapper: the optimizer, its parameter groups, clipping and precision."""

import glob
from typing import Any

from segue.interop.mmengine.importer.draft import Draft, Part, unique

_IN_TORCH = ("SGD", "Adam", "AdamW", "Adamax", "Adadelta", "Adagrad", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
_LAYER_DECAY = ("LearningRateDecayOptimWrapperConstructor", "LearningRateDecayOptimizerConstructor")
_NORMS = ("type:_BatchNorm", "type:_InstanceNorm", "type:GroupNorm", "type:LayerNorm")


def translate(draft: Draft) -> None:
    wrapper = draft.section("optim_wrapper")
    wrapper.skip("accumulative_counts")
    if "optimizer" not in wrapper.items:
        names = ", ".join(wrapper.rest())
        draft.ask("optim_wrapper", f"optim_wrapper has several optimizers ({names}); see `optimizers` and `phases`")
        return
    _optimizer(draft, draft.part("optim_wrapper.optimizer", wrapper.take("optimizer")))
    _groups(draft, wrapper)
    _clipping(draft, draft.part("optim_wrapper.clip_grad", wrapper.take("clip_grad")))
    if wrapper.name == "AmpOptimWrapper":
        draft.set("runtime.precision", "bf16" if "bfloat16" in str(wrapper.take("dtype")) else "fp16")
        if (scale := wrapper.take("loss_scale", "dynamic")) != "dynamic":
            draft.note(f"The loss scale adapts by itself, in place of loss_scale={scale!r}.")
    elif wrapper.name not in ("", "OptimWrapper"):
        draft.refuse(wrapper, "See `runtime.precision` and `runtime.strategy`")


def _optimizer(draft: Draft, optimizer: Part) -> None:
    options, scaling = optimizer.rest(), draft.section("auto_scale_lr")
    base, enabled = scaling.take("base_batch_size"), scaling.take("enable")
    if enabled:
        ratio = draft.config["data"]["train"]["batch_size"] / draft.accumulate / base
        options["lr"] *= ratio
        draft.note(f"auto_scale_lr has multiplied the rate by {ratio:g}.")
    if optimizer.name in _IN_TORCH and optimizer.type.partition(".")[0] in (optimizer.name, "torch", "mmengine"):
        draft.set("optimizer", {"type": optimizer.name.lower(), **options})
    else:
        lr = options.pop("lr")
        arguments = {"name": optimizer.type, "lr": lr, "options": draft.raw(options)}
        draft.set("optimizer", draft.adapter("optimizer", optimizer.scope, **arguments))


def _clipping(draft: Draft, clip: Part) -> None:
    clip.skip("error_if_nonfinite", "foreach")  # A step that is not finite is always noticed.
    if clip.name == "value":
        draft.set("gradient_transforms", [{"type": "clip_value", "max_value": clip.take("clip_value")}])
    elif clip.items:
        transform = {"type": "clip_norm", "max_norm": clip.take("max_norm")}
        if (order := float(clip.take("norm_type", 2))) != 2:
            transform["norm_type"] = order
        draft.set("gradient_transforms", [transform])


def _groups(draft: Draft, wrapper: Part) -> None:
    constructor, paramwise = (
        wrapper.take("constructor", "DefaultOptimWrapperConstructor"),
        wrapper.take("paramwise_cfg"),
    )
    constructor = constructor["_object_"] if isinstance(constructor, dict) else constructor
    name = constructor.rpartition(".")[2]
    if name == "DefaultOptimWrapperConstructor":
        if rules := _rules(draft, draft.part("optim_wrapper.paramwise_cfg", paramwise)):
            draft.set("param_groups", {label: rule | {"optional": True} for label, rule in rules.items()})
        return
    draft.set("task.groups", draft.raw({"constructor": constructor, "paramwise_cfg": paramwise}))
    if name not in _LAYER_DECAY:
        draft.ask(name, f"{constructor} is run by `task.groups`, which keeps only its groups' rates and decays")


def _rules(draft: Draft, paramwise: Part) -> dict[str, dict[str, Any]]:
    """From the lowest precedence to the highest, since the last rule that matches wins."""
    paramwise.skip("bypass_duplicate")  # A shared parameter is always in one group.
    no_offset = " and not *conv_offset*" * ("DCN" in repr(draft.original["model"]))
    no_norm = "".join(f" and not {each}" for each in _NORMS)
    rules: dict[str, dict[str, Any]] = {}
    for key, setting, match in (
        ("flat_decay_mult", "decay_scale", [f"kind:vector{no_offset}"]),
        ("dwconv_decay_mult", "decay_scale", ["type:Conv2d and kind:depthwise"]),
        ("bias_decay_mult", "decay_scale", [f"*.bias{no_offset}"]),
        ("norm_decay_mult", "decay_scale", list(_NORMS)),
        ("bias_lr_mult", "lr_scale", [f"*.bias{no_offset}{no_norm}"]),
        ("dcn_offset_lr_mult", "lr_scale", ["*conv_offset*"]),
    ):
        if (scale := paramwise.take(key)) is not None:
            rules[key.removesuffix("_mult")] = {"match": match, setting: scale}
    custom = paramwise.take("custom_keys", {})
    keys = sorted(sorted(custom, reverse=True), key=len)
    for index, key in enumerate(keys):
        options = dict(custom[key])
        scales = options.pop("lr_mult", 1), options.pop("decay_mult", 1)
        # Options add up over the rules, but MMEngine applies one key alone.
        unless = "".join(f" and not {_containing(later)[0]}" for later in keys[index + 1 :]) if options else ""
        rules[unique(key, rules)] = {
            "match": [pattern + unless for pattern in _containing(key)],
            "lr_scale": 1 if "lr" in options else scales[0],
            "decay_scale": 1 if "weight_decay" in options else scales[1],
        } | ({"options": options} if options else {})
    if ignored := paramwise.rest():
        draft.note(f"MMEngine ignores {', '.join(ignored)} in this paramwise_cfg, and so does Segue.")
    return rules


def _containing(key: str) -> list[str]:
    """MMEngine puts a dot before the names of the model's own parameters."""
    own = [f"model{glob.escape(key)}* and not model.*.*"] if key.startswith(".") else []
    return [f"model.*{glob.escape(key)}*", *own]
