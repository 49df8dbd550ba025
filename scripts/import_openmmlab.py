"""Import every config that mmpretrain and mmdet carry, and compare each distinct schedule with MMEngine's own.

make .venv/installed-openmmlab
python scripts/import_openmmlab.py [--every N]
"""

import argparse
import math
import runpy
import sys
import tempfile
import warnings
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from mmengine import DefaultScope
from mmengine.hooks import ParamSchedulerHook
from mmengine.optim import OptimWrapper
from mmengine.runner import EpochBasedTrainLoop, Runner

from segue import InputError, Progress
from segue._utils.durations import Clock
from segue.config.building import Builder
from segue.config.loading import load
from segue.interop.mmengine.importer.reading import read
from segue.interop.mmengine.importer.translation import translate
from segue.interop.mmengine.importer.writing import to_yaml

TOLERANCE = 1e-6
GROUP_SCALES = (1.0, 0.1)


def configs():
    for package in ("mmpretrain", "mmdet"):
        found = Path(find_spec(package).origin).parent.glob(".mim/configs/**/*.py")
        yield from sorted(path for path in found if "_base_" not in path.parts and path.name != "__init__.py")


def register_mmdets_schedulers():
    """Their package imports MMCV's compiled operators, which `mmcv-lite` lacks, so their one file is run alone."""
    from mmdet.registry import PARAM_SCHEDULERS

    if not PARAM_SCHEDULERS.module_dict:
        PARAM_SCHEDULERS._imported = True
        runpy.run_path(str(Path(find_spec("mmdet").origin).parent / "engine/schedulers/quadratic_warmup.py"))


def settings_of(draft):
    """As Segue reads and checks the written file, once its questions are settled."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.yaml")
        path.write_text(to_yaml(draft, "a config"), encoding="utf-8")
        return load(path, ["unsettled=null", "imports=[]"]).stages[0].settings


def their_values(original, bases, per_epoch, iterations):
    """Each group's settings in each iteration, from the Runner's own way to build schedulers and to step them."""
    groups = [{"params": [torch.zeros(1, requires_grad=True)], **each} for each in bases]
    wrapper = OptimWrapper(torch.optim.SGD(groups))
    runner = SimpleNamespace(
        _train_loop=object.__new__(EpochBasedTrainLoop),
        max_epochs=iterations // per_epoch,
        max_iters=iterations,
        train_dataloader=range(per_epoch),
        logger=SimpleNamespace(debug=len),
    )
    hook = ParamSchedulerHook()
    with DefaultScope.overwrite_default_scope(original.get("default_scope")):
        runner.param_schedulers = Runner._build_param_scheduler(runner, original["param_scheduler"] or [], wrapper)
    for iteration in range(iterations):
        yield wrapper.optimizer.param_groups
        hook.after_train_iter(runner, iteration)
        if (iteration + 1) % per_epoch == 0:
            hook.after_train_epoch(runner)


def schedule_error(original, draft, settings, per_epoch=None):
    """The largest difference as a share of the base value, at every step, or at every 97th past the 5,000th."""
    # Epochs are long enough for a warm-up that counts iterations to end.
    per_epoch = per_epoch or (max(7, math.ceil(6000 / draft.length)) if draft.by_epoch else 10**9)
    clock = Clock(Clock(0, per_epoch).steps(settings.length), per_epoch)
    optimizer = original["optim_wrapper"]["optimizer"]
    base = {"lr": optimizer["lr"], "momentum": 0.9, "weight_decay": optimizer.get("weight_decay") or 0.01}
    bases = [{key: value * scale for key, value in base.items()} for scale in GROUP_SCALES]
    specs = {"lr": settings.schedule} | {key: getattr(settings.schedules, key) for key in ("momentum", "weight_decay")}
    schedules = {key: Builder(0, lambda seed: None).build(spec) or (lambda at: 1) for key, spec in specs.items()}
    worst, count = 0.0, draft.accumulate
    with warnings.catch_warnings(action="ignore"):
        for iteration, groups in enumerate(their_values(original, bases, per_epoch * count, clock.total * count)):
            step = iteration // count
            if (iteration + 1) % count == 0 and (step < 5000 or step % 97 == 0 or step == clock.total - 1):
                for group, values in zip(groups, bases, strict=True):
                    for key, value in values.items():
                        ours = value * schedules[key](Progress(step, clock, value))
                        worst = max(worst, abs(ours - group[key]) / base[key])
    return worst


def survey(paths):
    register_mmdets_schedulers()
    counts, questions, faults, errors = Counter(), Counter(), [], {}
    for path in paths:
        try:
            original = read(path)
        except InputError:
            counts["MMEngine cannot load"] += 1
            continue
        try:
            draft = translate(original)
            settings = settings_of(draft)
            if settings.task.arguments["config"].value != draft.config["task"]["config"]["_raw_"]:
                faults.append(f"{path}: the model is not read back as it was written")
            counts["need settling" if draft.unsettled else "need nothing"] += 1
            questions.update(draft.unsettled.keys())
            rate = original["optim_wrapper"]["optimizer"]["lr"]
            key = repr((original["param_scheduler"], draft.length, draft.by_epoch, draft.accumulate, rate))
            if not draft.unsettled and key not in errors:
                errors[key] = schedule_error(original, draft, settings)
                counts["distinct schedules"] += 1
                counts["of them replayed"] += "Schedulers" in repr(draft.config.get("schedule"))
                if not errors[key] <= TOLERANCE:
                    faults.append(f"{path}: the schedule is off by {errors[key]:.1e}")
        except Exception as error:
            if "does not train" in str(error):
                counts["do not train"] += 1
            elif "MMCV 1.x" in str(error):
                counts["for MMCV 1.x"] += 1
            else:
                faults.append(f"{path}: {type(error).__name__}: {error}")
    return counts, questions, faults, max(errors.values(), default=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth config")
    paths = list(configs())[:: parser.parse_args().every]
    counts, questions, faults, worst = survey(paths)
    share = counts["need nothing"] / (counts["need nothing"] + counts["need settling"])
    print(f"{len(paths)} configs:", ", ".join(f"{count} {what}" for what, count in counts.items()))
    print(f"{share:.1%} of those that train need nothing settled. The largest schedule error is {worst:.1e}.")
    print("Unsettled:", ", ".join(f"{name} ({count})" for name, count in questions.most_common()))
    print(*faults, sep="\n")
    sys.exit(bool(faults) or share < 0.9)


if __name__ == "__main__":
    main()
