# A radiance field of a real capture, in unbounded space. DATA holds transforms.json. Every eighth view is held out.
_base_: lego.yaml
task:
  radius: 2.5
  unbounded: true
  near: 1.5
  loss_weights: {distortion: {end: 2e-2}, roughness: 1e-2}
data:
  train: {dataset: {path: "${env:DATA,$DATA}/transforms.json", hold_out: 8}}
  val: {dataset: {path: "${data.train.dataset.path}", hold_out: 8}}
stages:
  coarse: {task: {samples: 64}}
  fine: {task: {samples: 128}}
