"""OpenMMLab's parts as Segue components. The configs that `segue import` writes name them by import path."""

from segue.interop.mmengine.adapters.checkpoints import read_checkpoint
from segue.interop.mmengine.adapters.dataset import Dataset
from segue.interop.mmengine.adapters.evaluator import Evaluator
from segue.interop.mmengine.adapters.model import Model
from segue.interop.mmengine.adapters.optimization import Average, Schedulers, optimizer

__all__ = ["Average", "Dataset", "Evaluator", "Model", "Schedulers", "optimizer", "read_checkpoint"]
