_base_: _common.yaml
# Built-ins by the import paths that they had in the first release.
imports: [segue.recipes.gan_parts]
task:
  type: segue.tasks.supervised.Classification
  model: {type: segue.models.simple.ConvNet, widths: [4]}
data:
  train:
    dataset: {type: segue.datasets.image_folder.ImageFolder, root: "${env:GOLDEN_DATA}/pictures", cache: true}
    batch_size: 4
    sampler: segue.data.samplers.RepeatedAugmentation
    collate: {_ref_: segue.data.collation.stack}
    batch_transforms: [segue.transforms.geometry.RandomFlip]
  val:
    dataset: {type: segue.datasets.image_folder.ImageFolder, root: "${env:GOLDEN_DATA}/pictures"}
    metrics: {top2: {type: segue.metrics.accuracy.accuracy, top_k: 2}}
loop: segue.engine.step.StandardStep
schedule: {type: segue.optim.schedules.Cosine, warmup: 1}
average: {method: segue.optim.averaging.swa}
gradient_transforms: [{type: segue.optim.clipping.clip_norm, max_norm: 1}]
hooks: {stop: {type: segue.hooks.plateau.EarlyStopping, metric: val/loss}}
