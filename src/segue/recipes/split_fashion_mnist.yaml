# Fashion-MNIST as five tasks of two classes, with one head that grows. Try lifelong=null, replay, ewc or mas.
task: {type: classification, model: {type: mlp, widths: [256]}}
lifelong: icarl
data:
  train:
    dataset: {type: only_classes, dataset: {type: fashion_mnist, root: "${env:DATA,data}", split: train}}
    batch_size: 64
optimizer: {type: adam, lr: 1e-3}
schedule: cosine
length: 1 epoch
log: {every: 100 steps}
# A split with a stage's name is that stage's task, which is how forgetting is reckoned.
stages:
  first:
    data:
      train: {dataset: {classes: [0, 1]}}
      first: &first
        dataset:
          type: only_classes
          dataset: &test {type: fashion_mnist, root: "${env:DATA,data}", split: test}
          classes: [0, 1]
  second:
    data:
      train: {dataset: {classes: [2, 3]}}
      first: *first
      second: &second {dataset: {type: only_classes, dataset: *test, classes: [2, 3]}}
  third:
    data:
      train: {dataset: {classes: [4, 5]}}
      <<: &two {first: *first, second: *second}
      third: &third {dataset: {type: only_classes, dataset: *test, classes: [4, 5]}}
  fourth:
    data:
      train: {dataset: {classes: [6, 7]}}
      <<: &three {<<: *two, third: *third}
      fourth: &fourth {dataset: {type: only_classes, dataset: *test, classes: [6, 7]}}
  fifth:
    data:
      train: {dataset: {classes: [8, 9]}}
      <<: [*three, {fourth: *fourth}]
      fifth: {dataset: {type: only_classes, dataset: *test, classes: [8, 9]}}
      all: {dataset: *test}
