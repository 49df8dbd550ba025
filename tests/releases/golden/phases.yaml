_base_: _common.yaml
task: {type: golden_parts.Gan, loss_weights: {size: {type: linear, start: 1, end: 0.1}}}
data: {val: {loss: true}}
optimizer: null
optimizers:
  generator: {parameters: [model], optimizer: {type: adam, lr: 0.01}, schedule: {type: step, every: 2, gamma: 0.5}}
  critic: {parameters: [critic], optimizer: {type: rmsprop, lr: 0.01}}
phases: {critic: {}, generator: {every: 2}}
gradient_transforms: [{type: clip_value, max_value: 0.2}]
