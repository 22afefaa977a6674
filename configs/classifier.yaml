# A classifier that says which meal a booking is for. Every prediction is one of the labels, with its probability.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: quickstart.jsonl

output_features: [{name: meal, type: category}]
prompt:
  chat:
    user: "Is this table for breakfast, lunch or dinner? {request}"

preprocessing:
  split: {type: stratify, column: meal, probabilities: [0.7, 0.1, 0.2]}

quantization: {bits: 4}
adapter: {type: lora, r: 8, target_modules: all-linear}

trainer:
  epochs: 3
  validation_metric: f1_macro
  effective_batch_size: 8
  learning_rate: 0.001
  learning_rate_scheduler: {warmup_fraction: 0.05, decay: cosine_once}
