# The Freiburg curriculum at full length, for a GPU. DATA holds FlyingChairs, FlyingThings3D and KITTI as published.
task: {type: flow, model: {type: flow/pyramid, width: 96, radius: 3}}
data:
  train: {batch_size: 8, workers: 4}
  val: {batch_size: 1}
optimizer: {type: adam, weight_decay: 4e-4}
evaluate: {every: 5%}
stages:
  chairs:
    schedule: S_long
    data:
      train:
        dataset: {type: flow/chairs, root: "${env:DATA,$DATA}/FlyingChairs"}
        transforms: [flow/scale, flow/flip, {type: flow/crop, size: [320, 448]}]
      val: {dataset: {type: flow/chairs, root: "${data.train.dataset.root}", split: val}}
  things:
    schedule: S_fine
    data:
      train:
        dataset: {type: flow/things, root: "${env:DATA,$DATA}/FlyingThings3D"}
        transforms: [flow/scale, flow/flip, {type: flow/crop, size: [384, 768]}]
        batch_size: 4
      val: {dataset: {type: flow/things, root: "${data.train.dataset.root}", split: test}, subset: 500}
  kitti:
    schedule: {type: fixed_step, base_lr: 1e-5, steps: [50_000, 90_000, 150_000], max_steps: 200_000}
    data:
      train:
        dataset: {type: flow/kitti, root: "${env:DATA,$DATA}/KITTI"}
        subset: {stop: -20}
        transforms: [flow/scale, {type: flow/crop, size: [320, 896]}]
        batch_size: 4
      val: {dataset: "${data.train.dataset}", subset: {start: -20}}
