_base_: _common.yaml
task: {type: radiance, model: {type: radiance/grid, components: 2, hidden: 4}, samples: 8}
data:
  train: {dataset: {type: radiance/rays, path: "${env:GOLDEN_DATA}/transforms.json", hold_out: 3}, batch_size: 32}
  val:
    dataset: {type: radiance/views, path: "${data.train.dataset.path}", hold_out: 3}
    batch_size: 1
    metrics: {ssim: null}
stages:
  coarse: {task: {model: {resolution: 4}}}
  fine: {task: {model: {resolution: 6}}}
