"""Translates the data loaders, with their samplers and evaluators."""

from typing import Any

from segue.interop.mmengine.importer.draft import Draft, MMDict


def translate(draft: Draft) -> None:
    """Writes the config's `data`."""
    loader = draft.section("train_dataloader")
    micro_batch_size = loader.take("batch_size", 1)
    draft.set("data.train", _split(draft, loader, micro_batch_size, micro_batches=draft.gpus * draft.accumulate))
    _translate_train_order(draft, loader, micro_batch_size)
    if draft.accumulate > 1:
        draft.note("Accumulation starts afresh in each epoch, where MMEngine's runs on into the next.")
    original = draft.original
    if original.get("val_dataloader"):
        _translate_evaluation(draft, "val")
    if original.get("test_dataloader") and _loader_and_evaluator(draft, "test") != _loader_and_evaluator(draft, "val"):
        _translate_evaluation(draft, "test")
        draft.set("data.test.when", "manual")


def _loader_and_evaluator(draft: Draft, name: str) -> tuple[object, object]:
    return draft.original.get(f"{name}_dataloader"), draft.original.get(f"{name}_evaluator")


def _split(draft: Draft, loader: MMDict, micro_batch_size: int, micro_batches: int) -> dict[str, Any]:
    """The settings that every split has. MMEngine's batch is what one GPU takes in one iteration."""
    split: dict[str, Any] = {"batch_size": micro_batch_size * micro_batches}
    if micro_batches > 1:
        split["micro_batch_size"] = micro_batch_size
    if workers := loader.take("num_workers"):
        split["workers"] = workers
    loader.ignore("persistent_workers", "pin_memory", "prefetch_factor", "timeout", "disable_subprocess_warning")
    split["collate"] = _collate(draft, loader)
    split["dataset"] = draft.adapter("Dataset", config=draft.raw(loader.items.pop("dataset")))
    return split


def _collate(draft: Draft, loader: MMDict) -> str:
    """The import path of the loader's collate function."""
    config = loader.take("collate_fn", {"type": "pseudo_collate"})
    if "_object_" in config:
        config = {"type": config["_object_"]}
    collate = draft.track(f"{loader.path}.collate_fn", config)
    if collate.name in ("pseudo_collate", "default_collate"):
        return f"mmengine.dataset.{collate.name}"
    draft.flag_unsupported(collate, "Give the function's import path as `collate`")
    return "mmengine.dataset.pseudo_collate"


def _translate_train_order(draft: Draft, loader: MMDict, micro_batch_size: int) -> None:
    sampler = draft.child(loader, "sampler")
    batch_sampler = draft.child(loader, "batch_sampler")
    shuffle = sampler.take("shuffle", True)
    sampler.ignore("round_up", "seed")
    if not shuffle:
        draft.set("data.train.shuffle", False)

    loader_drops_last = loader.take("drop_last")
    batch_sampler_drops_last = batch_sampler.take("drop_last")
    is_endless = sampler.name == "InfiniteSampler"  # An endless sampler never gives a short batch.
    if loader_drops_last or batch_sampler_drops_last or is_endless:
        draft.set("data.train.drop_last", True)

    repeats_samples = sampler.name == "RepeatAugSampler"
    if repeats_samples and shuffle:
        draft.set("data.train.sampler", {"type": "repeated_augmentation", "times": sampler.take("num_repeats", 3)})
    elif sampler.name not in ("", "DefaultSampler", "InfiniteSampler"):
        draft.flag_unsupported(sampler, "Samples are shuffled; see `data.train.sampler`")

    if batch_sampler.name == "AspectRatioBatchSampler" and shuffle and not repeats_samples:
        draft.set("data.train.sampler", {"type": "grouped", "key": "portrait", "size": micro_batch_size})
    elif batch_sampler.type:
        draft.flag_unsupported(batch_sampler, "See `data.train.sampler`")


def _translate_evaluation(draft: Draft, name: str) -> None:
    loader = draft.section(f"{name}_dataloader")
    loop = draft.section(f"{name}_cfg")
    split = _split(draft, loader, loader.take("batch_size", 1), micro_batches=draft.gpus)
    if evaluator := draft.original.get(f"{name}_evaluator"):
        split["metrics"] = {"evaluator": draft.adapter("Evaluator", config=draft.raw(evaluator))}
    draft.set(f"data.{name}", split)

    sampler = draft.child(loader, "sampler")
    sampler.ignore("shuffle", "round_up", "seed")
    if sampler.name not in ("", "DefaultSampler"):
        draft.flag_unsupported(sampler, "Each sample is scored once, in the dataset's order")
    if loader.take("drop_last"):
        draft.note(f"{loader.path} drops its last batch, but every sample is scored here.")
    if loop.take("fp16"):
        draft.note(f"{loop.path} asks for fp16, but evaluation runs in fp32 here.")
    if loop.name not in ("", "ValLoop", "TestLoop"):
        draft.flag_unsupported(loop, "The model's val_step feeds the evaluator")
