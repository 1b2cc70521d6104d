format: 1
model:
  path: builtin:demo
  converters:
  - auto
  train_module: llm
  interleave_probability: 0.5
  mix_ratio: null
  compile: auto
  skip_work: true
  pass_tokens: null
data:
  path:
  - /tmp/example/voice/data
  weights: []
  validation_fraction: 0.1
  encoding: null
  audio_column: null
  text_column: null
  speaker_column: null
  instruct_column: null
  audio_dir: null
  subset: null
  split: null
  whisper_model: openai/whisper-large-v3-turbo
  language: null
  slice_seconds:
  - 3.0
  - 20.0
  test_fraction: 0.1
  max_validation_clips: 250
  min_seconds: 1.0
  max_seconds: 30.0
  min_text_tokens: 1
  max_text_tokens: 200
  min_tokens_per_second: 0.05
  max_tokens_per_second: 100.0
  min_sample_rate: 16000
  max_clipping: 1.0
  max_silence: 1.0
  drop_unknown_tags: false
  check_transcripts: false
  max_word_error_rate: null
  trim_to_mel: false
  instruct: null
  speaker_template: null
  as_prepared: true
  reuse_tokens: true
  cache_dir: null
  processes: null
  extract_on: auto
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
  output_dir: /tmp/example/voice
  steps: 6
  epochs: null
  seed: 42
  log_interval: 1
  report_to: []
  micro_batch_size: 4
  token_budget: null
  seconds_budget: null
  gradient_accumulation_steps: 1
  max_grad_norm: 5.0
  precision: auto
  reduce_dtype: auto
  device: auto
  recompute: false
  swap_optimizer: false
  deterministic: false
  allow_tf32: false
  timeout: 1800
  flight_recorder: 0
loss:
  normalize: token
  mean_of_means: false
  label_smoothing: 0.0
optimizer:
  name: adamw
  lr: 0.0001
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
  enabled: true
  rank: 1
  alpha: 2.0
  dropout: 0.0
  target_modules:
  - v_proj
  train_speech_head: false
  train_speech_embedding: false
validation:
  interval: null
  patience: 3
checkpoint:
  interval: 25
  keep: 1
  load: null
parallelism:
  data_parallel_shard_degree: null
  context_parallel_degree: 1
  tensor_parallel_degree: 1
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
sampling:
  top_p: null
  top_k: null
  win_size: null
  tau_r: null
export:
  voice_name: ada
  max_voices: 20
  vllm: false
flow:
  speaker_vector: utterance
  dropout: 0.1
  prompt_probability: 0.5
  chunked_probability: 0.5
  mel_cache_gb: 4.0
evaluation:
  whisper_model: null
  language: null
  max_clips: null
  samples: 0
  prompt: clip
  seed: 0
  batch_size: 16
  scores: 'off'
  at_validation: none
  validation_clips: 32
  best_by: loss
dpo:
  enabled: false
  beta: 0.1
  log_probs: sum
  supervised_weight: 0.0
