_base_: _common.yaml
federation:
  partition: {type: dirichlet, clients: 3, alpha: 5}
  clients_per_round: 2
  dropout: 0.1
  local_length: 2
length: 4 rounds
evaluate: {every: 2 rounds}
stages:
  central: {federation: null, length: 3, evaluate: {every: null}}
  fedavg: {federation: {local: [model.head], keep_optimizer: true}, optimizer: {momentum: 0.5}, average: ema}
  fedavgm: {federation: {method: fedavgm, partition: {type: iid, clients: 3}}, schedule: cosine}
  fedadam: {federation: {method: fedadam, partition: {type: shards, clients: 3}}}
  fedbn: {federation: {method: fedbn, local_length: 1 epoch}}
  fedprox: {federation: {method: fedprox, server_optimizer: {type: sgd, lr: 0.5}}}
  fedcurv: {federation: {method: {type: fedcurv, samples: 2}, score_local: true}}
  local: {federation: {method: local}}
