_base_: _common.yaml
task: {type: language_model, model: golden_parts.bigram}
data:
  train: {dataset: golden_parts.Sentences, batch_size: 6, micro_batch_size: 2, collate: {type: pad, values: {labels: -100}}}
  val: {dataset: golden_parts.Sentences, collate: {type: pad, values: {labels: -100}}}
stages:
  sgd: {schedule: {type: wsd, warmup: 2}}
  lbfgs: {optimizer: {type: lbfgs, lr: 0.1, max_iter: 2}}
