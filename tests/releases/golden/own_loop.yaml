_base_: _common.yaml
task: {type: supervised, model: {type: mlp, widths: [6], num_classes: 1}, losses: {mse: mse_loss}}
data:
  train:
    dataset: {type: arrays, path: ["${env:GOLDEN_DATA}/x.npy", "${env:GOLDEN_DATA}/y.npy"]}
    sampler: golden_parts.Rotating
  val: {dataset: "${data.train.dataset}", subset: [0, 5, 9]}
pretrained: {source: "${env:GOLDEN_DATA}/encoder.safetensors", rename: {encoder.: backbone.}, may_differ: [head]}
stages:
  loop: {loop: golden_parts.own_step}
  strategy: {runtime: {strategy: golden_parts.Halving}}
