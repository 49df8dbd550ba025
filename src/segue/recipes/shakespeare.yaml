# Fine-tunes DistilGPT2 on DATA/input.txt, and scores it on the last 200 blocks, which it never trains on.
task:
  type: language_model
  model: {type: causal_lm, name: distilbert/distilgpt2}
data:
  train:
    dataset: {type: text, path: "${env:DATA,$DATA}/input.txt", tokenizer: "${task.model.name}", length: 64}
    subset: {stop: -200}
    batch_size: 4
  val:
    dataset: "${data.train.dataset}"
    subset: {start: -200}
optimizer: {type: adamw, lr: 1e-4}
schedule: {type: linear, warmup: 10%}
gradient_transforms: [{type: clip_norm, max_norm: 1}]
length: 60 steps
log: {every: 10 steps}
runtime: {precision: auto}
