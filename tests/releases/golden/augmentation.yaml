_base_: _common.yaml
task:
  model: {type: convnet, widths: [4], dropout: 0.1}
  losses: {ce: {type: cross_entropy, label_smoothing: 0.1}}
data:
  train:
    dataset: {type: digits}
    subset: 40
    micro_batch_size: 4
    workers: 1
    transforms: [{type: GaussianNoise, sigma: 0.05}]
    batch_transforms:
      - {type: random_crop, padding: 1}
      - random_flip
      - {type: random_resized_crop, scale: [0.7, 1]}
      - {type: color_jitter, brightness: 0.2, contrast: 0.2}
      - random_erasing
      - {type: mixup, alpha: 1}
      - {type: cutmix, p: 0.5}
      - {type: normalize, mean: 0.3, std: 0.4}
  val:
    dataset: {type: digits, split: test}
    subset: 0.05
    metrics: {top3: {type: accuracy, top_k: 3}, f1: {type: f1_score, task: multiclass}}
  test: {dataset: {type: digits, split: test}, subset: {start: -10}, when: end}
optimizer: {momentum: 0.9}
schedule: {type: cosine, warmup: 20%}
gradient_transforms: [{type: clip_norm, max_norm: 1}]
average: {method: {type: ema, decay: 0.8}, start: 1}
length: 2 epochs
evaluate: {best: val/loss}
hooks: {stop: {type: early_stopping, metric: val/loss, patience: 5}}
runtime: {channels_last: true}
