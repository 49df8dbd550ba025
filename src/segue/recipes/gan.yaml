# A small DCGAN on Fashion-MNIST (Zalando Research, MIT licence). It writes samples-<step>.png into the stage's folder.
imports: [segue.recipes.gan_parts]
task: {type: gan, width: 32}
data:
  train:
    dataset: {type: fashion_mnist, root: "${env:DATA,data}", split: train}
    batch_size: 64
    drop_last: true
    batch_transforms: [{type: normalize, mean: 0.5, std: 0.5}]
optimizers:
  generator: {parameters: [model], optimizer: {type: adam, lr: 1e-3, betas: [0.5, 0.999]}}
  discriminator: {parameters: [discriminator], optimizer: {type: adam, lr: 1e-3, betas: [0.5, 0.999]}}
phases: {discriminator: {}, generator: {}}
schedule: {type: linear, end: 0.1}
average: {method: {type: ema, decay: 0.99}}
length: 4 epochs
log: {every: 200 steps}
hooks: {samples: sample_grid}
