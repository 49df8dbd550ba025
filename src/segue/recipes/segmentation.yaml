# A U-Net on generated shapes. For your own data, use the dataset `image_masks`.
task:
  type: segmentation
  model:
    type: composed
    backbone: {type: convnet, widths: [16, 32, 64], depth: 2}
    decoder: unet
    head: {type: segmentation, channels: 16}
data:
  train:
    dataset: {type: shapes, split: train, samples: 2000}
    batch_size: 16
    batch_transforms: [random_flip, {type: random_crop, padding: 4}]
  val:
    dataset: {type: shapes, split: test, samples: 200}
optimizer: {type: adamw, lr: 1e-2}
schedule: {type: cosine, warmup: 10%}
length: 4 epochs
evaluate: {every: 1 epoch, best: val/miou}
