_base_: _common.yaml
task: {type: reid, backbone: {type: convnet, widths: [6]}, activation: gelu}
data:
  train: {dataset: golden_parts.People, sampler: {type: identities, per_identity: 2}}
  val: {dataset: golden_parts.People}
optimizer: {lr: 0.02}
federation:
  method: {type: fedstil, memory: 4, tie: 0}
  partition: {type: by_key, key: site, tasks: period}
  rounds_per_task: 2
  local_length: 2
length: 4 rounds
evaluate: {every: 2 rounds}
