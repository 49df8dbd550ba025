"""A whole config: the model, the loops and the runtime here, and the rest by topic."""

import os
from pathlib import Path
from typing import Any

from segue.errors import InputError, describe
from segue.interop.mmengine.importer import data, hooks, optimizer, schedules
from segue.interop.mmengine.importer.draft import Draft, counted, listed


def translate(original: dict[str, Any], gpus: int | None = None, folder: Path = Path()) -> Draft:
    """`folder` is where the result will lie."""
    if "runner" in original or "lr_config" in original or "total_epochs" in original:
        raise InputError("this is a config for MMCV 1.x; move it to MMEngine's format first")
    if missing := [key for key in ("model", "train_dataloader", "optim_wrapper", "train_cfg") if not original.get(key)]:
        raise InputError(f"this config does not train: it has no {' and no '.join(missing)}")
    draft = Draft(original, gpus or 1)
    if modules := listed((original.get("custom_imports") or {}).get("imports")):
        draft.config |= {"imports": modules, "import_paths": [os.path.relpath(Path.cwd(), folder)]}
    topics = {
        "train_cfg": _loop,
        "model": _model,
        "dataloaders": data.translate,
        "optim_wrapper": optimizer.translate,
        "param_scheduler": schedules.translate,
        "hooks": hooks.translate,
        "load_from": _weights,
        "env_cfg": _runtime,
    }
    for name, topic in topics.items():
        try:
            topic(draft)
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise InputError(f"{name} is not written as MMEngine expects: {describe(error)}") from error
    draft.ask_about_leftovers()
    draft.notes.insert(0, _about_the_batch(draft, assumed=gpus is None))
    return draft


def _about_the_batch(draft: Draft, assumed: bool) -> str:
    total = draft.config["data"]["train"]["batch_size"]
    each = total // draft.gpus // draft.accumulate
    passes = f" x {draft.accumulate} accumulated iterations" * (draft.accumulate > 1)
    text = f"A batch is {counted(draft.gpus, 'GPU')} x {each} samples{passes} = {total}."
    if assumed:
        text += " One GPU is assumed; give the number with --gpus."
        base = (draft.original.get("auto_scale_lr") or {}).get("base_batch_size")
        if base and base != each and base % each == 0:
            text += f" auto_scale_lr suggests --gpus {base // each}."
    return text


def _loop(draft: Draft) -> None:
    loop = draft.section("train_cfg")
    draft.accumulate = draft.original["optim_wrapper"].get("accumulative_counts", 1)
    draft.by_epoch = by_epoch = "max_iters" not in loop.items
    loop.skip("by_epoch")
    if (length := loop.take("max_epochs" if by_epoch else "max_iters")) is None:
        raise InputError("train_cfg has neither max_epochs nor max_iters")
    draft.length = int(length)
    draft.set("length", draft.duration(draft.length, by_epoch))
    every, start = loop.take("val_interval", 1 if by_epoch else 1000), loop.take("val_begin", 1)
    later = loop.take("dynamic_intervals", [])
    if draft.original.get("val_dataloader"):
        draft.set("evaluate.every", draft.duration(every, by_epoch))
        if start > 1:
            draft.set("evaluate.start", draft.duration(start, by_epoch))
        if later:  # MMEngine looks one ahead when it picks the interval.
            then = [{"start": max(milestone - 1, 0), "every": interval} for milestone, interval in later]
            draft.set("evaluate.then", [{k: draft.duration(n, by_epoch) for k, n in each.items()} for each in then])
    if loop.name not in ("", "EpochBasedTrainLoop", "IterBasedTrainLoop"):
        draft.refuse(loop, "The standard step is used; another is a `loop` component")


def _model(draft: Draft) -> None:
    model = dict(draft.original["model"])
    if preprocessor := draft.original.get("data_preprocessor"):
        model.setdefault("data_preprocessor", preprocessor)
    draft.set("task", draft.adapter("Model", config=draft.raw(model)))
    if "SyncBN" in repr(model) or "SyncBatchNorm" in repr(model) or draft.original.get("sync_bn"):
        draft.set("runtime.sync_batchnorm", True)
        draft.note("On several processes every BatchNorm is synchronised, not only those of type SyncBN.")


def _weights(draft: Draft) -> None:
    location = draft.original.get("load_from")
    if location:
        source = {"type": "segue.mmengine.read_checkpoint", "location": location}
        draft.set("pretrained", {"source": source, "rename": {"module.": ""}, "may_differ": ["*"]})
    if location and draft.original.get("resume"):
        draft.ask("resume", "resume: an MMEngine run cannot be continued; its weights are loaded, and step 0 is next")


def _runtime(draft: Draft) -> None:
    randomness, environment = draft.section("randomness"), draft.section("env_cfg")
    seed = randomness.take("seed")
    draft.set("seed", seed or 0)
    if seed is None:
        draft.note("There is no seed, so 0 is used.")
    if randomness.take("deterministic"):
        draft.set("runtime.deterministic", True)
    if not environment.take("cudnn_benchmark"):
        draft.set("runtime.cudnn_benchmark", False)
    randomness.skip("diff_rank_seed")  # Each sample and micro-batch has its own seed.
    environment.skip("mp_cfg", "dist_cfg", "resource_limit")
    if compiled := draft.original.get("compile"):
        draft.set("runtime.compile", True)
        draft.part("compile", compiled if isinstance(compiled, dict) else None).skip("target")
    if folder := draft.original.get("work_dir"):
        draft.note(f"For work_dir, give --out to `segue train`, with another folder than {folder}.")
    wrapper = draft.section("model_wrapper_cfg")
    wrapper.skip("find_unused_parameters", "broadcast_buffers", "detect_anomalous_params")
    if wrapper.name not in ("", "MMDistributedDataParallel", "DistributedDataParallel"):
        draft.refuse(wrapper, "See `runtime.strategy`")
    if (strategy := draft.section("strategy")).type:
        draft.refuse(strategy, "See `runtime.strategy`")
    if (runner := str(draft.original.get("runner_type") or "Runner")) != "Runner":
        draft.ask("runner_type", f"runner_type: what {runner} does beyond the standard Runner is not translated")
