# A small convolutional network on scikit-learn's handwritten digits. It needs no download.
task:
  type: classification
  model: {type: convnet, widths: [32, 64]}
data:
  train: {dataset: {type: digits, split: train}, batch_size: 64}
  val: {dataset: {type: digits, split: test}}
optimizer: {type: adamw, lr: 3e-3}
schedule: {type: cosine, warmup: 10%}
length: 10 epochs
evaluate: {every: 2 epochs}
