_base_: _common.yaml
seed: 3
optimizer: {type: adamw, lr: 0.01, weight_decay: 0.1}
init: {head: {match: [model.head.weight], initializer: xavier}}
average: swa
evaluate: {every: 2, best: val/loss, weights: live}
stages:
  warm:
    schedule: {type: chain, windows: [{schedule: {type: constant, warmup: 2}, end: 50%}, {schedule: linear}]}
    schedules: {momentum: {type: linear, start: 1, end: 0.9}, weight_decay: cosine}
    param_groups: {no_decay: {match: ["kind:1d"], decay_scale: 0}}
    layer_decay: {rate: 0.5, layers: ["model.backbone.*"]}
    data: {train: {sampler: class_balanced}}
  head: {start_from: "warm:best", train_only: [model.head], schedule: one_cycle}
  full:
    freeze: ["kind:norm"]
    keep_optimizer: true
    task: {model: {dropout: 0.3}}
    schedule: {type: plateau, metric: val/loss, patience: 0, min_delta: 1}
    hooks: {nudge: golden_parts.Nudge}
    evaluate: {start: 2, then: [{start: 4, every: 1}]}
    data:
      train:
        dataset: {type: mixture, datasets: [golden_parts.Points, {type: golden_parts.Points, size: 8}], weights: [1, 3]}
