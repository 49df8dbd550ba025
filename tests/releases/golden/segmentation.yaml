_base_: _common.yaml
task:
  type: segmentation
  model: {type: composed, backbone: {type: convnet, widths: [4, 4]}, decoder: {type: fpn, channels: 4}, norm: group,
          head: {type: segmentation, channels: 4}, activation: silu}
data:
  train: {dataset: {type: shapes, size: 12, samples: 16}, batch_size: 4, batch_transforms: [{type: random_crop, padding: 2}]}
  val: {dataset: {type: shapes, split: test, size: 12, samples: 4}}
schedule: {type: polynomial, power: 0.9}
