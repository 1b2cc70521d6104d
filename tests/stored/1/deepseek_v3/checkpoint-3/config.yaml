format: 1
model:
  path: /tmp/example/deepseek_v3.json
  converters:
  - auto
data:
  path:
  - /tmp/example/text
  weights: []
  validation_fraction: 0.15
  tokenizer: ''
  max_seq_len: 128
  max_samples: null
  min_text_len: 10
  text_fields: []
  encoding: null
  workers: null
  prepared_dir: null
  validation_limit: 2000
loader:
  shuffle: true
  shuffle_window: null
  sort_window: null
  curriculum: false
  replay_ratio: 0.0
  replay_buffer: 10000
  num_workers: 0
  prefetch_factor: 2
  pin_memory: true
training:
  output_dir: /tmp/example/deepseek_v3
  steps: 3
  epochs: null
  seed: 42
  log_interval: 1
  report_to: []
  micro_batch_size: 6
  token_budget: null
  seconds_budget: null
  gradient_accumulation_steps: 1
  max_grad_norm: 1.0
  precision: auto
  reduce_dtype: auto
  device: auto
  recompute: false
  swap_optimizer: false
  deterministic: false
  allow_tf32: false
  timeout: 1800
  flight_recorder: 0
  num_mtp_modules: 1
  mtp_loss_weight: 0.3
  balance_rate: null
loss:
  normalize: token
  mean_of_means: false
optimizer:
  name: adamw
  lr: 0.02
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  fused: true
  schedule: constant
  warmup_ratio: 0.0
  muon_momentum: 0.95
  muon_adjust_lr_fn: match_rms_adamw
  muon_lr: null
lora:
  enabled: false
  rank: 16
  alpha: 32.0
  dropout: 0.0
  target_modules:
  - all-linear
validation:
  interval: null
  patience: 0
checkpoint:
  interval: 500
  keep: 1
  load: null
parallelism:
  data_parallel_shard_degree: null
  context_parallel_degree: 1
  tensor_parallel_degree: 1
  expert_parallel_degree: 1
  world_size: null
  enable_custom_context_parallel: false
profiling:
  enabled: false
  first_step: 5
  last_step: null
  ranks:
  - 0
  output_dir: null
  with_cpu: true
  with_stack: false
  with_memory: false
  record_shapes: false
  npu_level: level1
  npu_metrics: PipeUtilization
  npu_simplify: false
  snapshot: false
  snapshot_first_step: 1
  snapshot_last_step: null
  snapshot_ranks:
  - 0
  snapshot_dir: null
  snapshot_stacks: all
  snapshot_max_entries: null
  step_peaks: false
deepspeed: null
dry_run: false
