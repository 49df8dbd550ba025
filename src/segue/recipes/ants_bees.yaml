# Fine-tunes a pretrained ResNet-18. DATA holds train/ and val/, each with a folder of photographs per class.
task:
  type: classification
  model:
    type: composed
    backbone: {type: timm, name: timm/resnet18.a1_in1k, pretrained: true}
    head: classification
data:
  train:
    dataset: {type: image_folder, root: "${env:DATA,$DATA}/train", size: 224, cache: true}
    batch_size: 16
    drop_last: true
    batch_transforms:
      - {type: random_resized_crop, scale: [0.5, 1]}
      - random_flip
      - &imagenet {type: normalize, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  val:
    dataset: {type: image_folder, root: "${env:DATA,$DATA}/val", size: 224, cache: true}
    batch_transforms: [*imagenet]
optimizer: adamw
schedule: {type: cosine, warmup: 10%}
log: {every: 5 steps}
evaluate: {every: 1 epoch}
runtime: {channels_last: true}
stages:
  head: {train_only: [model.head], optimizer: {lr: 5e-3}, length: 3 epochs}
  # The head was fitted to ImageNet's BatchNorm statistics, and batches of 16 would replace them with noisy ones.
  full: {freeze: ["kind:norm"], optimizer: {lr: 1e-4}, length: 3 epochs}
