"""OpenMMLab's parts as Segue components. The configs that `segue import` writes name them by import path."""

from segue.mmengine.checkpoints import read_checkpoint
from segue.mmengine.dataset import Dataset
from segue.mmengine.evaluator import Evaluator
from segue.mmengine.model import Model
from segue.mmengine.optimization import Average, Schedulers, optimizer

__all__ = ["Average", "Dataset", "Evaluator", "Model", "Schedulers", "optimizer", "read_checkpoint"]
