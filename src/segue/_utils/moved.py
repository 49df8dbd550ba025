"""Keeps the import paths that built-ins had in a release working, since a stored config may name one.

`import segue.tasks.supervised` gives a stand-in module with the names from where they live now.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "datasets.arrays": ["parts.datasets.arrays"],
    "datasets.clip_folder": ["jobs.vision.datasets.clip_folder"],
    "datasets.combined": ["parts.datasets.combined"],
    "datasets.image_folder": ["jobs.vision.datasets.image_folder"],
    "datasets.image_masks": ["jobs.vision.datasets.image_masks"],
    "datasets.images": ["jobs.vision.images"],
    "datasets.reid": ["jobs.vision.reid.datasets"],
    "datasets.shapes": ["jobs.vision.datasets.shapes"],
    "datasets.small_images": ["jobs.vision.datasets.small_images"],
    "datasets.text": ["jobs.language.text"],
    "durations": ["_utils.durations"],
    "flow.datasets": ["jobs.flow.datasets"],
    "flow.files": ["jobs.flow.files"],
    "flow.generated": ["jobs.flow.generated"],
    "flow.network": ["jobs.flow.network"],
    "flow.task": ["jobs.flow.task"],
    "flow.transforms": ["jobs.flow.transforms"],
    "hooks.plateau": ["parts.hooks.early_stopping", "parts.schedules.plateau"],
    "hooks.profiler": ["parts.hooks.profiler"],
    "lifelong.ewc": ["lifelong.methods.ewc"],
    "lifelong.icarl": ["lifelong.methods.icarl"],
    "lifelong.mas": ["lifelong.methods.mas"],
    "lifelong.replay": ["lifelong.methods.replay"],
    "loggers.console": ["run.console"],
    "loggers.trackers": ["parts.trackers"],
    "metrics.accuracy": ["parts.accuracy"],
    "metrics.iou": ["jobs.vision.segmentation.iou"],
    "metrics.ranking": ["jobs.vision.reid.ranking"],
    "mmengine.checkpoints": ["interop.mmengine.adapters.checkpoints"],
    "mmengine.dataset": ["interop.mmengine.adapters.dataset"],
    "mmengine.evaluator": ["interop.mmengine.adapters.evaluator"],
    "mmengine.model": ["interop.mmengine.adapters.model"],
    "mmengine.optimization": ["interop.mmengine.adapters.optimization"],
    "models.backbones": ["jobs.vision.models.backbones"],
    "models.causal_lm": ["jobs.language.causal_lm"],
    "models.composed": ["jobs.vision.models.composed"],
    "models.decoders": ["jobs.vision.models.decoders"],
    "models.heads": ["jobs.vision.models.heads"],
    "models.simple": ["parts.models"],
    "optim.averaging": ["parts.averages"],
    "optim.clipping": ["parts.clipping"],
    "optim.fixed_step": ["parts.schedules.fixed_step"],
    "optim.initializers": ["parts.initializers"],
    "optim.schedules": ["parts.schedules.curves", "parts.schedules.one_cycle", "optim.schedule"],
    "predictors.results": ["parts.predictors", "jobs.vision.segmentation.predictor", "jobs.language.predictor"],
    "radiance.cameras": ["jobs.radiance.cameras"],
    "radiance.datasets": ["jobs.radiance.datasets"],
    "radiance.field": ["jobs.radiance.field"],
    "radiance.geometry": ["jobs.radiance.geometry"],
    "radiance.rendering": ["jobs.radiance.rendering"],
    "radiance.task": ["jobs.radiance.task"],
    "registry": ["config.registry"],
    "tasks.language_model": ["jobs.language.task"],
    "tasks.reid": ["jobs.vision.reid.task"],
    "tasks.segmentation": ["jobs.vision.segmentation.task"],
    "tasks.supervised": ["parts.supervised", "parts.classification"],
    "transforms.colour": ["jobs.vision.transforms.colour"],
    "transforms.fields": ["parts.transforms"],
    "transforms.geometry": ["jobs.vision.transforms.geometry"],
    "transforms.mixing": ["jobs.vision.transforms.mixing"],
    "use.predictor": ["tools.predict.predictor"],
    "visualizers.drawing": ["parts.visualizers", "jobs.vision.segmentation.visualizer"],
}
"""Each released module, with the modules that now hold its contents."""

_NEW_HOMES = {f"segue.{old}": [f"segue.{new}" for new in homes] for old, homes in _MOVED.items()}
_OLD_HOMES = {new: old for old, homes in _NEW_HOMES.items() for new in homes}
_OLD_PACKAGES = {old.rpartition(".")[0] for old in _NEW_HOMES}


def released_module_name(module: str) -> str:
    """The name under which a module's contents were released. Stage identities hold it, so it can never change."""
    return _OLD_HOMES.get(module, module)


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _NEW_HOMES or name in _OLD_PACKAGES:
            return ModuleSpec(name, self, is_package=name in _OLD_PACKAGES)
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in _NEW_HOMES.get(module.__name__, ()):
            for name, value in vars(import_module(home)).items():
                if not name.startswith("_"):
                    setattr(module, name, value)


def install() -> None:
    """The finder comes last, so Python asks it only for modules that do not exist."""
    sys.meta_path.append(_MovedModules())
