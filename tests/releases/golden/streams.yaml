_base_: _common.yaml
task: {type: golden_parts.TwoStreams, model: golden_parts.Net}
data:
  train:
    dataset: {type: golden_parts.PointStream}
    shards: 2
    workers: 2
    drop_last: true
    streams:
      more: {dataset: {type: golden_parts.Points, size: 12, unreadable: 5}, batch_size: 6, skip_unreadable: true}
  val: {metrics: {margin: golden_parts.mean_margin}}
