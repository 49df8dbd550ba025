# Which way a generated shape moves. For your own data, use the dataset `clip_folder`.
task:
  type: video_classification
  model:
    type: composed
    backbone: {type: convnet, widths: [8, 16, 32]}
    head: classification
data:
  train: {dataset: {type: moving_shapes, split: train}, batch_size: 16}
  val: {dataset: {type: moving_shapes, split: test, samples: 200}}
optimizer: {type: adamw, lr: 1e-2}
schedule: {type: cosine, warmup: 10%}
length: 3 epochs
evaluate: {every: 1 epoch}
