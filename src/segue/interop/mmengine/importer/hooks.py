"""Translates the hooks and the logging back ends."""

from collections.abc import Iterable
from typing import Any

from segue.interop.mmengine.importer.draft import Draft, MMDict, as_list, name_of, unique_key, with_unit

_DEFAULT_HOOKS = {"logger": {"type": "LoggerHook"}, "checkpoint": {"type": "CheckpointHook", "interval": 1}}
_DONE_BY_THE_ENGINE = ("RuntimeInfoHook", "IterTimerHook", "DistSamplerSeedHook", "ParamSchedulerHook")
_WHY_NOT_NEEDED = {
    "CheckInvalidLossHook": "a loss that is not finite always stops the run",
    "NumClassCheckHook": "it only checks the config",
    "EmptyCacheHook": "it does not change the result",
    "SyncBuffersHook": "all processes evaluate with the same buffers",
    "SyncNormHook": "all processes evaluate with the same buffers",
}
_OFF_BY_DEFAULT = tuple(
    f"{prefix}VisualizationHook" for prefix in ("", "Det", "Track", "Grounding", "Seg", "Pose", "Det3D")
)
_GREATER_KEYS = ("acc", "top", "ar@", "auc", "precision", "map", "mdice", "miou")
"""MMEngine takes a metric whose name contains one of these to be better when it is higher."""


def translate(draft: Draft) -> None:
    """Writes what the hooks stand for, such as the config's `checkpoint`, `log` and `average`, and its `loggers`."""
    default_hooks: dict[str, Any] = _DEFAULT_HOOKS | (draft.original.get("default_hooks") or {})
    schedulers_are_off = "param_scheduler" in default_hooks and default_hooks["param_scheduler"] is None
    if schedulers_are_off and draft.original.get("param_scheduler"):
        draft.flag("param_scheduler", "default_hooks.param_scheduler is None, so MMEngine never steps `schedule`")
    for name, config in default_hooks.items():
        if config:
            _translate_hook(draft, f"default_hooks.{name}", config)
    for index, config in enumerate(as_list(draft.original.get("custom_hooks"))):
        _translate_hook(draft, f"custom_hooks.{index}", config)

    visualizer = draft.original.get("visualizer") or {}
    for config in as_list(visualizer.get("vis_backends")):
        _translate_back_end(draft, draft.track("visualizer.vis_backends", config))
    processor = draft.section("log_processor")
    processor.ignore("window_size", "by_epoch", "num_digits", "log_with_hierarchy", "mean_pattern")


def _translate_hook(draft: Draft, path: str, config: dict[str, Any]) -> None:
    hook = draft.track(path, config)
    hook.ignore("priority")
    is_off = hook.name in _OFF_BY_DEFAULT and not config.get("enable") and not config.get("draw")
    if hook.name in _TRANSLATORS:
        _TRANSLATORS[hook.name](draft, hook)
    elif hook.name in _WHY_NOT_NEEDED:
        hook.take_rest()
        draft.note(f"{hook.name} is left out: {_WHY_NOT_NEEDED[hook.name]}.")
    elif hook.name in _DONE_BY_THE_ENGINE or is_off:
        hook.take_rest()
    else:
        draft.flag_unsupported(hook, "Port it to `hooks`, or to a stage if it switches settings")


def _translate_logger(draft: Draft, hook: MMDict) -> None:
    draft.set("log.every", draft.duration(hook.take("interval", 10), by_epoch=False))
    hook.ignore("ignore_last", "interval_exp_name", "log_metric_by_epoch")


def _translate_checkpoint(draft: Draft, hook: MMDict) -> None:
    interval = hook.take("interval", -1)
    keep = hook.take("max_keep_ckpts", -1)
    by_epoch = hook.take("by_epoch", True)
    # The comparison of the flags rules out a hook that counts epochs in a loop without any, where it never fires.
    if interval > 0 and by_epoch <= draft.by_epoch:
        every = draft.duration(interval, by_epoch)
        if keep > 0:
            draft.set("checkpoint", {"every": every, "keep": keep})
        else:
            draft.set("checkpoint", {"keep_every": every})
    # A checkpoint always holds all that a resume needs, and the last is always kept.
    hook.ignore("save_optimizer", "save_param_scheduler", "save_last", "filename_tmpl", "save_begin", "published_keys")
    _translate_save_best(draft, hook)


def _translate_save_best(draft: Draft, hook: MMDict) -> None:
    metrics = as_list(hook.take("save_best"))
    rules = as_list(hook.take("rule"))
    greater_keys = as_list(hook.take("greater_keys", _GREATER_KEYS))
    hook.ignore("less_keys")
    if not metrics:
        return
    metric, *other_metrics = metrics
    if "val" in draft.config["data"]:
        best = {"metric": f"val/{metric}"}
        if metric == "auto":
            draft.set("data.val.metrics.evaluator.auto", True)
        if rules:
            best["mode"] = _mode(metric, rules[0], greater_keys)
        elif metric != "auto":
            best["mode"] = _mode(metric, None, greater_keys)
        draft.set("evaluate.best", best)
    if other_metrics:
        draft.flag("save_best", f"{hook.path}: the best checkpoint follows {metric} alone, not {other_metrics} too")


