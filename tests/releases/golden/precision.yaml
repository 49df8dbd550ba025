_base_: _common.yaml
data: {train: {dataset: {non_finite: 7}, batch_size: 4}}
runtime: {rollbacks: 1, recompute: ["model.backbone.*"]}
stages:
  bf16: {runtime: {precision: bf16}}
  fp16: {runtime: {precision: fp16}}
