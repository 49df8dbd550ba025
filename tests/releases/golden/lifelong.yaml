_base_: _common.yaml
data:
  train: {dataset: {type: only_classes, dataset: golden_parts.Points, classes: [0, 1]}, batch_size: 4}
  first: {dataset: {type: only_classes, dataset: golden_parts.Points, classes: [0, 1]}}
  val: null
length: 4
stages:
  first: {lifelong: {type: ewc, samples: 4}}
  ewc: {lifelong: {type: ewc, samples: 4}, data: {train: {dataset: {classes: [1, 2]}}}}
  mas: {lifelong: {type: mas, samples: 4}, data: {train: {dataset: {classes: [0, 2]}}}}
  remember: {lifelong: {type: replay, memory: 6}, data: {train: {dataset: {classes: [1, 2]}}}}
  replay: {lifelong: {type: replay, memory: 6}, data: {train: {dataset: {classes: [2, 3]}}}}
