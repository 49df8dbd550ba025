# Optical flow from generated shapes alone, sized for a CPU. To score it on Middlebury afterwards:
#   segue eval runs/flow 'data.val.dataset={type: flow/middlebury, root: middlebury}'
task: {type: flow, model: flow/pyramid}
data:
  train:
    dataset: {type: flow/shapes, size: 80}
    batch_size: 4
  val:
    dataset: {type: flow/shapes, split: test, samples: 16, size: 256, motion: 24, shapes: 12}
    batch_size: 1
optimizer: adam
gradient_transforms: [{type: clip_norm, max_norm: 2}]
evaluate: {every: 50%}
log: {every: 100 steps}
stages:
  first: {schedule: {type: S_short, stretch: 0.002, base_lr: 3e-3}}
  stacked:
    task: {model: {networks: 2}}
    schedule: {type: S_refinement, stretch: 0.003, base_lr: 3e-3}
