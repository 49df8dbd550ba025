"""Data loaders, samplers and evaluators."""

from typing import Any

from segue.interop.mmengine.importer.draft import Draft, Part


def translate(draft: Draft) -> None:
    loader = draft.section("train_dataloader")
    size = loader.take("batch_size", 1)
    draft.set("data.train", _split(draft, loader, size, draft.gpus * draft.accumulate))
    _order(draft, loader, size)
    if draft.accumulate > 1:
        draft.note("Accumulation starts afresh in each epoch, where MMEngine's runs on into the next.")
    val, test = (
        [draft.original.get(f"{name}_{key}") for key in ("dataloader", "evaluator")] for name in ("val", "test")
    )
    if val[0]:
        _evaluation(draft, "val")
    if test[0] and test != val:
        _evaluation(draft, "test")
        draft.set("data.test.when", "manual")


def _split(draft: Draft, loader: Part, size: int, parts: int) -> dict[str, Any]:
    split: dict[str, Any] = {"batch_size": size * parts} | ({"micro_batch_size": size} if parts > 1 else {})
    if workers := loader.take("num_workers"):
        split["workers"] = workers
    loader.skip("persistent_workers", "pin_memory", "prefetch_factor", "timeout", "disable_subprocess_warning")
    given = loader.take("collate_fn", {"type": "pseudo_collate"})
    collate = draft.part(f"{loader.place}.collate_fn", {"type": given["_object_"]} if "_object_" in given else given)
    known = collate.name in ("pseudo_collate", "default_collate")
    split["collate"] = f"mmengine.dataset.{collate.name if known else 'pseudo_collate'}"
    if not known:
        draft.refuse(collate, "Give the function's import path as `collate`")
    return split | {"dataset": draft.adapter("Dataset", config=draft.raw(loader.items.pop("dataset")))}


def _order(draft: Draft, loader: Part, size: int) -> None:
    sampler, batches = (draft.part(f"{loader.place}.{key}", loader.take(key)) for key in ("sampler", "batch_sampler"))
    shuffle = sampler.take("shuffle", True)
    sampler.skip("round_up", "seed")
    if not shuffle:
        draft.set("data.train.shuffle", False)
    # An endless sampler never gives a short batch.
    if any([loader.take("drop_last"), batches.take("drop_last"), sampler.name == "InfiniteSampler"]):
        draft.set("data.train.drop_last", True)
    plain = sampler.name in ("", "DefaultSampler", "InfiniteSampler")
    if sampler.name == "RepeatAugSampler" and shuffle:
        draft.set("data.train.sampler", {"type": "repeated_augmentation", "times": sampler.take("num_repeats", 3)})
    elif not plain:
        draft.refuse(sampler, "Samples are shuffled; see `data.train.sampler`")
    if batches.name == "AspectRatioBatchSampler" and shuffle and sampler.name != "RepeatAugSampler":
        draft.set("data.train.sampler", {"type": "grouped", "key": "portrait", "size": size})
    elif batches.type:
        draft.refuse(batches, "See `data.train.sampler`")


def _evaluation(draft: Draft, name: str) -> None:
    loader, loop = draft.section(f"{name}_dataloader"), draft.section(f"{name}_cfg")
    split = _split(draft, loader, loader.take("batch_size", 1), draft.gpus)
    if evaluator := draft.original.get(f"{name}_evaluator"):
        split["metrics"] = {"evaluator": draft.adapter("Evaluator", config=draft.raw(evaluator))}
    draft.set(f"data.{name}", split)
    sampler = draft.part(f"{loader.place}.sampler", loader.take("sampler"))
    sampler.skip("shuffle", "round_up", "seed")
    if sampler.name not in ("", "DefaultSampler"):
        draft.refuse(sampler, "Each sample is scored once, in the dataset's order")
    if loader.take("drop_last"):
        draft.note(f"{loader.place} drops its last batch, but every sample is scored here.")
    if loop.take("fp16"):
        draft.note(f"{loop.place} asks for fp16, but evaluation runs in fp32 here.")
    if loop.name not in ("", "ValLoop", "TestLoop"):
        draft.refuse(loop, "The model's val_step feeds the evaluator")
