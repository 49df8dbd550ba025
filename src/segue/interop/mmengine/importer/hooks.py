"""Hooks and logging back ends."""

from typing import Any

from segue.interop.mmengine.importer.draft import Draft, Part, counted, listed, unique

_DEFAULTS = {"logger": {"type": "LoggerHook"}, "checkpoint": {"type": "CheckpointHook", "interval": 1}}
_BUILT_IN = ("RuntimeInfoHook", "IterTimerHook", "DistSamplerSeedHook", "ParamSchedulerHook")
_NEEDLESS = {
    "CheckInvalidLossHook": "a loss that is not finite always stops the run",
    "NumClassCheckHook": "it only checks the config",
    "EmptyCacheHook": "it does not change the result",
    "SyncBuffersHook": "all processes evaluate with the same buffers",
    "SyncNormHook": "all processes evaluate with the same buffers",
}
_RISING = ("acc", "top", "ar@", "auc", "precision", "map", "mdice", "miou")


def translate(draft: Draft) -> None:
    defaults: dict[str, Any] = _DEFAULTS | (draft.original.get("default_hooks") or {})
    if defaults.get("param_scheduler", True) is None and draft.original.get("param_scheduler"):
        draft.ask("param_scheduler", "default_hooks.param_scheduler is None, so MMEngine never steps `schedule`")
    places = {f"default_hooks.{name}": hook for name, hook in defaults.items() if hook}
    places |= {f"custom_hooks.{n}": hook for n, hook in enumerate(listed(draft.original.get("custom_hooks")))}
    for place, given in places.items():
        hook = draft.part(place, given)
        hook.skip("priority")
        unused = hook.name.endswith("VisualizationHook") and not (given.get("enable") or given.get("draw"))
        if hook.name in _TRANSLATED:
            _TRANSLATED[hook.name](draft, hook)
        elif hook.name in _BUILT_IN or hook.name in _NEEDLESS or (unused and _is_off_by_default(hook)):
            hook.rest()
            if hook.name in _NEEDLESS:
                draft.note(f"{hook.name} is left out: {_NEEDLESS[hook.name]}.")
        else:
            draft.refuse(hook, "Port it to `hooks`, or to a stage if it switches settings")
    for given in listed((draft.original.get("visualizer") or {}).get("vis_backends")):
        _back_end(draft, draft.part("visualizer.vis_backends", given))
    processor = draft.section("log_processor")
    processor.skip("window_size", "by_epoch", "num_digits", "log_with_hierarchy", "mean_pattern")


def _is_off_by_default(hook: Part) -> bool:
    return hook.name.removesuffix("VisualizationHook") in ("", "Det", "Track", "Grounding", "Seg", "Pose", "Det3D")


def _logger(draft: Draft, hook: Part) -> None:
    draft.set("log.every", draft.duration(hook.take("interval", 10), by_epoch=False))
    hook.skip("ignore_last", "interval_exp_name", "log_metric_by_epoch")


def _checkpoint(draft: Draft, hook: Part) -> None:
    interval, keep, by_epoch = hook.take("interval", -1), hook.take("max_keep_ckpts", -1), hook.take("by_epoch", True)
    if interval > 0 and by_epoch <= draft.by_epoch:
        every = draft.duration(interval, by_epoch)
        draft.set("checkpoint", {"every": every, "keep": keep} if keep > 0 else {"keep_every": every})
    # A checkpoint always holds all that a resume needs, and the last is always kept.
    hook.skip("save_optimizer", "save_param_scheduler", "save_last", "filename_tmpl", "save_begin", "published_keys")
    metrics, rules = listed(hook.take("save_best")), listed(hook.take("rule"))
    rising = listed(hook.take("greater_keys", _RISING))
    hook.skip("less_keys")
    if metrics and "val" in draft.config["data"]:
        best = {"metric": f"val/{metrics[0]}"}
        if metrics[0] == "auto":
            draft.set("data.val.metrics.evaluator.auto", True)
        if rules or metrics[0] != "auto":
            best["mode"] = _mode(metrics[0], rules[0] if rules else None, rising)
        draft.set("evaluate.best", best)
    if metrics[1:]:
        draft.ask("save_best", f"{hook.place}: the best checkpoint follows {metrics[0]} alone, not {metrics[1:]} too")


