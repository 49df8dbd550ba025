# Fashion-MNIST (Zalando Research, MIT licence). DATA is a folder with its IDX files; they are downloaded if absent.
task:
  type: classification
  model: {type: convnet, widths: [32, 64, 128], depths: [1, 2, 2], dropout: 0.2}
  losses:
    ce: {type: cross_entropy, label_smoothing: 0.1}
data:
  train:
    dataset: {type: fashion_mnist, root: "${env:DATA,data}", split: train}
    batch_size: 128
    batch_transforms: [random_flip]
  val:
    dataset: {type: fashion_mnist, root: "${data.train.dataset.root}", split: test}
    batch_size: 500
optimizer: {type: adamw, lr: 4e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup: 15%}
length: 5 epochs
evaluate: {every: 3 epochs}
log: {every: 200 steps}
runtime: {precision: auto}
