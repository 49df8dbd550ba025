"""Translates the optimizer wrapper: the optimizer, its parameter groups, clipping and precision."""

import glob
from typing import Any

from segue.interop.mmengine.importer.draft import Draft, MMDict, name_of, unique_key

_IN_TORCH = ("SGD", "Adam", "AdamW", "Adamax", "Adadelta", "Adagrad", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
_LAYER_DECAY = ("LearningRateDecayOptimWrapperConstructor", "LearningRateDecayOptimizerConstructor")
_NORM_LAYERS = ("type:_BatchNorm", "type:_InstanceNorm", "type:GroupNorm", "type:LayerNorm")

Rule = dict[str, Any]
"""An entry of a Segue config's `param_groups`."""


def translate(draft: Draft) -> None:
    """Writes the config's `optimizer`, `param_groups`, `gradient_transforms` and `runtime.precision`."""
    wrapper = draft.section("optim_wrapper")
    wrapper.ignore("accumulative_counts")  # It is already in `draft.accumulate`.
    if "optimizer" not in wrapper.items:
        names = ", ".join(wrapper.take_rest())
        draft.flag("optim_wrapper", f"optim_wrapper has several optimizers ({names}); see `optimizers` and `phases`")
        return
    _translate_optimizer(draft, draft.child(wrapper, "optimizer"))
    _translate_groups(draft, wrapper)
    _translate_clipping(draft, draft.child(wrapper, "clip_grad"))
    if wrapper.name == "AmpOptimWrapper":
        _translate_precision(draft, wrapper)
    elif wrapper.name not in ("", "OptimWrapper"):
        draft.flag_unsupported(wrapper, "See `runtime.precision` and `runtime.strategy`")


def _translate_optimizer(draft: Draft, optimizer: MMDict) -> None:
    options = optimizer.take_rest()
    auto_scale = draft.section("auto_scale_lr")
    base_batch_size = auto_scale.take("base_batch_size")
    if auto_scale.take("enable"):
        ratio = draft.config["data"]["train"]["batch_size"] / draft.accumulate / base_batch_size
        options["lr"] *= ratio
        draft.note(f"auto_scale_lr has multiplied the rate by {ratio:g}.")
    if _is_from_torch(optimizer):
        draft.set("optimizer", {"type": optimizer.name.lower(), **options})
    else:
        lr = options.pop("lr")
        adapter = draft.adapter("optimizer", optimizer.scope, name=optimizer.type, lr=lr, options=draft.raw(options))
        draft.set("optimizer", adapter)


def _is_from_torch(optimizer: MMDict) -> bool:
    """Whether the optimizer is torch's own, and not another package's of the same name."""
    if optimizer.name not in _IN_TORCH:
        return False
    first_part = optimizer.type.partition(".")[0]
    return first_part in (optimizer.name, "torch", "mmengine")


def _translate_precision(draft: Draft, wrapper: MMDict) -> None:
    dtype = str(wrapper.take("dtype"))
    draft.set("runtime.precision", "bf16" if "bfloat16" in dtype else "fp16")
    loss_scale = wrapper.take("loss_scale", "dynamic")
    if loss_scale != "dynamic":
        draft.note(f"The loss scale adapts by itself, in place of loss_scale={loss_scale!r}.")


def _translate_clipping(draft: Draft, clip: MMDict) -> None:
    clip.ignore("error_if_nonfinite", "foreach")  # A step that is not finite is always noticed.
    if clip.name == "value":
        draft.set("gradient_transforms", [{"type": "clip_value", "max_value": clip.take("clip_value")}])
    elif clip.items:
        transform = {"type": "clip_norm", "max_norm": clip.take("max_norm")}
        norm_type = float(clip.take("norm_type", 2))
        if norm_type != 2:
            transform["norm_type"] = norm_type
        draft.set("gradient_transforms", [transform])


def _translate_groups(draft: Draft, wrapper: MMDict) -> None:
    constructor = name_of(wrapper.take("constructor", "DefaultOptimWrapperConstructor"))
    name = constructor.rpartition(".")[2]
    if name == "DefaultOptimWrapperConstructor":
        rules = _rules(draft, draft.child(wrapper, "paramwise_cfg"))
        if rules:
            draft.set("param_groups", {label: rule | {"optional": True} for label, rule in rules.items()})
        return
    draft.set("task.groups", draft.raw({"constructor": constructor, "paramwise_cfg": wrapper.take("paramwise_cfg")}))
    if name not in _LAYER_DECAY:
        draft.flag(name, f"{constructor} is run by `task.groups`, which keeps only its groups' rates and decays")


def _rules(draft: Draft, paramwise: MMDict) -> dict[str, Rule]:
    """The rules by name, from the lowest precedence to the highest, since the last rule that matches wins."""
    paramwise.ignore("bypass_duplicate")  # A shared parameter is always in one group.
    rules = _multiplier_rules(paramwise, has_deformable_convolutions="DCN" in repr(draft.original["model"]))
    custom_keys = paramwise.take("custom_keys", {})
    # MMEngine applies the longest key that matches, and of equally long ones the first in the alphabet.
    keys = sorted(sorted(custom_keys, reverse=True), key=len)
    for index, key in enumerate(keys):
        rule = _custom_rule(key, custom_keys[key], stronger_keys=keys[index + 1 :])
        rules[unique_key(key, rules)] = rule
    if ignored := paramwise.take_rest():
        draft.note(f"MMEngine ignores {', '.join(ignored)} in this paramwise_cfg, and so does Segue.")
    return rules


def _multiplier_rules(paramwise: MMDict, has_deformable_convolutions: bool) -> dict[str, Rule]:
    """The rules for settings such as `bias_lr_mult`."""
    not_offset = " and not *conv_offset*" if has_deformable_convolutions else ""
    not_norm = "".join(f" and not {layer}" for layer in _NORM_LAYERS)
    multipliers = (
        ("flat_decay_mult", "decay_scale", [f"kind:vector{not_offset}"]),
        ("dwconv_decay_mult", "decay_scale", ["type:Conv2d and kind:depthwise"]),
        ("bias_decay_mult", "decay_scale", [f"*.bias{not_offset}"]),
        ("norm_decay_mult", "decay_scale", list(_NORM_LAYERS)),
        ("bias_lr_mult", "lr_scale", [f"*.bias{not_offset}{not_norm}"]),
        ("dcn_offset_lr_mult", "lr_scale", ["*conv_offset*"]),
    )
    rules = {}
    for key, setting, patterns in multipliers:
        scale = paramwise.take(key)
        if scale is not None:
            rules[key.removesuffix("_mult")] = {"match": patterns, setting: scale}
    return rules


def _custom_rule(key: str, settings: dict[str, Any], stronger_keys: list[str]) -> Rule:
    """The rule for one of `custom_keys`."""
    options = dict(settings)
    lr_mult = options.pop("lr_mult", 1)
    decay_mult = options.pop("decay_mult", 1)
    exclusions = ""
    if options:  # Segue adds up the options of all the rules that match, but MMEngine applies one key alone.
        exclusions = "".join(f" and not {_patterns_for(stronger)[0]}" for stronger in stronger_keys)
    rule: Rule = {
        "match": [pattern + exclusions for pattern in _patterns_for(key)],
        "lr_scale": 1 if "lr" in options else lr_mult,
        "decay_scale": 1 if "weight_decay" in options else decay_mult,
    }
    if options:
        rule["options"] = options
    return rule


def _patterns_for(key: str) -> list[str]:
    """The patterns that match the parameters whose name contains the key."""
    escaped = glob.escape(key)
    patterns = [f"model.*{escaped}*"]
    if key.startswith("."):  # MMEngine puts a dot before the names of the parameters that the model holds directly.
        patterns.append(f"model{escaped}* and not model.*.*")
    return patterns
