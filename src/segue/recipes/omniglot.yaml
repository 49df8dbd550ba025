# Federated lifelong re-identification on Omniglot (Lake, Salakhutdinov and Tenenbaum, MIT licence).
# DATA holds images_background. Five clients each meet six alphabets, and are scored on characters that nobody saw.
task:
  type: reid
  backbone: {type: convnet, widths: [32, 64, 128], last_stride: 1}
data:
  train:
    dataset: {type: omniglot, root: "${env:DATA,$DATA}", characters: [0, 0.6]}
    batch_size: 32
    sampler: {type: identities, per_identity: 4}
    batch_transforms: [{type: random_crop, padding: 2}]
  val:
    dataset: {type: omniglot, root: "${data.train.dataset.root}", characters: [0.6, 1]}
    batch_size: 128
federation:
  method: fedavg
  partition: {type: by_key, key: alphabets, clients: 5}
  rounds_per_task: 5
  local_length: 2 epochs
optimizer: {type: adam, lr: 3e-3}
length: 30 rounds
evaluate: {every: 5 rounds}
log: {every: 1 round}
