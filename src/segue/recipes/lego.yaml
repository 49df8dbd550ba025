# A radiance field of a Blender scene, coarse to fine. DATA holds transforms_train.json and transforms_test.json.
task:
  type: radiance
  model: radiance/grid
  radius: 1.3
  loss_weights: {distortion: {type: linear, start: 0, end: 2e-3}, roughness: 1e-3}
data:
  train:
    dataset: {type: radiance/rays, path: "${env:DATA,$DATA}/transforms_train.json"}
    batch_size: 2048
  val:
    dataset: {type: radiance/views, path: "${env:DATA,$DATA}/transforms_test.json"}
    batch_size: 1
optimizer: {type: adam, lr: 0.02, betas: [0.9, 0.99], eps: 1e-10}
log: {every: 100 steps}
stages:
  coarse:
    task: {model: {resolution: 48}, samples: 80}
    data: {val: {when: manual}}
    length: 300 steps
  fine:
    task: {model: {resolution: 128}, samples: 224}
    schedule: {type: cosine, warmup: 20 steps, end: 0.1}
    length: 500 steps