def _mode(metric: str, rule: str | None, rising: Any) -> str:
    return "max" if (rule == "greater" if rule else any(key.lower() in metric.lower() for key in rising)) else "min"


def _early_stopping(draft: Draft, hook: Part) -> None:
    metric = hook.take("monitor")
    hook.skip("strict", "check_finite")
    stop = {
        "type": "early_stopping",
        "metric": f"val/{metric}",
        "mode": _mode(metric, hook.take("rule"), _RISING),
        "patience": hook.take("patience", 5),
        "min_delta": hook.take("min_delta", 0.1),
    }
    draft.set(f"hooks.{unique('stop', draft.config.get('hooks', {}))}", stop)


def _ema(draft: Draft, hook: Part) -> None:
    kind, interval = hook.take("ema_type", "ExponentialMovingAverage"), hook.items.get("interval", 1)
    kind = kind["_object_"] if isinstance(kind, dict) else kind
    epoch, iteration = hook.take("begin_epoch", 0), hook.take("begin_iter", 1)
    # The first of its updates is a copy.
    start = f"{counted(epoch - 1, 'epoch')} + 1 step" if epoch > 1 else draft.duration(max(iteration, 1), False)
    average = {"start": start, "buffers": hook.take("update_buffers", False)}
    if interval > 1:
        average["every"] = draft.duration(interval, False)
    if not hook.take("evaluate_on_ema", True):
        draft.set("evaluate.weights", "live")
    elif hook.items.get("evaluate_on_origin"):
        draft.note("Training scores the averaged weights; `segue eval --weights live` scores the others.")
    hook.skip("strict_load", "device", "evaluate_on_origin")
    substeps = draft.accumulate if interval == 1 else 1
    if interval > 1 and interval % draft.accumulate:
        draft.ask("EMAHook", f"{hook.place}: an interval of {interval} iterations is no whole number of steps")
    if kind.rpartition(".")[2] == "ExponentialMovingAverage":
        hook.skip("interval")
        method = {"type": "ema", "decay": round((1 - hook.take("momentum", 0.0002)) ** substeps, 15)}
    else:
        extras = {"substeps": substeps} if substeps > 1 else {}
        method = draft.adapter("Average", hook.scope, **extras, config=draft.raw({"type": kind, **hook.rest()}))
    draft.set("average", {"method": method} | average)


def _pipeline_switch(draft: Draft, hook: Part) -> None:
    draft.set("data.train.dataset.switch_epoch", hook.take("switch_epoch"))
    draft.set("data.train.dataset.switch_pipeline", draft.raw(hook.take("switch_pipeline")))


def _back_end(draft: Draft, back_end: Part) -> None:
    if back_end.name == "LocalVisBackend":  # The run folder has the scores and pictures.
        back_end.rest()
        return
    folder = back_end.take("save_dir")
    if back_end.name == "TensorboardVisBackend":
        logger = {"type": "tensorboard", "folder": folder}
    elif back_end.name == "WandbVisBackend":
        options = dict(back_end.take("init_kwargs", {})) | ({"dir": folder} if folder else {})
        back_end.skip("commit")
        logger = {"type": "wandb", "project": options.pop("project", None), "options": options and draft.raw(options)}
    elif back_end.name == "MLflowVisBackend":
        logger = {"type": "mlflow", "experiment": back_end.take("exp_name")}
        logger["tracking_uri"] = back_end.take("tracking_uri") or folder
    else:
        draft.refuse(back_end, "Write a logger for it")
        return
    draft.set(f"loggers.{logger['type']}", {key: value for key, value in logger.items() if value})


_TRANSLATED = {
    "LoggerHook": _logger,
    "CheckpointHook": _checkpoint,
    "EarlyStoppingHook": _early_stopping,
    "EMAHook": _ema,
    "PipelineSwitchHook": _pipeline_switch,
}