def _mode(metric: str, rule: str | None, greater_keys: Iterable[str]) -> str:
    """`max` or `min`, by MMEngine's rule if there is one, and otherwise by the metric's name."""
    if rule:
        return "max" if rule == "greater" else "min"
    return "max" if any(key.lower() in metric.lower() for key in greater_keys) else "min"


def _translate_early_stopping(draft: Draft, hook: MMDict) -> None:
    metric = hook.take("monitor")
    hook.ignore("strict", "check_finite")
    early_stopping = {
        "type": "early_stopping",
        "metric": f"val/{metric}",
        "mode": _mode(metric, hook.take("rule"), _GREATER_KEYS),
        "patience": hook.take("patience", 5),
        "min_delta": hook.take("min_delta", 0.1),
    }
    name = unique_key("stop", draft.config.get("hooks", {}))
    draft.set(f"hooks.{name}", early_stopping)


def _translate_ema(draft: Draft, hook: MMDict) -> None:
    ema_type = name_of(hook.take("ema_type", "ExponentialMovingAverage"))
    interval = hook.items.get("interval", 1)  # It stays in the hook, since an adapter needs it too.
    average = {"start": _ema_start(draft, hook), "buffers": hook.take("update_buffers", False)}
    if interval > 1:
        average["every"] = draft.duration(interval, by_epoch=False)
    if not hook.take("evaluate_on_ema", True):
        draft.set("evaluate.weights", "live")
    elif hook.items.get("evaluate_on_origin"):
        draft.note("Training scores the averaged weights; `segue eval --weights live` scores the others.")
    hook.ignore("strict_load", "device", "evaluate_on_origin")
    if interval > 1 and interval % draft.accumulate:
        draft.flag("EMAHook", f"{hook.path}: an interval of {interval} iterations is no whole number of steps")
    substeps = draft.accumulate if interval == 1 else 1
    draft.set("average", {"method": _ema_method(draft, hook, ema_type, substeps)} | average)


def _ema_start(draft: Draft, hook: MMDict) -> str:
    """The position of the average's first update, which copies the weights."""
    epoch = hook.take("begin_epoch", 0)
    iteration = hook.take("begin_iter", 1)
    if epoch > 1:
        return f"{with_unit(epoch - 1, 'epoch')} + 1 step"
    return draft.duration(max(iteration, 1), by_epoch=False)


def _ema_method(draft: Draft, hook: MMDict, ema_type: str, substeps: int) -> dict[str, Any]:
    """The average's `method`, of which one update stands for `substeps` of MMEngine's."""
    if ema_type.rpartition(".")[2] == "ExponentialMovingAverage":
        hook.ignore("interval")
        decay = (1 - hook.take("momentum", 0.0002)) ** substeps
        return {"type": "ema", "decay": round(decay, 15)}
    arguments: dict[str, Any] = {"substeps": substeps} if substeps > 1 else {}
    arguments["config"] = draft.raw({"type": ema_type, **hook.take_rest()})
    return draft.adapter("Average", hook.scope, **arguments)


def _translate_pipeline_switch(draft: Draft, hook: MMDict) -> None:
    draft.set("data.train.dataset.switch_epoch", hook.take("switch_epoch"))
    draft.set("data.train.dataset.switch_pipeline", draft.raw(hook.take("switch_pipeline")))


def _translate_back_end(draft: Draft, back_end: MMDict) -> None:
    if back_end.name == "LocalVisBackend":  # The run folder has the scores and pictures.
        back_end.take_rest()
        return
    folder = back_end.take("save_dir")
    if back_end.name == "TensorboardVisBackend":
        logger = {"type": "tensorboard", "folder": folder}
    elif back_end.name == "WandbVisBackend":
        options = dict(back_end.take("init_kwargs", {}))
        if folder:
            options["dir"] = folder
        back_end.ignore("commit")
        logger = {"type": "wandb", "project": options.pop("project", None)}
        if options:
            logger["options"] = draft.raw(options)
    elif back_end.name == "MLflowVisBackend":
        logger = {
            "type": "mlflow",
            "experiment": back_end.take("exp_name"),
            "tracking_uri": back_end.take("tracking_uri") or folder,
        }
    else:
        draft.flag_unsupported(back_end, "Write a logger for it")
        return
    draft.set(f"loggers.{logger['type']}", {key: value for key, value in logger.items() if value})


_TRANSLATORS = {
    "LoggerHook": _translate_logger,
    "CheckpointHook": _translate_checkpoint,
    "EarlyStoppingHook": _translate_early_stopping,
    "EMAHook": _translate_ema,
    "PipelineSwitchHook": _translate_pipeline_switch,
}
