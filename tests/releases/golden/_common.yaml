task: {type: classification, model: golden_parts.Net}
data:
  train: {dataset: {type: golden_parts.Points}, batch_size: 8}
  val: {dataset: {type: golden_parts.Points, size: 16}}
optimizer: {type: sgd, lr: 0.1}
length: 6
log: {every: 2}
evaluate: {every: 3}
checkpoint: {every: 2}
hooks: {kill: golden_parts.Kill}
runtime: {device: cpu, threads: 1}
