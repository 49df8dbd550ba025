# The usual federated lifelong person re-identification experiment: 5 clients with 6 tasks each.
# DATA holds task-<client>-<task>/{train,query,gallery}/<identity>/*.jpg, and WEIGHTS is torchvision's or timm's
# ResNet-18 as a safetensors or .pt file. For the optional triplet loss, set task.margin=0.3.
task:
  type: reid
  backbone: {type: resnet, depth: 18, last_stride: 1}
  label_smoothing: 0.1
  margin: null
pretrained: {source: "${env:WEIGHTS,resnet18.safetensors}", into: model.backbone, may_differ: [fc]}
train_only: [model.backbone.layer4, classifier]
data:
  train:
    dataset: {type: reid_tasks, root: "${env:DATA,$DATA}", split: train, size: [128, 64]}
    batch_size: 64
    drop_last: true
    batch_transforms:
      - random_flip
      - &imagenet {type: normalize, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
      - random_erasing
  val:
    dataset: {type: reid_tasks, root: "${data.train.dataset.root}", split: test, size: [128, 64]}
    batch_transforms: [*imagenet]
federation:
  method: fedstil
  partition: {type: by_key, key: clients, tasks: tasks}
  rounds_per_task: 10
  local_length: 5 epochs
optimizer: {type: adam, lr: 1e-3}
length: 60 rounds
evaluate: {every: 10 rounds}
log: {every: 1 round}
