_base_: _common.yaml
data: {train: {dataset: {size: 48}}}
federation:
  method: {type: fedweit, sparsity: 0}  # The sign of a weight near zero depends on rounding.
  rounds_per_task: 2
  local_length: 2
  memory_mb: 0
  clients:
    north:
      data: {train: {subset: {stop: 16}}, val: {subset: {stop: 8}}}
      optimizer: {lr: 0.05}
    south:
      tasks:
        - data: {train: {subset: {start: 16, stop: 32}}, val: {subset: {start: 8, stop: 12}}}
        - data: {train: {subset: {start: 32}}, val: {subset: {start: 12}}}
lifelong: {type: icarl, memory: 4}
length: 4 rounds
evaluate: {every: 1 round}
