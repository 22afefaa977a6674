model_type: llm
base_model: "/data/model"
dataset: null
training_set: "/data/training.jsonl"
validation_set: "/data/validation.jsonl"
test_set: null
random_seed: 42
input_features:
  - name: prompt
    type: text
    column: prompt
    preprocessing:
      max_sequence_length: null
      lowercase: false
      missing_value_strategy: fill_with_const
      fill_value: "<UNK>"
output_features:
  - name: answer
    type: text
    column: answer
    preprocessing:
      max_sequence_length: null
      lowercase: false
      missing_value_strategy: drop_row
      fill_value: "<UNK>"
prompt:
  template: null
  task: null
preprocessing:
  global_max_sequence_length: null
  sample_ratio: 1.0
  sample_size: null
  split:
    type: random
    probabilities: [0.7, 0.1, 0.2]
    column: split
adapter:
  type: lora
  r: 1
  alpha: 8.0
  dropout: 0.1
  use_rslora: false
  target_modules: [v_proj]
  use_dora: false
  rank_pattern: null
  alpha_pattern: null
  modules_to_save: null
  trainable_token_indices: null
  init_lora_weights: default
  loftq_config:
    loftq_bits: 4
    loftq_iter: 1
  pretrained_adapter_weights: null
  loraplus_lr_ratio: null
  postprocessor:
    merge_adapter_into_base_model: false
quantization:
  bits: 4
  bnb_4bit_quant_type: nf4
  bnb_4bit_use_double_quant: true
  bnb_4bit_compute_dtype: auto
model_parameters:
  rope_scaling:
    rope_type: null
    factor: 1.0
  new_tokens: null
  neftune_noise_alpha: 0.0
backend:
  type: local
  device_map: balanced
  max_memory: null
trainer:
  type: finetune
  learning_rate: 0.01
  learning_rate_scaling: constant
  epochs: 2
  train_steps: null
  max_updates: null
  batch_size: 1
  gradient_accumulation_steps: auto
  effective_batch_size: 6
  should_shuffle: true
  group_by_prefix: false
  steps_per_checkpoint: 0
  checkpoints_per_epoch: 0
  validation_metric: loss
  early_stop: -1
  eval_steps: null
  eval_batch_size: 2
  evaluate_training_set: false
  skip_all_evaluation: false
  sample_answers: 0
  use_gpu: null
  precision: float32
  initial_loss_scale: 65536.0
  memory_limit: null
  memory_fraction: null
  recompute: auto
  enable_gradient_checkpointing: false
  pass_tokens: auto
  share_prefix: true
  portable_attention: false
  kernels: auto
  deterministic: false
  optimizer:
    type: adam
    betas: [0.9, 0.999]
    eps: 1.0e-08
    weight_decay: 0.0
    momentum: 0.0
    dampening: 0.0
    nesterov: false
  gradient_clipping:
    clipglobalnorm: 0.5
    clipnorm: null
    clipvalue: null
  learning_rate_scheduler:
    warmup_fraction: 0.0
    warmup_evaluations: 0.0
    decay: null
    decay_rate: 0.96
    decay_steps: 10000
    staircase: false
    t_0: null
    t_mult: 1
    eta_min: 0.0
    max_lr: null
    pct_start: 0.3
    div_factor: 25.0
    final_div_factor: 10000.0
    inverse_sqrt_warmup_steps: 4000
    polynomial_power: 1.0
    polynomial_end_lr: 0.0
    wsd_warmup_fraction: 0.1
    wsd_stable_fraction: 0.8
    reduce_on_plateau: 0
    reduce_on_plateau_patience: 10
    reduce_on_plateau_rate: 0.1
    reduce_eval_split: training
generation:
  max_new_tokens: null
  do_sample: true
  temperature: 0.1
  top_k: 50
  top_p: 1.0
  repetition_penalty: 1.0
