_base_: _common.yaml
task: {type: flow, model: {type: flow/pyramid, width: 4, radius: 1}}
data:
  train:
    dataset: {type: flow/shapes, size: 24, samples: 8, motion: 3}
    batch_size: 2
    transforms: [flow/scale, flow/flip, {type: flow/crop, size: 16}]
  val: {dataset: {type: flow/shapes, split: test, size: 16, samples: 2, motion: 3}}
optimizer: {lr: 0.01}
schedule: {type: S_short, stretch: 1e-5}
